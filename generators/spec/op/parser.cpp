#include "generators/spec/op/parser.h"

#include <charconv>

#include "generators/spec/json_file.h"
#include "generators/spec/op/graph.h"
#include "generators/spec/op/names.h"

namespace normkiln::compiler {
namespace {

// These stand for others.
constexpr FunctionRow kRsqrt = {Fn::kSqrt, "rsqrt", "v"}, kWhere = {Fn::kIfLess, "where", "a < b, c, d"};

std::vector<const FunctionRow *> callable_functions() {
  std::vector<const FunctionRow *> all = {&kRsqrt, &kWhere};
  for (const FunctionRow &function : kFunctions) {
    if (function.parameters != nullptr) all.push_back(&function);
  }
  return all;
}

const FunctionRow *find_function(const std::string &name) {
  static const std::vector kAll = callable_functions();
  const auto found = std::ranges::find(kAll, name, &FunctionRow::name);
  return found == kAll.end() ? nullptr : *found;
}

std::string advice_on_function(const std::string &name) {
  if (name == "pow" || name == "square") return "write a product, such as v * v";
  if (name == "sum" || name == "mean") return "did you mean " + in_quotes("row_" + name) + "?";
  std::vector<std::string> names;
  for (const FunctionRow *function : callable_functions()) names.emplace_back(function->name);
  return advice(name, names);
}

struct Comparison {
  std::string_view sign;
  Fn fn;
  bool swaps_sides = false, swaps_branches = false;
};

// A sign stands before those that it starts with.
constexpr auto kComparisons = std::to_array<Comparison>({{"<=", Fn::kIfAtMost},
                                                         {">=", Fn::kIfAtMost, true},
                                                         {"<", Fn::kIfLess},
                                                         {">", Fn::kIfLess, true},
                                                         {"==", Fn::kIfEqual},
                                                         {"!=", Fn::kIfEqual, false, true}});

// Recursive descent. Only brackets, calls and signs recurse, so a long sum takes no stack.
class FormulaParser {
 public:
  explicit FormulaParser(const std::vector<Declaration> &inputs) : inputs_(inputs) {
    for (const Declaration &input : inputs) define(input.name, graph_.input(input.name, input.kind));
  }

  void read_line(const JsonPlace &line) {
    line_ = &line;
    text_ = line.text();
    if (text_.size() > kMaxLineLength) {
      line.refuse("longer than " + std::to_string(kMaxLineLength) + " characters; split it into several lines");
    }
    move_to(0);
    const size_t start = at_;
    if (!starts_name(peek())) expected(R"(a line such as "y = x * weight")");
    const std::string name = read_name();
    if (is_function_name(name)) refuse(start, in_quotes(name) + " is a function; choose another name");
    if (values_.contains(name)) refuse(start, in_quotes(name) + " has a value already; give this one a new name");
    if (!take('=')) expected(R"("=")");
    const int value = read_sum();
    if (at_ < text_.size()) expected("an operator or the end of the line");
    define(name, value);
  }

  std::pair<Formula, Neighbours> finish(const std::vector<Declaration> &outputs, const JsonPlace &list) const {
    std::vector<Result> results;
    for (const Declaration &output : outputs) {
      const auto found = values_.find(output.name);
      if (found == values_.end()) {
        list[output.name].refuse("no line of the formula assigns this name; " + advice(output.name, names_));
      }
      if (output.kind == Kind::kRow && graph_[found->second].kind < Kind::kRow) {
        list[output.name].refuse(
            R"(its value differs along a row; make it an "element", or use row_sum, row_mean or row_max)");
      }
      if (output.kind == Kind::kGroup && graph_[found->second].kind == Kind::kElement)
        list[output.name].refuse(
            R"(its value differs within a group; make it an "element", or use group_sum or group_max)");
      results.push_back({output.name, found->second});
    }
    const std::vector<bool> needed = graph_.needed_by(results);
    const bool has_groups = std::ranges::count(outputs, Kind::kGroup, &Declaration::kind) +
                                std::ranges::count(inputs_, Kind::kGroup, &Declaration::kind) >
                            0;
    Neighbours neighbours = {has_groups ? group_size_ : int16_t{0}};
    int of_rows = 0, of_neighbours = 0;
    for (const RowCall &call : row_calls_) {
      if (!needed[call.node]) continue;
      const Fn fn = graph_[call.node].fn;
      const bool is_near = is_rotation(fn) || is_group_function(fn);
      if (is_near ? ++of_neighbours > kMaxNeighbourFunctions : ++of_rows > kMaxRowFunctions) {
        call.line->refuse_column(call.start + 1,
                                 "more than " + std::to_string(is_near ? kMaxNeighbourFunctions : kMaxRowFunctions) +
                                     (is_near ? " rotations and group functions" : " norms and row functions") +
                                     "; split the op in two");
      }
      if (is_group_function(fn)) neighbours.group_size = group_size_;
      neighbours.halves |= fn == Fn::kRotateHalf;
      neighbours.pairs |= fn == Fn::kRotatePairs;
    }
    return {graph_.formula_of(results), neighbours};
  }

 private:
  struct RowCall {
    int node;
    const JsonPlace *line;
    size_t start;
  };

  void define(const std::string &name, int node) {
    values_[name] = node;
    names_.push_back(name);
  }

  // All that stands before a fault is ASCII, so bytes count as columns.
  [[noreturn]] void refuse(size_t at, const std::string &problem) const { line_->refuse_column(at + 1, problem); }

  [[noreturn]] void expected(const std::string &what) const {
    if (at_ == text_.size()) refuse(at_, "expected " + what + ", but the line ends");
    if (comparison() != nullptr && !what.starts_with('"'))
      refuse(at_, "a comparison stands only at the start of where(a < b, c, d), and only one");
    const auto is_word = [](char c) { return continues_name(c) || static_cast<unsigned char>(c) > 127; };
    const size_t end = is_word(peek()) ? end_of(at_, is_word) : at_ + 1;
    const bool is_power = peek() == '^' || (peek() == '*' && at_ > 0 && text_[at_ - 1] == '*');
    const char *hint = is_power                                   ? "; write a power as a product, such as v * v"
                       : static_cast<unsigned char>(peek()) > 127 ? "; a formula is written in ASCII"
                                                                  : "";
    refuse(at_, "expected " + what + ", but got " + in_quotes(text_.substr(at_, end - at_)) + hint);
  }

  size_t end_of(size_t from, bool (*belongs)(char)) const {
    while (from < text_.size() && belongs(text_[from])) from++;
    return from;
  }

  // To the first token from there on.
  void move_to(size_t at) {
    at_ = end_of(at, [](char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; });
  }

  char peek() const { return text_[at_]; }

  const Comparison *comparison() const {
    const auto *found = std::ranges::find_if(
        kComparisons, [&](const Comparison &c) { return std::string_view(text_).substr(at_).starts_with(c.sign); });
    return found == kComparisons.end() ? nullptr : found;
  }

  bool take(char sign) {
    if (peek() != sign) return false;
    move_to(at_ + 1);
    return true;
  }

  int apply(size_t start, Fn fn, std::vector<int> args, double number = 0) {
    const int before = graph_.size(), node = graph_.apply(fn, std::move(args), number);
    if (node < before) return node;
    if (++operations_ > kMaxOperations) {
      refuse(start, "the formula has more than " + std::to_string(kMaxOperations) + " operations; split the op in two");
    }
    if (!is_pointwise(fn)) row_calls_.push_back({node, line_, start});
    return node;
  }

  std::string read_name() {
    const std::string name = text_.substr(at_, end_of(at_, continues_name) - at_);
    if (name.size() > kMaxNameLength) {
      refuse(at_, "a name has at most " + std::to_string(kMaxNameLength) + " characters");
    }
    move_to(at_ + name.size());
    return name;
  }

  int read_number() {
    double value = 0;
    const auto [stop, error] = std::from_chars(text_.data() + at_, text_.data() + text_.size(), value);
    const size_t end = end_of(stop - text_.data(), [](char c) { return continues_name(c) || c == '.'; });
    const auto written = [&] { return in_quotes(text_.substr(at_, end - at_)); };
    if (text_.data() + end != stop) refuse(at_, written() + " is no number; write one such as 2, 0.5 or 1e-6");
    if (error != std::errc() || !fits_f32(value)) refuse(at_, written() + " is outside the range of f32");
    move_to(end);
    return graph_.number(value);
  }

  int read_sum() {
    int sum = read_product();
    while (peek() == '+' || peek() == '-') {
      const size_t start = at_;
      const Fn fn = peek() == '+' ? Fn::kAdd : Fn::kSub;
      move_to(at_ + 1);
      sum = apply(start, fn, {sum, read_product()});
    }
    return sum;
  }

  int read_product() {
    int product = read_factor();
    while (peek() == '*' || peek() == '/') {
      const size_t start = at_;
      const Fn fn = peek() == '*' ? Fn::kMul : Fn::kDiv;
      move_to(at_ + 1);
      product = apply(start, fn, {product, read_factor()});
    }
    return product;
  }

  int read_factor() {
    if (depth_++ > kMaxFormulaNesting) {
      refuse(at_, "nested more than " + std::to_string(kMaxFormulaNesting) + " deep; give a part a line of its own");
    }
    const int node = read_nested_factor();
    depth_--;
    return node;
  }

  int read_nested_factor() {
    const size_t start = at_;
    if (take('-')) return apply(start, Fn::kNeg, {read_factor()});
    if (take('(')) {
      const int inner = read_sum();
      if (!take(')')) expected("an operator, or the \")\" for column " + std::to_string(start + 1));
      return inner;
    }
    if (is_decimal_digit(peek()) || peek() == '.') return read_number();
    if (!starts_name(peek())) expected(R"(a number, a name or "(")");
    const std::string name = read_name();
    if (take('(')) return read_call(start, name);
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    if (const FunctionRow *function = find_function(name)) {
      refuse(start, in_quotes(name) + " is a function; write " + name + "(" + function->parameters + ")");
    }
    refuse(start, "unknown name " + in_quotes(name) + "; " + advice(name, names_));
  }

  // The rest of stored(v, like).
  int read_like(size_t start, int value) {
    const size_t at = at_;
    if (!starts_name(peek())) expected("f32, f16, bf16, f8e4m3 or the name of an input");
    const std::string name = read_name();
    if (!take(')')) expected("\")\" after the dtype");
    if (const auto input = std::ranges::find(inputs_, name, &Declaration::name); input != inputs_.end()) {
      if (input->kind == Kind::kRow || (input->kind == Kind::kGroup && !input->dtype))
        return value;  // the arithmetic's dtype
      if (input->dtype == NORMKILN_BOOL)
        refuse(at, in_quotes(name) + " is a mask; for 0 or 1, write where(v != 0, 1, 0)");
      if (input->kind == Kind::kElement || input->kind == Kind::kGroup)
        return apply(start, Fn::kStored, {value}, input->dtype.value_or(normkiln_dtype{}));
      refuse(at, in_quotes(name) + (input->kind == Kind::kColumn ? " is a column" : " is a scalar") +
                     ", whose dtype a kernel does not know; name an element input");
    }
    std::vector<std::string> names;
    for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_F16, NORMKILN_BF16, NORMKILN_F8E4M3}) {
      if (name == names.emplace_back(name_of(dtype))) return apply(start, Fn::kStored, {value}, dtype);
    }
    for (const Declaration &input : inputs_) {
      if (input.kind == Kind::kElement) names.push_back(input.name);
    }
    refuse(at, in_quotes(name) + " is neither an input nor a dtype to round to; " + advice(name, names));
  }

  // The rest of where(a < b, c, d).
  int read_where(size_t start) {
    std::vector<int> args = {read_sum()};
    const Comparison *how = comparison();
    if (how == nullptr) expected("a comparison, as in where(a < b, c, d) or where(mask != 0, c, d)");
    move_to(at_ + how->sign.size());
    for (const char sign : {',', ',', ')'}) {
      args.push_back(read_sum());
      if (!take(sign)) expected("an operator, or the " + in_quotes(std::string(1, sign)) + " of where(a < b, c, d)");
    }
    if (how->swaps_sides) std::swap(args[0], args[1]);
    if (how->swaps_branches) std::swap(args[2], args[3]);
    return apply(start, how->fn, std::move(args));
  }

  void take_group_size(size_t at, const Node &size) {
    if (size.fn != Fn::kNumber || !is_group_size(size.number))
      refuse(at, "the size of a group is one of the numbers 16, 32, 64, 128 and 256");
    if (group_size_ != 0 && group_size_ != size.number)
      refuse(at, "the op's groups have " + std::to_string(group_size_) + " columns already");
    group_size_ = static_cast<int16_t>(size.number);
  }

  int read_call(size_t start, const std::string &name) {
    const FunctionRow *function = find_function(name);
    if (function == nullptr) refuse(start, "unknown function " + in_quotes(name) + "; " + advice_on_function(name));
    if (function == &kWhere) return read_where(start);
    std::vector<int> args;
    size_t last_start = at_;
    while (!take(')')) {
      if (!args.empty() && !take(',')) expected("an operator, \",\" or \")\"");
      if (function->fn == Fn::kStored && args.size() == 1) return read_like(start, args[0]);
      last_start = at_;
      args.push_back(read_sum());
    }
    const size_t wanted = std::ranges::count(std::string_view(function->parameters), ',') + 1;
    if (args.size() != wanted) {
      refuse(start, name + "(" + function->parameters + ") takes " + std::to_string(wanted) +
                        (wanted == 1 ? " argument" : " arguments") + ", but got " + std::to_string(args.size()));
    }
    if (is_norm_function(function->fn) && graph_[args[1]].kind != Kind::kScalar) {
      refuse(last_start, "eps is the same for a whole call; make it of numbers and \"scalar\" inputs alone");
    }
    if (is_group_function(function->fn)) {
      take_group_size(last_start, graph_[args[1]]);
      args.pop_back();
    }
    if (function->fn == Fn::kClamp && std::min(graph_[args[1]].kind, graph_[args[2]].kind) != Kind::kScalar)
      return apply(start, Fn::kMin,
                   {apply(start, Fn::kMax, {args[0], args[1]}), args[2]});  // a tie then gives each half
    const int node = apply(start, function->fn, std::move(args));
    return function == &kRsqrt ? apply(start, Fn::kDiv, {graph_.number(1), node}) : node;
  }

  const std::vector<Declaration> &inputs_;
  FormulaGraph graph_;
  std::map<std::string, int> values_;
  std::vector<std::string> names_;  // in the order of their definitions
  std::vector<RowCall> row_calls_;
  int operations_ = 0, depth_ = 0;
  int16_t group_size_ = 0;

  const JsonPlace *line_ = nullptr;
  std::string text_;
  size_t at_ = 0;
};

}  // namespace

bool is_function_name(const std::string &name) {
  const FunctionRow *function = find_function(name);
  return function != nullptr && function != &kRsqrt && function->fn < Fn::kLog;
}

std::pair<Formula, Neighbours> parse_formula(const OpFile &file, const std::vector<JsonPlace> &lines,
                                             const JsonPlace &outputs) {
  FormulaParser parser(file.inputs);
  for (const JsonPlace &line : lines) parser.read_line(line);
  return parser.finish(file.outputs, outputs);
}

}  // namespace normkiln::compiler

#include "tests/formulas/random_op.h"

#include <nlohmann/json.hpp>

#include "tools/verify/problem.h"

namespace normkiln::tests {
namespace {

using Json = nlohmann::ordered_json;

// How much a value varies; a column counts as an element.
enum class Reach { kScalar, kRow, kGroup, kElement };

struct Value {
  std::string text;
  Reach reach;
  bool is_used = false;
};

// Each draw from `random_` is a statement or a braced list's element, whose order every compiler keeps.
class Writer {
 public:
  explicit Writer(uint64_t seed)
      : random_(seed),
        has_backward_(!one_in(8)),
        rotates_(one_in(2)),
        group_size_(one_in(2) ? 0 : 16 << random_.below(one_in(2) ? 2 : 5)) {}

  Json write(const std::string &name) {
    declare_inputs();
    const size_t first_line = values_.size();
    int64_t row_functions = random_.below(5);
    for (int64_t left = row_functions + 1 + random_.below(one_in(8) ? 40 : 6); left > 0; left--) {
      const bool has_row_function = random_.below(left) < row_functions;
      row_functions -= has_row_function ? 1 : 0;
      const Value value = has_row_function ? row_function()
                                           : expression(3, one_in(5)                       ? Reach::kRow
                                                           : one_in(5) && group_size_ != 0 ? Reach::kGroup
                                                                                           : Reach::kElement);
      assign(one_in(6) ? stored(value) : value);
    }
    const size_t last_line = values_.size() - 1;
    for (int64_t more = random_.below(3); more > 0; more--)
      declare_output(values_[first_line + random_.below(static_cast<int64_t>(last_line + 1 - first_line))]);
    for (size_t i = first_line; i <= last_line && outputs_.size() < 4; i++) {
      if ((values_[i].reach == Reach::kRow || values_[i].reach == Reach::kGroup) && one_in(2))
        declare_output(values_[i]);
    }
    // What is left over goes into the last output, but for an input now and then.
    Value rest = values_[last_line];
    for (size_t i = 0; i < last_line; i++) {
      if (!values_[i].is_used && (i >= first_line || !one_in(6))) rest = combine(rest, values_[i]);
    }
    assign(one_in(4) ? stored(rest) : rest);
    declare_output(values_.back());
    return {{"version", 1}, {"name", name}, {"inputs", inputs_}, {"formula", lines_}, {"outputs", outputs_}};
  }

 private:
  bool one_in(int64_t count) { return random_.below(count) == 0; }
  std::string one_of(std::initializer_list<const char *> words) {
    return words.begin()[random_.below(std::ssize(words))];
  }

  void declare_inputs() {
    const auto declare = [&](const std::string &stem, int64_t count, Reach reach, auto declaration) {
      for (; count > 0; count--) {
        values_.push_back({inputs_.empty() ? stem : stem + std::to_string(count), reach});
        inputs_[values_.back().text] = declaration();
      }
    };
    declare("x", 1, Reach::kElement, [] { return "element"; });
    declare("column", random_.below(4), Reach::kElement, [&] {
      return one_in(2) ? Json("column")
                       : Json{{"kind", "column"}, {"default", 0.5 * static_cast<double>(random_.below(3))}};
    });
    declare("element", random_.below(4), Reach::kElement, [&] {
      if (one_in(3)) return Json("element");
      return Json{{"kind", "element"},
                  {"dtype", one_in(2) ? "either" : one_of({"f32", "f16", "bf16", "i8", "f8e4m3", "bool"})}};
    });
    declare("group", group_size_ == 0 ? 0 : random_.below(2), Reach::kGroup, [&] { return group(one_in(2)); });
    declare("row", random_.below(3), Reach::kRow, [] { return "row"; });
    declare("scalar", random_.below(3), Reach::kScalar, [] { return "scalar"; });
  }

  Json group(bool may_have_8_bits) {
    Json declaration = {{"kind", "group"}, {"size", group_size_}};
    if (one_in(2)) declaration["dtype"] = may_have_8_bits ? one_of({"e8m0", "f8e4m3"}) : one_of({"f32", "f16", "bf16"});
    return declaration;
  }

  void declare_output(Value &value) {
    value.is_used = true;
    Json declaration = value.reach <= Reach::kRow && !one_in(4) ? "row" : "element";
    if (group_size_ != 0 && value.reach <= Reach::kGroup && !one_in(value.reach == Reach::kGroup ? 4 : 2))
      declaration = group(/*may_have_8_bits=*/!has_backward_);
    if (declaration == "element" && one_in(has_backward_ ? 4 : 2))
      declaration = {{"kind", "element"},
                     {"dtype", has_backward_ ? one_of({"f32", "f16", "bf16"}) : one_of({"i8", "f8e4m3"})}};
    if (declaration == "element" && one_in(2))
      declaration = {{"kind", "element"}, {"like", element_input(/*may_have_8_bits=*/!has_backward_)}};
    outputs_[value.text] = declaration;
  }

  std::string element_input(bool may_have_8_bits) {
    std::vector<std::string> names;
    for (const auto &[name, declared] : inputs_.items()) {
      const std::string dtype = declared.is_object() ? declared.value("dtype", "") : "";
      const bool is_element = declared == "element" || (name.starts_with("element") && dtype != "bool");
      if (is_element && (may_have_8_bits || (dtype != "i8" && dtype != "f8e4m3")))
        names.insert(names.end(), dtype == "either" ? 3 : 1, name);
    }
    return names[random_.below(std::ssize(names))];
  }

  Value stored(const Value &value) {
    if (one_in(3)) return {"stored(" + value.text + ")", value.reach};
    const std::string like = one_in(2) ? one_of({"f16", "bf16", "f8e4m3"}) : element_input(/*may_have_8_bits=*/true);
    return {"stored(" + value.text + ", " + like + ")", value.reach};
  }

  void assign(const Value &value) {
    values_.push_back({"v" + std::to_string(lines_.size()), value.reach});
    lines_.push_back(values_.back().text + " = " + value.text);
  }

  // Unused names come first, and the latest of them most often, so that lines build on each other.
  Value leaf(Reach most) {
    std::vector<Value *> all, unused;
    for (Value &value : values_) {
      if (value.reach <= most) all.push_back(&value);
      if (value.reach <= most && !value.is_used) unused.push_back(&value);
    }
    if (all.empty() || one_in(8)) return {one_of({"0", "1", "2", "0.5", "0.1", "3", "1e-3", "1.5e1"}), Reach::kScalar};
    const std::vector<Value *> &from = unused.empty() || one_in(3) ? all : unused;
    Value &value = *from[one_in(3) ? from.size() - 1 : random_.below(std::ssize(from))];
    value.is_used = true;
    return value;
  }

  Value combine(const Value &a, const Value &b) {
    const std::string text = a.text + one_of({" + ", " - ", " * "}) + b.text;
    return {one_in(3) ? text : "(" + text + ")", std::max(a.reach, b.reach)};
  }

  // Most divisions, roots and exponentials are kept from their poles, since NaN would hide everything behind it.
  Value expression(int depth, Reach most) {
    if (depth == 0 || one_in(4)) return leaf(most);
    if (neighbour_functions_ < 6 && one_in(4)) {
      const bool rotates = rotates_ && most == Reach::kElement && (group_size_ == 0 || one_in(2));
      if (rotates || (group_size_ != 0 && most >= Reach::kGroup)) return of_neighbours(depth, rotates);
    }
    const Value a = expression(depth - 1, most);
    const int64_t choice = random_.below(20);
    const bool is_bare = one_in(10);
    if (choice == 16) {
      const std::string name = one_of({"log", "log", "rsqrt", "pow2_ceil"});
      return {name + (is_bare ? "(" + a.text + ")" : "(abs(" + a.text + ") + 0.25)"), a.reach};
    }
    if (choice < 3)
      return {one_of({"abs", "tanh", "sigmoid", "relu", "silu", "gelu", "gelu_tanh"}) + "(" + a.text + ")", a.reach};
    if (choice == 3) return one_in(4) ? Value{"-(" + a.text + ")", a.reach} : stored(a);
    if (choice == 4) return {is_bare ? "sqrt(" + a.text + ")" : "sqrt(abs(" + a.text + ") + 0.25)", a.reach};
    if (choice == 5) return {is_bare ? "exp(" + a.text + ")" : "exp(min(" + a.text + ", 2))", a.reach};
    return of_several(a, choice, is_bare, depth, most);
  }

  Value of_several(const Value &a, int64_t choice, bool is_bare, int depth, Reach most) {
    const Value b = expression(depth - 1, most);
    const Reach reach = std::max(a.reach, b.reach);
    if (choice == 6) return {one_of({"min(", "max("}) + a.text + ", " + b.text + ")", reach};
    if (choice < 9) return {a.text + (is_bare ? " / (" + b.text + ")" : " / (0.5 + abs(" + b.text + "))"), reach};
    if (choice > 9 && choice < 16) return combine(a, b);
    const Value c = expression(depth - 1, most);
    if (choice == 17) return {"clamp(" + a.text + ", " + b.text + ", " + c.text + ")", std::max(reach, c.reach)};
    if (choice > 17) return choice_among(a, b, c, most);
    return {"fma(" + a.text + ", " + b.text + ", " + c.text + ")", std::max(reach, c.reach)};
  }

  // Half of them keep a root or a logarithm from what would give NaN.
  Value choice_among(const Value &a, const Value &b, const Value &c, Reach most) {
    const Reach reach = std::max({a.reach, b.reach, c.reach});
    if (one_in(2)) {
      const std::string name = one_of({"sqrt(", "log("});
      return {"where(" + a.text + " > 0.1, " + name + a.text + ") * (" + b.text + "), " + c.text + ")", reach};
    }
    const std::string sign = one_of({" < ", " <= ", " > ", " >= ", " == ", " != "});
    const Value d = leaf(most);
    return {"where(" + a.text + sign + d.text + ", " + b.text + ", " + c.text + ")", std::max(reach, d.reach)};
  }

  Value of_neighbours(int depth, bool rotates) {
    neighbour_functions_++;
    const Value a = expression(depth - 1, Reach::kElement);
    if (rotates) return {one_of({"rotate_half(", "rotate_pairs("}) + a.text + ")", Reach::kElement};
    const std::string start = one_of({"group_sum((", "group_max((", "group_max(abs("});
    return {start + a.text + "), " + std::to_string(group_size_) + ")", Reach::kGroup};
  }

  Value row_function() {
    Value row = expression(2, Reach::kElement);
    if (row.reach != Reach::kElement && !one_in(8)) row = combine(row, values_[0]);
    if (one_in(3)) {
      const std::string name = one_of({"row_max", "row_sum", "row_mean", "row_mean"});
      return {name + "(" + row.text + ")", Reach::kRow};
    }
    const std::string eps = one_of({"eps", "eps", "eps2", "1e-3"});
    if (eps[0] == 'e') inputs_[eps] = "scalar";
    return {one_of({"layer_norm(", "rms_norm("}) + row.text + ", " + eps + ")", Reach::kElement};
  }

  verify::Random random_;
  bool has_backward_, rotates_;
  int group_size_, neighbour_functions_ = 0;
  std::vector<Value> values_;
  Json inputs_, lines_, outputs_;
};

}  // namespace

std::string random_op_file(const std::string &name, uint64_t seed) { return Writer(seed).write(name).dump(2) + "\n"; }

}  // namespace normkiln::tests

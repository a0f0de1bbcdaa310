// Reads the PTX that LLVM writes. It does not check the types of operands, which is ptxas's job.
#include <algorithm>
#include <cctype>
#include <charconv>
#include <unordered_map>

#include "tests/stand_in/fault.h"
#include "tests/stand_in/kernel.h"

namespace stand_in {
namespace {

using Token = std::string_view;

class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  Token peek() const { return next_; }
  int line() const { return line_; }

  Token take() {
    if (next_.empty()) refuse("the text ends too early");
    Token token = next_;
    line_ = next_line_;
    advance();
    return token;
  }

  bool accept(Token token) {
    if (next_ != token) return false;
    take();
    return true;
  }

  void expect(Token token) {
    if (Token found = take(); found != token) refuse("expected ", token, " but found ", found);
  }

  // An integer, or the bits of a float in hexadecimal.
  uint64_t number() {
    bool negative = accept("-");
    Token token = take(), digits = token;
    int base = digits[0] == '0' ? 8 : 10;
    if (base == 8 && digits.size() > 2 && Token("xXfFdD").find(digits[1]) != Token::npos) {
      base = 16;
      digits.remove_prefix(2);
    }
    if (digits.ends_with('U')) digits.remove_suffix(1);
    std::optional<uint64_t> value = to_integer(digits, base);
    if (!value) refuse("expected a number but found ", token);
    return negative ? -*value : *value;
  }

  static std::optional<uint64_t> to_integer(Token digits, int base = 10) {
    uint64_t value = 0;
    auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
    return error == std::errc{} && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
  }

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts &...parts) const {
    fail(CUDA_ERROR_INVALID_PTX, "PTX line ", line_, ": ", parts...);
  }

 private:
  // The length of what starts here and runs to the end of `close`.
  size_t length_to(Token close, size_t from) const {
    size_t at = rest_.find(close, from);
    return at == Token::npos ? rest_.size() : at + close.size();
  }

  size_t word_length() const {
    size_t n = 0;
    while (n < rest_.size()) {
      char c = rest_[n];
      if (std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '.' || c == '%' || c == '$')
        n++;
      else if (rest_.substr(n, 2) == "::")
        n += 2;
      else
        break;
    }
    return n;
  }

  void advance() {
    while (!rest_.empty()) {
      size_t blank = std::isspace(static_cast<unsigned char>(rest_[0])) ? 1 : 0;
      if (rest_.starts_with("//")) blank = length_to("\n", 2);
      if (rest_.starts_with("/*")) blank = length_to("*/", 2);
      if (blank == 0) break;
      next_line_ += std::count(rest_.begin(), rest_.begin() + blank, '\n');
      rest_.remove_prefix(blank);
    }
    next_ = rest_.substr(0, rest_.starts_with('"') ? length_to("\"", 1) : std::max<size_t>(word_length(), 1));
    rest_.remove_prefix(next_.size());
  }

  std::string_view rest_;
  Token next_;
  int line_ = 1, next_line_ = 1;
};

struct Declaration {
  Token name;
  uint64_t size = 0, alignment = 0;  // the size of `name[]` is 0
};

// What follows .param or .shared.
Declaration parse_declaration(Tokens &tokens) {
  Declaration declared;
  if (tokens.accept(".align")) declared.alignment = tokens.number();
  Token type = tokens.take();
  declared.size = Tokens::to_integer(type.substr(std::min<size_t>(2, type.size()))).value_or(0) / 8;
  if (declared.size == 0) tokens.refuse("unknown type ", type);
  if (declared.alignment == 0) declared.alignment = declared.size;
  if (tokens.accept(".ptr")) {
    tokens.accept(".global");
    if (tokens.accept(".align")) tokens.number();
  }
  declared.name = tokens.take();
  if (tokens.accept("[")) {
    declared.size *= tokens.peek() == "]" ? 0 : tokens.number();
    tokens.expect("]");
  }
  return declared;
}

void rank_instructions(std::vector<Instruction> &code) {
  auto rank = static_cast<uint32_t>(code.size());
  std::vector<bool> seen(code.size());
  std::vector<uint32_t> path{0};
  seen[0] = true;
  auto visit = [&](uint32_t pc) {
    if (seen[pc]) return false;
    seen[pc] = true;
    path.push_back(pc);
    return true;
  };
  while (!path.empty()) {
    uint32_t pc = path.back();
    bool branches = code[pc].kind == Kind::branch;
    bool falls_through = branches ? code[pc].guard.has_value() : code[pc].kind != Kind::end;
    if ((branches && visit(code[pc].target)) || (falls_through && visit(pc + 1))) continue;
    code[pc].rank = rank--;
    path.pop_back();
  }
}

class KernelParser {
 public:
  KernelParser(Tokens &tokens, const std::vector<Declaration> &module_shared)
      : tokens_(tokens), module_shared_(module_shared) {}

  Kernel parse(int major) {
    kernel_.major = major;
    kernel_.name = tokens_.take();
    Register special = tid;
    for (Token name : {"%tid.x", "%tid.y", "%tid.z", "%ntid.x", "%ntid.y", "%ntid.z", "%ctaid.x", "%ctaid.y",
                       "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "_"}) {
      scopes_[0].names[name] = special++;
    }
    parse_parameters();
    parse_attributes();
    do parse_statement();
    while (scopes_.size() > 1);
    if (kernel_.static_shared_bytes > default_shared_limit) {
      tokens_.refuse(kernel_.name, " has ", kernel_.static_shared_bytes, " bytes of static shared memory, over 48 KB");
    }
    link();
    share_registers(kernel_);
    return std::move(kernel_);
  }

 private:
  struct Scope {
    std::unordered_map<Token, Register> names;
    std::unordered_map<Token, uint64_t> ranges;  // %r<8>, whose registers are numbered when first used
  };

  Register constant(uint64_t value) {
    auto [entry, is_new] = constants_.try_emplace(value, kernel_.registers);
    if (is_new) kernel_.constants.emplace_back(kernel_.registers++, value);
    return entry->second;
  }

  // Variables lie far apart and are no better aligned than they ask, so that a stray access cannot pass by luck.
  uint64_t place(const Declaration &declared) { return (++variables_ << 20) + declared.alignment; }

  void parse_parameters() {
    tokens_.expect("(");
    uint64_t bytes = 0;
    while (tokens_.accept(".param")) {
      Declaration declared = parse_declaration(tokens_);
      kernel_.parameters.push_back({place(declared), declared.size});
      scopes_[0].names[declared.name] = constant(kernel_.parameters.back().address);
      bytes = (bytes + declared.alignment - 1) / declared.alignment * declared.alignment + declared.size;
      if (!tokens_.accept(",")) break;
    }
    tokens_.expect(")");
    if (bytes > 4096) tokens_.refuse(kernel_.name, " has ", bytes, " bytes of parameters, over 4 KB");
  }

  void parse_attributes() {
    while (tokens_.peek() != "{") {
      Token name = tokens_.take();
      Dim3 values{1, 1, 1};
      for (int i = 0; i < 3 && (i == 0 || tokens_.accept(",")); i++) values[i] = tokens_.number();
      if (name == ".maxntid")
        kernel_.maxntid = values;
      else if (name == ".reqntid")
        kernel_.reqntid = values;
      else if (name != ".minnctapersm" && name != ".maxnreg")
        tokens_.refuse("unknown directive ", name);
    }
  }

  Register add_shared(const Declaration &declared, Scope &scope) {
    if (declared.size == 0) {  // all dynamic arrays start at the same byte
      if (kernel_.dynamic_shared_address == 0) kernel_.dynamic_shared_address = place(declared);
      return scope.names[declared.name] = constant(kernel_.dynamic_shared_address);
    }
    kernel_.shared.push_back({place(declared), declared.size});
    kernel_.static_shared_bytes += declared.size;
    return scope.names[declared.name] = constant(kernel_.shared.back().address);
  }

  void parse_registers() {
    tokens_.take();  // the type
    do {
      Token name = tokens_.take();
      if (tokens_.accept("<")) {
        scopes_.back().ranges[name] = tokens_.number();
        tokens_.expect(">");
      } else {
        scopes_.back().names[name] = kernel_.registers++;
      }
    } while (tokens_.accept(","));
  }

  void parse_statement() {
    Token first = tokens_.take();
    if (first == "{") {
      scopes_.emplace_back();
    } else if (first == "}") {
      scopes_.pop_back();
    } else if (tokens_.accept(":")) {
      if (!labels_.emplace(first, kernel_.code.size()).second) tokens_.refuse("a second label ", first);
    } else {
      if (first == ".reg")
        parse_registers();
      else if (first == ".shared")
        add_shared(parse_declaration(tokens_), scopes_.back());
      else if (first == ".pragma")
        tokens_.take();
      else if (first[0] == '.')
        tokens_.refuse("unknown directive ", first);
      else
        parse_instruction(first);
      tokens_.expect(";");
    }
  }

  std::optional<Register> find_name(Token name) {
    size_t stem = name.find_last_not_of("0123456789") + 1;
    for (size_t depth = scopes_.size(); depth-- > 0;) {
      Scope &scope = scopes_[depth];
      if (auto found = scope.names.find(name); found != scope.names.end()) return found->second;
      auto range = scope.ranges.find(name.substr(0, stem));
      if (range != scope.ranges.end() && Tokens::to_integer(name.substr(stem)).value_or(UINT64_MAX) < range->second) {
        return scope.names[name] = kernel_.registers++;
      }
    }
    auto shared = std::ranges::find(module_shared_, name, &Declaration::name);
    if (shared == module_shared_.end()) return std::nullopt;
    return add_shared(*shared, scopes_[0]);
  }

  Register parse_value() {
    if (tokens_.peek().find_first_of("-0123456789") == 0) return constant(tokens_.number());
    Token name = tokens_.take();
    std::optional<Register> found = find_name(name);
    if (!found) tokens_.refuse("unknown operand ", name);
    return *found;
  }

  // Returns their shape, as find_form() spells it.
  std::string parse_operands(Instruction &instruction) {
    std::string shape;
    size_t count = 0;
    while (tokens_.peek() != ";") {
      if (count > 0) tokens_.expect(",");
      if (count == instruction.operands.size()) tokens_.refuse("unknown instruction: too many operands");
      if (tokens_.peek() == "{" || tokens_.peek() == "[") shape += tokens_.take();
      instruction.operands[count++] = parse_value();
      if (shape.ends_with('[') && tokens_.accept("+")) instruction.offset = static_cast<int64_t>(tokens_.number());
      shape += 'r';
      if (tokens_.peek() == "}" || tokens_.peek() == "]") shape += tokens_.take();
      if (shape.ends_with("{r}")) shape.replace(shape.size() - 3, 3, 1, 'r');  // a list of one is a scalar
    }
    return shape;
  }

  void parse_instruction(Token opcode) {
    Instruction instruction;
    instruction.line = tokens_.line();
    if (opcode == "@") {
      instruction.guard_negated = tokens_.accept("!");
      instruction.guard = parse_value();
      opcode = tokens_.take();
    }
    Token label = opcode.starts_with("bra") ? tokens_.take() : "";
    std::string spelling = std::string(opcode) + " " + (label.empty() ? parse_operands(instruction) : "label");
    const Form *form = find_form(spelling);
    if (!form) tokens_.refuse("unknown instruction ", spelling);
    if ((opcode.starts_with("griddepcontrol") || opcode.find("e4m3") != Token::npos) && kernel_.major < 9)
      tokens_.refuse(opcode, " needs sm_90");
    if (instruction.guard && form->kind >= Kind::shuffle) tokens_.refuse("unknown instruction: a predicated ", opcode);
    if (form->kind == Kind::branch) branches_.emplace_back(kernel_.code.size(), label);
    static_cast<Form &>(instruction) = *form;
    kernel_.code.push_back(instruction);
  }

  void link() {
    std::vector<Instruction> &code = kernel_.code;
    labels_[""] = code.size();  // `ret` names no label
    code.emplace_back().line = tokens_.line();
    for (auto [pc, label] : branches_) {
      auto found = labels_.find(label);
      if (found == labels_.end()) fail(CUDA_ERROR_INVALID_PTX, "PTX line ", code[pc].line, ": unknown label ", label);
      code[pc].target = found->second;
      code[found->second].has_label = true;
    }
    rank_instructions(code);
  }

  Tokens &tokens_;
  const std::vector<Declaration> &module_shared_;
  Kernel kernel_;
  std::vector<Scope> scopes_{1};
  std::unordered_map<uint64_t, Register> constants_;
  std::unordered_map<Token, size_t> labels_;
  std::vector<std::pair<size_t, Token>> branches_;
  uint64_t variables_ = 0;
};

}  // namespace

std::vector<Kernel> parse_ptx(std::string_view text) {
  Tokens tokens(text);
  tokens.expect(".version");
  if (Token version = tokens.take(); version != "7.8") {
    fail(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the stand-in reads PTX ISA 7.8, not ", version);
  }
  tokens.expect(".target");
  const int major = tokens.accept("sm_90") ? 9 : 8;
  if (major == 8) tokens.expect("sm_80");
  for (Token token : {".address_size", "64"}) tokens.expect(token);

  std::vector<Declaration> shared;
  std::vector<Kernel> kernels;
  while (!tokens.peek().empty()) {
    Token directive = tokens.take();
    if (directive == ".visible" || directive == ".extern") directive = tokens.take();
    if (directive == ".entry") {
      kernels.push_back(KernelParser(tokens, shared).parse(major));
    } else if (directive == ".shared") {
      shared.push_back(parse_declaration(tokens));
      tokens.expect(";");
    } else {
      tokens.refuse("unknown directive ", directive);
    }
  }
  return kernels;
}

}  // namespace stand_in

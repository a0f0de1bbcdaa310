#include "tools/bench/loop_source.h"

#include <cmath>
#include <sstream>
#include <utility>

#include "generators/spec/kept_rows.h"

namespace normkiln::tools {

using namespace normkiln::compiler;
using namespace normkiln::verify;
using std::string;
using std::to_string;

namespace {

// For each dtype: the type that holds it, and the ways from and to a float.
constexpr const char *kPrelude = R"(#include <math.h>
#include <stdint.h>
typedef union { float value; uint32_t bits; } word;
static inline float as_float(uint32_t bits) { return (word){.bits = bits}.value; }
static inline uint32_t as_bits(float value) { return (word){.value = value}.bits; }
typedef float t_f32;
typedef uint16_t t_bf16;
typedef int8_t t_i8;
typedef uint8_t t_f8e4m3, t_e8m0, t_bool;
#define from_f32(v) (v)
#define to_f32(v) (v)
#define from_f16(v) ((float)(v))
#define to_f16(v) ((_Float16)(v))
#define t_f16 _Float16
static inline float from_bf16(t_bf16 v) { return as_float((uint32_t)v << 16); }
static inline t_bf16 to_bf16(float v) { return (as_bits(v) + 0x7fff + (as_bits(v) >> 16 & 1)) >> 16; }
static inline float from_i8(t_i8 v) { return v; }
static inline t_i8 to_i8(float v) { return (int)rintf(fminf(fmaxf(v, -128), 127)); }
static inline float from_bool(t_bool v) { return v != 0; }
static inline float from_e8m0(t_e8m0 v) { return as_float((uint32_t)v << 23); }
static inline t_e8m0 to_e8m0(float v) { return (as_bits(v) + 0x7fffff) >> 23; }
static inline float from_f8e4m3(t_f8e4m3 v) {
  const float size = (v & 0x78) == 0 ? (v & 7) * 0x1p-9f : as_float(((v & 0x7f) << 20) + (120 << 23));
  return v & 0x80 ? -size : size;
}
static inline t_f8e4m3 to_f8e4m3(float v) {
  const uint32_t size = as_bits(fminf(fabsf(v), 448));
  const uint32_t normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  return (size < 121u << 23 ? as_bits(as_float(size) + 0x1p14f) : normal) | (as_bits(v) >> 24 & 0x80);
}
)";

// With its arguments as $0 and so on.
const char *spelling_of(Fn fn) {
  static const std::map<Fn, const char *> kSpellings = {
      {Fn::kAdd, "$0 + $1"},
      {Fn::kSub, "$0 - $1"},
      {Fn::kMul, "$0 * $1"},
      {Fn::kDiv, "$0 / $1"},
      {Fn::kNeg, "-$0"},
      {Fn::kFma, "$0 * $1 + $2"},
      {Fn::kAbs, "fabsf($0)"},
      {Fn::kMin, "fminf($0, $1)"},
      {Fn::kMax, "fmaxf($0, $1)"},
      {Fn::kSqrt, "sqrtf($0)"},
      {Fn::kExp, "expf($0)"},
      {Fn::kLog, "logf($0)"},
      {Fn::kTanh, "tanhf($0)"},
      {Fn::kSigmoid, "1 / (1 + expf(-$0))"},
      {Fn::kRelu, "fmaxf($0, 0)"},
      {Fn::kSilu, "$0 / (1 + expf(-$0))"},
      {Fn::kGelu, "0.5f * $0 * (1 + erff($0 * 0.70710678f))"},
      {Fn::kGeluTanh, "$0 / (1 + expf(-1.59576912f * ($0 + 0.044715f * $0 * $0 * $0)))"},
      {Fn::kPow2Ceil, "from_e8m0(to_e8m0($0))"},
      {Fn::kClamp, "fminf(fmaxf($0, $1), $2)"},
      {Fn::kIfLess, "$0 < $1 ? $2 : $3"},
      {Fn::kIfAtMost, "$0 <= $1 ? $2 : $3"},
      {Fn::kIfEqual, "$0 == $1 ? $2 : $3"}};
  return kSpellings.at(fn);
}

string literal(double number) { return (std::ostringstream() << "((float)" << std::hexfloat << number << ")").str(); }

Formula formula_of_norm(const Problem &problem) {
  Formula formula;
  const auto add = [&](Fn fn, const std::vector<int> &args, const string &name = "", Kind kind = Kind::kElement) {
    formula.nodes.push_back({fn, kind, args, 0, name});
    return static_cast<int>(formula.nodes.size()) - 1;
  };
  int v = add(Fn::kInput, {}, "x");
  if (problem["residual"]) v = add(Fn::kStored, {add(Fn::kAdd, {v, add(Fn::kInput, {}, "residual")})});
  if (problem["sum"]) formula.results.push_back({"sum", v});
  const bool centres = problem.variant.op == NORMKILN_LAYER_NORM;
  v = add(centres ? Fn::kLayerNorm : Fn::kRmsNorm, {v, add(Fn::kInput, {}, "eps", Kind::kScalar)});
  if (problem["weight"]) v = add(Fn::kMul, {v, add(Fn::kInput, {}, "weight")});
  if (centres && problem["bias"]) v = add(Fn::kAdd, {v, add(Fn::kInput, {}, "bias")});
  formula.results.push_back({"y", v});
  return formula;
}

// Each sum and each rotation has a loop, and one more writes the outputs. What such a loop computes is stored, for the
// later ones to read: in the output that holds it, or else in a row of scratch memory.
class Writer {
 public:
  explicit Writer(const Problem &problem) : problem_(problem), signature_(problem.signature(Pass::kForward)) {
    const normkiln_op op = problem.variant.op;
    formula_ = is_norm(op) ? formula_of_norm(problem) : find_op(op)->formula(Pass::kForward, problem.dtype());
    if (!is_norm(op)) in_output_ = keeping_of({.dtype = problem.dtype(), .form = {op}}).in_output;
    if (is_norm(op) && problem["sum"]) in_output_ = formula_.results[0];
  }

  LoopSource write() {
    for (int i = 0; i < std::ssize(formula_.nodes); i++) define(i);
    string elements;
    for (const Result &result : formula_.results) {
      const int tensor = signature_.index_of(result.name);
      const Kind kind = signature_.tensors[tensor].kind;
      if (result.name == in_output_.name && is_in_output_) continue;
      if (kind == Kind::kElement) elements += store(tensor, use(result.node));
      if (kind == Kind::kGroup) body_ += kGroups + store(tensor, use(result.node));
      if (kind == Kind::kRow) body_ += store(tensor, use(result.node));
    }
    loop(elements);
    string parameters, arguments;
    for (const int i : signature_.all()) {
      const Array &array = problem_.tensor(Pass::kForward, i);
      if (!array) continue;
      parameters += string("t_") + name_of(array.dtype()) + " *restrict t" + to_string(i) + ", ";
      arguments += "tensors[" + to_string(i) + "], ";
    }
    for (int i = 0; i < kept_rows_; i++) {
      parameters += "float *restrict kept" + to_string(i) + ", ";
      arguments += "scratch + " + to_string(i) + " * width, ";
    }
    const string sizes = "int64_t rows, int64_t width) {\n";
    return {kPrelude + ("__attribute__((noinline)) static void run(" + parameters) + "const double *scalars, " + sizes +
                "const int64_t size = " + to_string(signature_.neighbours.width_multiple()) +
                ";\nfor (int64_t row = 0; row < rows; row++) {\n" + body_ + "}\n}\nvoid " + kPlainLoopName +
                "(void *const *tensors, const double *scalars, float *scratch, " + sizes + "run(" + arguments +
                "scalars, rows, width);\n}\n",
            kept_rows_};
  }

 private:
  static constexpr const char *kGroups = "for (int64_t g = 0; g < width / size; g++) ";

  string place_in(int tensor) const {
    const std::array indices = {"row * width + i", "i", "row * (width / size) + g", "row"};
    return "t" + to_string(tensor) + "[" + indices.at(static_cast<int>(signature_.tensors[tensor].kind)) + "]";
  }
  string dtype_of(int tensor) const { return name_of(problem_.tensor(Pass::kForward, tensor).dtype()); }
  string load(int tensor) const { return "from_" + dtype_of(tensor) + "(" + place_in(tensor) + ")"; }
  string store(int tensor, const string &value) const {
    return place_in(tensor) + " = to_" + dtype_of(tensor) + "(" + value + ");\n";
  }
  string new_row() { return "kept" + to_string(kept_rows_++); }

  string input(const string &name) const {
    const int tensor = signature_.index_of(name);
    if (tensor < 0) {
      const Operand *scalar = std::ranges::find(signature_.scalars, name, &Operand::name);
      return "(float)scalars[" + to_string(scalar - signature_.scalars.begin()) + "]";
    }
    return problem_.tensor(Pass::kForward, tensor) ? load(tensor) : literal(signature_.tensors[tensor].if_absent);
  }

  string spelling(int index) {
    const Node &node = formula_.nodes[index];
    if (node.fn == Fn::kInput) return input(node.name);
    if (node.fn == Fn::kNumber) return literal(node.number);
    const string dtype = name_of(node.fn == Fn::kStored ? rounds_to(node, problem_.dtype()) : NORMKILN_F32);
    string text = node.fn == Fn::kStored      ? "from_" + dtype + "(to_" + dtype + "($0))"
                  : is_norm_function(node.fn) ? "($0 - mean" + to_string(index) + ") * rstd" + to_string(index)
                                              : spelling_of(node.fn);
    for (size_t at = text.find('$'); at != string::npos; at = text.find('$'))
      text.replace(at, 2, use(node.args[text[at + 1] - '0']));
    return text;
  }

  // A name for the node, in the loop that is being written.
  string use(int node) {
    if (known_.contains(node)) return known_[node];
    const string name = "v" + to_string(node);
    if (in_loop_.insert(node).second) {
      const string value = spelling(node);
      statements_ += "const float " + name + " = " + value + ";\n";
    }
    return name;
  }

  // Ends that loop. `before` and `after` stand around it for each group.
  void loop(const string &last, const string &before = "", const string &after = "") {
    const string inner = " {\n" + std::exchange(statements_, {}) + last + "}\n";
    body_ += signature_.neighbours.group_size == 0
                 ? "for (int64_t i = 0; i < width; i++)" + inner
                 : kGroups + ("{\n" + before) + "for (int64_t i = g * size; i < (g + 1) * size; i++)" + inner + after +
                       "}\n";
    in_loop_.clear();
  }

  // Likewise, and later loops read the node back.
  string use_and_keep(int node) {
    const Node &own = formula_.nodes[node];
    string value = use(node);
    if (known_.contains(node) || own.fn == Fn::kInput) return value;
    if (own.fn == Fn::kAbs) return use_and_keep(own.args[0]), value;
    if (node == in_output_.node) {
      const int tensor = signature_.index_of(in_output_.name);
      statements_ += store(tensor, own.fn == Fn::kStored ? use(own.args[0]) : value);
      is_in_output_ = true;
      return known_[node] = load(tensor);
    }
    known_[node] = new_row() + "[i]";
    statements_ += known_[node] + " = " + value + ";\n";
    return value;
  }

  void define_norm(const Node &node, const string &mean, const string &rstd) {
    body_ += "float " + mean + " = 0, " + rstd + " = 0;\n";
    if (node.fn == Fn::kLayerNorm) {
      loop(mean + " += " + use_and_keep(node.args[0]) + ";\n");
      body_ += mean + " /= width;\n";
    }
    const string centred = "(" + use_and_keep(node.args[0]) + " - " + mean + ")";
    loop(rstd + " += " + centred + " * " + centred + ";\n");
    body_ += rstd + " = 1 / sqrtf(" + rstd + " / width + " + use(node.args[1]) + ");\n";
  }

  string define_sum(const Node &node, const string &name) {
    const bool is_largest = node.fn == Fn::kRowMax || node.fn == Fn::kGroupMax;
    const string value = use_and_keep(node.args[0]),
                 start = "float " + name + (is_largest ? " = -0x1p127f;\n" : " = 0;\n");
    const string step = is_largest ? name + " = fmaxf(" + name + ", " + value + ");\n" : name + " += " + value + ";\n";
    if (is_group_function(node.fn)) {
      const string place = new_row() + "[g]";
      loop(step, start, place + " = " + name + ";\n");
      return place;
    }
    body_ += start;
    loop(step);
    return node.fn == Fn::kRowMean ? "(" + name + " / width)" : name;
  }

  string define_rotation(const Node &node) {
    const string from = new_row(), to = new_row();
    loop(from + "[i] = " + use(node.args[0]) + ";\n");
    const bool halves = node.fn == Fn::kRotateHalf;
    const string first = halves ? "[i]" : "[2 * i]", second = halves ? "[i + width / 2]" : "[2 * i + 1]";
    body_ += "for (int64_t i = 0; i < width / 2; i++) " + to + first + " = -" + from + second + ", " + to + second +
             " = " + from + first + ";\n";
    if (formula_.nodes[node.args[0]].kind == Kind::kElement) known_.emplace(node.args[0], from + "[i]");
    return to + "[i]";
  }

  // Everything but the pointwise parts of elements, which each loop computes for itself.
  void define(int index) {
    const Node &node = formula_.nodes[index];
    const string name = "v" + to_string(index);
    if (is_norm_function(node.fn)) {
      define_norm(node, "mean" + to_string(index), "rstd" + to_string(index));
    } else if (is_rotation(node.fn)) {
      known_[index] = define_rotation(node);
    } else if (is_row_function(node.fn) || is_group_function(node.fn)) {
      known_[index] = define_sum(node, name);
    } else if (node.kind == Kind::kGroup) {
      const string value = spelling(index);
      body_ += kGroups + (known_[index] = new_row() + "[g]") + " = " + value + ";\n";
    } else if (node.kind != Kind::kElement) {
      body_ += "const float " + name + " = " + spelling(index) + ";\n";
      known_[index] = name;
    }
  }

  const Problem &problem_;
  const Signature &signature_;
  Formula formula_;
  Result in_output_ = {"", -1};
  bool is_in_output_ = false;
  std::map<int, string> known_;  // outside the present loop
  std::set<int> in_loop_;
  string body_, statements_;
  int kept_rows_ = 0;
};

}  // namespace

LoopSource loop_source(const Problem &problem) { return Writer(problem).write(); }

}  // namespace normkiln::tools

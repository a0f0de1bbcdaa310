// What an op computes, as a graph in which equal parts stand once.
#pragma once

#include <string>
#include <vector>

#include "runtime/abi/signature.h"
#include "runtime/abi/targets.h"

namespace normkiln::compiler {

using namespace normkiln::internal;
using internal::row_of;

// Every operation rounds once, in the order given. The arguments are a, b, c and d.
enum class Fn {
  kInput,   // the operand `name`
  kNumber,  // `number`, rounded to the arithmetic's type
  kAdd,
  kSub,
  kMul,
  kDiv,
  kNeg,
  kFma,
  kAbs,
  kMin,
  kMax,
  kSqrt,
  kExp,
  kTanh,
  kSigmoid,
  kRelu,
  kSilu,
  kGelu,
  kGeluTanh,
  kStored,  // see rounds_to()
  kLayerNorm,
  kRmsNorm,  // of a, with b for eps, which is a scalar
  kRowSum,
  kRowMean,
  kRowMax,
  kLog,
  kPow2Ceil,
  kClamp,   // between scalars
  kIfLess,  // a < b ? c : d, so d if either is NaN
  kIfAtMost,
  kIfEqual,
  kRotateHalf,
  kRotatePairs,
  kGroupSum,
  kGroupMax,

  // Only a backward has these.
  kGiven,    // -1 if the call has the gradient `name`, and otherwise 0
  kIfGiven,  // b if a is -1, and +0 if a is 0
  kSiluSlope,
  kGeluSlope,
  kGeluTanhSlope,  // the derivative at a
  kNormGradient,   // that of the first argument of the norm a, whose result has the gradient b
};

// What a function reads of its arguments.
enum class Reads { kNothing, kOwnColumn, kPartner, kGroup, kRow, kRowForEach };

constexpr int kOfAPolynomial = 24;  // instructions, for an exponential or a logarithm

// A function also has its expression in algorithm/functions.cpp, and its derivative in spec/op/derivation.cpp.
struct FunctionRow {
  Fn fn;
  const char *name;
  const char *parameters = nullptr;  // null: a formula does not call it by this name
  int instructions = 1;              // roughly
  Reads reads = Reads::kOwnColumn;
};

inline constexpr auto kFunctions = std::to_array<FunctionRow>({
    {Fn::kInput, "input", nullptr, 0, Reads::kNothing},
    {Fn::kNumber, "number", nullptr, 0},
    {Fn::kAdd, "add"},
    {Fn::kSub, "sub"},
    {Fn::kMul, "mul"},
    {Fn::kDiv, "div"},
    {Fn::kNeg, "neg"},
    {Fn::kFma, "fma", "a, b, c"},
    {Fn::kAbs, "abs", "v"},
    {Fn::kMin, "min", "a, b", 4},
    {Fn::kMax, "max", "a, b", 4},
    {Fn::kSqrt, "sqrt", "v"},
    {Fn::kExp, "exp", "v", kOfAPolynomial},
    {Fn::kTanh, "tanh", "v", kOfAPolynomial},
    {Fn::kSigmoid, "sigmoid", "v", kOfAPolynomial},
    {Fn::kRelu, "relu", "v"},
    {Fn::kSilu, "silu", "v", kOfAPolynomial},
    {Fn::kGelu, "gelu", "v", kOfAPolynomial},
    {Fn::kGeluTanh, "gelu_tanh", "v", kOfAPolynomial},
    {Fn::kStored, "stored", "v", 4},
    {Fn::kLayerNorm, "layer_norm", "v, eps", 1, Reads::kRowForEach},
    {Fn::kRmsNorm, "rms_norm", "v, eps", 1, Reads::kRowForEach},
    {Fn::kRowSum, "row_sum", "v", 1, Reads::kRow},
    {Fn::kRowMean, "row_mean", "v", 1, Reads::kRow},
    {Fn::kRowMax, "row_max", "v", 1, Reads::kRow},
    {Fn::kLog, "log", "v", kOfAPolynomial},
    {Fn::kPow2Ceil, "pow2_ceil", "v", 4},
    {Fn::kClamp, "clamp", "v, low, high", 4},
    {Fn::kIfLess, "if_less"},
    {Fn::kIfAtMost, "if_at_most"},
    {Fn::kIfEqual, "if_equal"},
    {Fn::kRotateHalf, "rotate_half", "v", 1, Reads::kPartner},
    {Fn::kRotatePairs, "rotate_pairs", "v", 1, Reads::kPartner},
    {Fn::kGroupSum, "group_sum", "v, size", 1, Reads::kGroup},
    {Fn::kGroupMax, "group_max", "v, size", 1, Reads::kGroup},
    {Fn::kGiven, "given", nullptr, 0, Reads::kNothing},
    {Fn::kIfGiven, "if_given"},
    {Fn::kSiluSlope, "silu_slope", nullptr, kOfAPolynomial},
    {Fn::kGeluSlope, "gelu_slope", nullptr, kOfAPolynomial},
    {Fn::kGeluTanhSlope, "gelu_tanh_slope", nullptr, kOfAPolynomial},
    {Fn::kNormGradient, "norm_gradient", nullptr, 1, Reads::kRowForEach},
});
static_assert(std::ranges::is_sorted(kFunctions, {}, &FunctionRow::fn) &&
              kFunctions.back().fn == static_cast<Fn>(kFunctions.size() - 1));

constexpr const FunctionRow &row_of(Fn fn) { return kFunctions[static_cast<int>(fn)]; }
constexpr bool is_norm_function(Fn fn) { return fn == Fn::kLayerNorm || fn == Fn::kRmsNorm; }
constexpr bool is_row_function(Fn fn) { return row_of(fn).reads == Reads::kRow; }
constexpr bool is_group_function(Fn fn) { return row_of(fn).reads == Reads::kGroup; }
constexpr bool is_rotation(Fn fn) { return row_of(fn).reads == Reads::kPartner; }
constexpr bool is_choice(Fn fn) { return fn == Fn::kIfLess || fn == Fn::kIfAtMost || fn == Fn::kIfEqual; }

// Whether it takes its arguments element by element. A number has none.
constexpr bool is_pointwise(Fn fn) { return row_of(fn).reads == Reads::kOwnColumn; }

struct Node {
  Fn fn;
  Kind kind;              // a column counts as an element
  std::vector<int> args;  // earlier nodes
  double number = 0;
  std::string name = {};
};

// Of kStored, whose number is a normkiln_dtype, or 0 for the op's.
inline normkiln_dtype rounds_to(const Node &stored, normkiln_dtype op) {
  return stored.number == 0 ? op : static_cast<normkiln_dtype>(static_cast<int>(stored.number));
}

// An output of a pass, whose node may vary less than it does. A summed output is the sum
// of the node over the rows, or of `node * factor + addend`, in which the product is not rounded.
struct Result {
  std::string name;
  int node;
  int factor = -1, addend = -1;

  std::vector<int> nodes() const {
    std::vector<int> all = {node, factor, addend};
    std::erase(all, -1);
    return all;
  }
};

// Every node is needed by some result.
struct Formula {
  std::vector<Node> nodes;
  std::vector<Result> results;
};

// Of a forward. An op with a long one is compiled in another way; see generators/algorithm/routine.h.
inline bool is_long(const Formula &formula) {
  int instructions = 0;
  for (const Node &node : formula.nodes) instructions += row_of(node.fn).instructions;
  return instructions > 128;
}

}  // namespace normkiln::compiler

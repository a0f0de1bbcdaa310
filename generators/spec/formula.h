// What an op computes, as a graph in which equal parts stand once.
#pragma once

#include <string>
#include <vector>

#include "runtime/abi/signature.h"

namespace normkiln::compiler {

using namespace normkiln::internal;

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

  // Only a backward has these.
  kGiven,    // -1 if the call has the gradient `name`, and otherwise 0
  kIfGiven,  // b if a is -1, and +0 if a is 0
  kIfLess,   // a < b ? c : d, so d if either is NaN
  kIsEqual,  // 1 or 0
  kSiluSlope,
  kGeluSlope,
  kGeluTanhSlope,  // the derivative at a
  kNormGradient,   // that of the first argument of the norm a, whose result has the gradient b
};

constexpr bool is_norm_function(Fn fn) { return fn == Fn::kLayerNorm || fn == Fn::kRmsNorm; }
constexpr bool is_row_function(Fn fn) { return fn == Fn::kRowSum || fn == Fn::kRowMean || fn == Fn::kRowMax; }

// Whether it takes its arguments element by element. A number has none.
constexpr bool is_pointwise(Fn fn) {
  return fn != Fn::kInput && fn != Fn::kGiven && fn != Fn::kNormGradient && !is_norm_function(fn) &&
         !is_row_function(fn);
}

// The functions that are made from an exponential take about as many instructions as 24 of the others.
constexpr bool has_exponential(Fn fn) {
  using enum Fn;
  return std::ranges::count(
             std::array{kExp, kTanh, kSigmoid, kSilu, kGelu, kGeluTanh, kSiluSlope, kGeluSlope, kGeluTanhSlope}, fn) >
         0;
}

struct Node {
  Fn fn;
  Kind kind;  // kScalar, kRow or kElement; a column counts as an element, and a row function's result as a row
  std::vector<int> args;  // earlier nodes
  double number = 0;
  std::string name = {};
};

// Of kStored, whose number is a normkiln_dtype, or 0 for the op's.
inline normkiln_dtype rounds_to(const Node &stored, normkiln_dtype op) {
  return stored.number == 0 ? op : static_cast<normkiln_dtype>(static_cast<int>(stored.number));
}

// An output of a pass. An element may have a node of any kind, and a row any but an element. A summed output is the sum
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
  for (const Node &node : formula.nodes) {
    const bool selects = node.fn == Fn::kMin || node.fn == Fn::kMax || node.fn == Fn::kStored;
    instructions += node.args.empty() ? 0 : has_exponential(node.fn) ? 24 : selects ? 4 : 1;
  }
  return instructions > 128;
}

}  // namespace normkiln::compiler

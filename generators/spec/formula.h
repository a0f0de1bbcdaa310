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
  kStored,
  kLayerNorm,
  kRmsNorm,  // of a, with b for eps, which is a scalar
  kRowSum,
  kRowMean,
  kRowMax,

  // Only a backward has these.
  kIfLess,  // a < b ? c : d, so d if either is NaN
  kSiluSlope,
  kGeluSlope,
  kGeluTanhSlope,  // the derivative at a
  kNormGradient,   // that of the first argument of the norm a, whose result has the gradient b
};

struct Node {
  Fn fn;
  Kind kind;  // kScalar, kRow or kElement; a column counts as an element, and a row function's result as a row
  std::vector<int> args;  // earlier nodes
  double number = 0;
  std::string name = {};
};

// An output of a pass. An element may have a node of any kind, and a row any but an element. A summed output is the sum
// of the node over the rows, or of its product with `factor`, which is then not rounded.
struct Result {
  std::string name;
  int node;
  int factor = -1;
};

// Every node is needed by some result.
struct Formula {
  std::vector<Node> nodes;
  std::vector<Result> results;
};

}  // namespace normkiln::compiler

// A part of a long formula, as a list of steps that Halide never sees.
//
// Halide's passes and LLVM's take far more than linear time over one large expression, and a kernel has a copy of it
// for each vector of each sweep. A routine is compiled once for a kernel, a few steps at a time, and each of those
// places calls it. The operations and their order stay the same, and so do the bits.
#pragma once

#include <functional>

#include "Halide.h"
#include "generators/spec/formula.h"
#include "runtime/abi/targets.h"

namespace normkiln::compiler {

using Halide::Expr;
using Values = std::vector<Expr>;

// Its values count the sources first, and then the steps.
struct Routine {
  struct Step {
    Fn fn;
    Expr value;  // in terms of the variables step_argument(0) and so on
    std::vector<int> args;
  };

  // Computes the `roots` from the nodes that are known.
  Routine(const std::vector<Node> &nodes, const std::vector<int> &roots, const std::function<bool(int)> &is_known,
          normkiln_dtype dtype, Target target);

  std::vector<int> sources;  // the nodes that it takes
  std::vector<Step> steps;
  std::vector<int> results;
};

inline std::string step_argument(size_t index) { return "argument" + std::to_string(index); }

// One result of one of a kernel's routines, which is a call named "routine:<routine>:<result>".
Expr call_of_routine(size_t routine, size_t result, Halide::Type type, const Values &sources);
constexpr const char *kRoutineCall = "routine:";

}  // namespace normkiln::compiler

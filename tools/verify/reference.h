// Compares results with the textbook formulas in wider arithmetic: double, or long double for f64.
#pragma once

#include <string>

#include "tools/verify/problem.h"

namespace normkiln::verify {

// The worst element of a pass's outputs. Its error counts in units of what docs/numerics.md allows, so up to 1 keeps
// the promise. A NaN that the formula does not give counts as infinite.
struct Worst {
  double error = 0;
  std::string where;

  bool within_promise() const { return error <= 1; }
};

Worst compare(const Problem &problem, Pass pass);

// Sets what a backward takes from the forward to the reference's, rounded: mean, rstd and the sum, or the
// outputs that an op file's reads.
void set_statistics(Problem &problem);

}  // namespace normkiln::verify

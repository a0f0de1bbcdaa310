// Passes over a kernel's loop over its steps of rows, for what Halide cannot schedule.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// Lets the last step have fewer rows. The loops over a step's rows end early, and what fills a vector with a value for
// each row goes on with zeros. No access leaves the call's rows.
Halide::Internal::Stmt allow_ragged_step(const Halide::Internal::Stmt &kernel, int step,
                                         const std::vector<Tensor> &tensors);

// Writes each step after the sums of the next, whose square roots then have no loop waiting for them.
Halide::Internal::Stmt sum_a_step_ahead(const Halide::Internal::Stmt &kernel);

// The ends and starts of the names that those two go by.
constexpr const char *kInStep = "in_step", *kStep = "step", *kFolded = "_folded", *kTail = "tail";

}  // namespace normkiln::compiler

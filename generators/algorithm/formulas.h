#pragma once

#include "generators/algorithm/rows.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// Runs the generator of one pass over the given back end.
Halide::Pipeline run_formulas(const Conditions &kernel, Rows &rows, const Halide::Target &target);

}  // namespace normkiln::compiler

#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// Runs the generator of the kernel that the back end was made for.
Halide::Pipeline run_formulas(Rows &rows, const Halide::Target &target);

}  // namespace normkiln::compiler

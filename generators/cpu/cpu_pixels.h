// The CPU back end for channels-first data, where a row is a pixel and neighbouring rows are adjacent.
#pragma once

#include "generators/algorithm/rows.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// The statement of a kernel, with its markers still in it. `formulas` runs a generator over the back end.
Halide::Internal::Stmt across_pixels(const KernelSpec &spec, const std::function<void(Rows &)> &formulas);

}  // namespace normkiln::compiler

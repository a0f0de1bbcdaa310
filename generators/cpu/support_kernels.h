// The small kernels that convert parameters and add up their gradients. They need no schedule file.
#pragma once

#include "Halide.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

Halide::Pipeline support_pipeline(Support kind, const TargetRow &target);

}  // namespace normkiln::compiler

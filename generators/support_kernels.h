// The small kernels that convert parameters and add up their gradients. They need no schedule file.
#pragma once

#include "Halide.h"
#include "generators/cpu_target.h"

namespace normkiln::compiler {

Halide::Pipeline support_pipeline(Support kind, const CpuTarget &target);

}  // namespace normkiln::compiler

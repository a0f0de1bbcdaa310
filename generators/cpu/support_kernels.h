// The small kernels that convert parameters, add up their gradients and transpose. They need no schedule file.
#pragma once

#include "Halide.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

Halide::Pipeline support_pipeline(Support kind, const TargetRow &target);

Halide::Internal::Stmt transposition(Halide::Type element, const TargetRow &target);

}  // namespace normkiln::compiler

// The public calls, with the kernels and the machine open to choice.
#pragma once

#include "runtime/call/select.h"

namespace normkiln::internal {

normkiln_status execute(const normkiln_forward_args *args, const normkiln_context *context, const Dispatch &dispatch);
normkiln_status execute(const normkiln_backward_args *args, const normkiln_context *context, const Dispatch &dispatch);

}  // namespace normkiln::internal

// A call whose arguments have been checked.
#pragma once

#include "runtime/matrix.h"

namespace normkiln::internal {

struct Call {
  Pass pass;
  double eps;
  normkiln_context context;
  Matrix x, dy;
  Matrix out;                           // y or dx
  Matrix mean, rstd;                    // of one column
  Matrix weight, bias, dweight, dbias;  // of one row
};

// Checks dtypes, shapes and the context, and looks at no data pointer.
[[gnu::flatten, gnu::noinline]] normkiln_status describe(const normkiln_forward_args *args,
                                                         const normkiln_context *context, Call &call);
[[gnu::flatten, gnu::noinline]] normkiln_status describe(const normkiln_backward_args *args,
                                                         const normkiln_context *context, Call &call);

// Checks for null, misaligned and overlapping memory. The call will use the first `workspace_bytes` of its workspace.
[[gnu::noinline]] normkiln_status check_memory(const Call &call, size_t workspace_bytes);

}  // namespace normkiln::internal

// A call whose arguments have been checked.
#pragma once

#include <algorithm>

#include "runtime/call/matrix.h"

namespace normkiln::internal {

struct Call {
  Pass pass;
  normkiln_op op;
  double eps;
  normkiln_context context;
  Matrix x, dy;
  Matrix addend;  // the residual, or dsum
  Matrix out;     // y or dx
  Matrix sum;
  Matrix mean, rstd;                    // of one column
  Matrix weight, bias, dweight, dbias;  // of one row
};

// Whether a backward has to run the forward first.
inline bool lacks_statistics(const Call &call) {
  return call.pass == Pass::kBackward && !(call.rstd.present() && (call.mean.present() || !centres(call.op)));
}

// Whether a kernel that runs across pixels can reach every tensor of x's shape.
inline bool is_channels_first(const Call &call) {
  const auto suits = [](const Matrix *m) { return !m->present() || m->channels_first(); };
  return std::ranges::all_of(std::array{&call.x, &call.dy, &call.addend, &call.out, &call.sum}, suits);
}

// Checks dtypes, shapes and the context, and looks at no data pointer.
[[gnu::flatten, gnu::noinline]] normkiln_status describe(const normkiln_forward_args *args,
                                                         const normkiln_context *context, Call &call);
[[gnu::flatten, gnu::noinline]] normkiln_status describe(const normkiln_backward_args *args,
                                                         const normkiln_context *context, Call &call);

// Checks for null, misaligned and overlapping memory. The call will use the first `workspace_bytes` of its workspace.
[[gnu::noinline]] normkiln_status check_memory(const Call &call, size_t workspace_bytes);

}  // namespace normkiln::internal

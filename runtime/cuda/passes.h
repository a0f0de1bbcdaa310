// A call on a CUDA device. It only launches: nothing here allocates, copies or waits.
#pragma once

#include "runtime/call/call.h"
#include "runtime/call/select.h"

namespace normkiln::internal {

// `call` is `given`, or that regrouped. Given a `workspace_size`, it sets that and runs nothing. A launch
// takes microseconds, so it is compiled for size.
[[gnu::cold]] normkiln_status run_on_cuda(const Call &given, const Call &call, const Dispatch &dispatch,
                                          size_t *workspace_size);

}  // namespace normkiln::internal

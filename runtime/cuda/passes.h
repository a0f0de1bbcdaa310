// The two passes on a CUDA device. They only launch: nothing here allocates, copies or waits.
#pragma once

#include "runtime/call/call.h"
#include "runtime/call/select.h"

namespace normkiln::internal {

[[gnu::noinline]] normkiln_status cuda_workspace_size(const Call &call, const Dispatch &dispatch, size_t &size);
[[gnu::noinline]] normkiln_status run_on_cuda(const Call &call, const Dispatch &dispatch);

}  // namespace normkiln::internal

// The one path of every call, with the kernels and the machine open to choice.
#pragma once

#include "runtime/call/select.h"

namespace normkiln::internal {

// `args` is the signature's struct, in this release's size. Given a `workspace_size`, it sets that and runs nothing.
normkiln_status execute(const Signature &signature, const void *args, const normkiln_context *context,
                        const Dispatch &dispatch, size_t *workspace_size = nullptr);

}  // namespace normkiln::internal

// A short cut for the usual call: valid, contiguous, and for one thread.
#pragma once

#include "runtime/call/select.h"

namespace normkiln::internal {

// Runs the call, or returns false having written nothing. It refuses none: the full checks say what is wrong.
bool run_if_dense(const Signature &signature, const void *args, const normkiln_context *context,
                  const Dispatch &dispatch, std::span<std::byte> scratch);

}  // namespace normkiln::internal

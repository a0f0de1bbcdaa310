// Whether elements share a byte, for any strides.
#pragma once

#include "runtime/call/matrix.h"

namespace normkiln::internal {

// The answer is exact, but the search for it is bounded. Slices, steps and transposes of one array stay far below that.
enum class Overlap { kNone, kSome, kUndecided };

// The tensors have elements.
[[gnu::noinline]] Overlap overlap_of(const Matrix &a, const Matrix &b);
[[gnu::noinline]] Overlap overlap_within(const Matrix &m);

}  // namespace normkiln::internal

// A contiguous call whose columns change from each row to the next, and then repeat: x of (8, 512, 128) with a weight
// of (512, 128). A kernel takes a band of adjacent rows, each with its own columns, and then the same band of each
// repeat. Every sum adds what it adds in a Regrouped call, and in the same order.
#pragma once

#include "runtime/call/description.h"
#include "runtime/call/select.h"

namespace normkiln::internal {

// `arguments` are those of the whole call. False if it is no such call, or has no memory; it has then written nothing.
[[gnu::noinline]] bool run_in_bands(const Description &call, const Dispatch &dispatch, std::span<const Kernel> family,
                                    const KernelFunction *support, Request request, const KernelArguments &arguments,
                                    std::span<std::byte> on_stack);

}  // namespace normkiln::internal

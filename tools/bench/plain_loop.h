// The loop that an engine would write for itself, as a peer.
#pragma once

#include "tools/bench/onednn.h"

namespace normkiln::tools {

// This machine's C compiler compiles it, for the target of the kernel that it races. Nothing, unless the call is a
// forward over dense rows of f32 or bf16. If it cannot be compiled, standard error says why, once.
std::optional<Peer> plain_loop(const verify::Problem &problem, internal::Pass pass, internal::Target target);

}  // namespace normkiln::tools

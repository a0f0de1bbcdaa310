// The loop that an engine would write for itself, as a peer.
#pragma once

#include "tools/bench/onednn.h"

namespace normkiln::tools {

// It is compiled for the instruction set that normkiln uses. Nothing, unless the call is a norm's forward over dense
// rows of f32 or bf16, with no residual.
std::optional<Peer> plain_loop(const verify::Problem &problem, internal::Pass pass);

}  // namespace normkiln::tools

// oneDNN as the benchmark's peer, where the build found it.
#pragma once

#include <optional>
#include <string>

#include "tools/bench/race.h"
#include "tools/verify/problem.h"

namespace normkiln::tools {

struct Peer {
  Contender run;
  std::string implementation;
};

// Limits oneDNN to the threads and instruction set that normkiln uses, and gives its version; empty without oneDNN.
std::string start_onednn(internal::Target target, int threads);

// Nothing, unless oneDNN has a vectorised kernel for the problem. Its reference code would be no fair peer.
std::optional<Peer> onednn_peer(const verify::Problem &problem, internal::Pass pass);

// A call with a residual, or a channels-first one, as it would run without kernels of its own: oneDNN's addition or
// transposition around normkiln's plain call. Nothing for a call that is both.
std::optional<Peer> separate_steps(const verify::Problem &problem, internal::Pass pass,
                                   const normkiln_context &context);

}  // namespace normkiln::tools

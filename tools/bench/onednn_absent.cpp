#include "tools/bench/onednn.h"

namespace normkiln::tools {

std::string start_onednn(internal::Target /*target*/, int /*threads*/) { return ""; }

std::optional<Peer> onednn_peer(const verify::Problem & /*problem*/, internal::Pass /*pass*/) { return std::nullopt; }

std::optional<Peer> separate_steps(const verify::Problem & /*problem*/, internal::Pass /*pass*/,
                                   const normkiln_context & /*context*/) {
  return std::nullopt;
}

}  // namespace normkiln::tools

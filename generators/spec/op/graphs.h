// Exports the formulas of both passes, which Python evaluates in torch's operators where no kernel applies.
#pragma once

#include "generators/spec/op.h"

namespace normkiln::compiler {

// JSON: {"ops": [a graph for each], "norms": {name: graph}}. The norms come plain, and with "add_" and a residual.
//   graph    {"inputs": [name], "outputs": [name], "gradients": {name: name}, "forward": formula,
//             "backward": [a formula for each dtype, or none]}
//   formula  {"nodes": [[function, [earlier nodes], name or number]], "results": {name: [node, factor, addend]}}
std::string export_graphs(const std::vector<const Op *> &ops);

}  // namespace normkiln::compiler

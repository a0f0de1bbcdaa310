// Reverse-mode differentiation of an op's formula.
#pragma once

#include "generators/spec/op/graph.h"
#include "generators/spec/op/op_file.h"

namespace normkiln::compiler {

// The gradient of each input that has one. `copies` says where the graph has the forward's nodes. It adds more nodes
// than the results need. Without `with_rows`, only the element outputs have gradients.
std::vector<Result> derive(const OpFile &file, const std::vector<int> &copies, bool with_rows, FormulaGraph &graph);

}  // namespace normkiln::compiler

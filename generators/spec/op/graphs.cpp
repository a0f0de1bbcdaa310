#include "generators/spec/op/graphs.h"

#include <nlohmann/json.hpp>

#include "generators/spec/op/backward.h"

namespace normkiln::compiler {
namespace {

nlohmann::json exported(const Formula &formula) {
  nlohmann::json out = {{"nodes", nlohmann::json::array()}};
  for (const Node &node : formula.nodes) {
    const auto value = node.name.empty() ? nlohmann::json(node.number) : nlohmann::json(node.name);
    out["nodes"].push_back(nlohmann::json::array({row_of(node.fn).name, node.args, value}));
  }
  for (const Result &result : formula.results)
    out["results"][result.name] = {result.node, result.factor, result.addend};
  return out;
}

nlohmann::json exported(const OpFile &file) {
  nlohmann::json out = {{"forward", exported(file.formula)}, {"backward", nlohmann::json::array()}};
  out["width_multiple"] = file.neighbours.width_multiple();
  for (const auto &[side, operands] : {std::pair{"inputs", &file.inputs}, {"outputs", &file.outputs}}) {
    for (const Declaration &operand : *operands) {
      out[side].push_back(operand.name);
      out["gradients"][operand.name] = operand.gradient_name;
    }
  }
  if (!why_no_backward(file).empty()) return out;
  for (const normkiln_dtype dtype : kDtypes) out["backward"].push_back(exported(derive_backward(file, dtype).formula));
  return out;
}

// What norms.cpp computes, as an op file.
OpFile file_of_norm(normkiln_op norm, bool adds) {
  const auto with = [](bool wanted, const char *text) { return std::string(wanted ? text : ""); };
  const bool centres = norm == NORMKILN_LAYER_NORM;
  return parse_op_file(R"({"version": 1, "name": "norm", "inputs": {"x": "element", )" +
                           with(adds, R"("residual": "element", )") + R"("weight": "column", )" +
                           with(centres, R"("bias": "column", )") + R"("eps": "scalar"}, "formula": ["sum = )" +
                           (adds ? "stored(x + residual)" : "x") + R"(", "y = )" + name_of(norm) +
                           "(sum, eps) * weight" + with(centres, " + bias") + R"("], "outputs": {)" +
                           with(adds, R"("sum": "element", )") + R"("y": "element"}})",
                       name_of(norm));
}

}  // namespace

std::string export_graphs(const std::vector<const Op *> &ops) {
  nlohmann::json out = {{"ops", nlohmann::json::array()}};
  for (const Op *op : ops) out["ops"].push_back(exported(op->contents()));
  for (const normkiln_op norm : kNorms) {
    for (const bool adds : {false, true})
      out["norms"][std::string(adds ? "add_" : "") + name_of(norm)] = exported(file_of_norm(norm, adds));
  }
  return out.dump();
}

}  // namespace normkiln::compiler

#include "generators/spec/op/graph.h"

namespace normkiln::compiler {

int FormulaGraph::intern(Node node) {
  const auto [place, is_new] =
      indices_.try_emplace({node.fn, node.args, std::bit_cast<uint64_t>(node.number), node.name}, size());
  if (is_new) nodes_.push_back(std::move(node));
  return place->second;
}

int FormulaGraph::input(const std::string &name, Kind kind) {
  return intern({Fn::kInput, kind == Kind::kColumn ? Kind::kElement : kind, {}, 0, name});
}

int FormulaGraph::number(double value) { return intern({Fn::kNumber, Kind::kScalar, {}, value}); }

int FormulaGraph::given(const std::string &gradient) { return intern({Fn::kGiven, Kind::kScalar, {}, 0, gradient}); }

int FormulaGraph::apply(Fn fn, std::vector<int> args, double number) {
  static_assert(Kind::kElement < Kind::kGroup && Kind::kGroup < Kind::kRow && Kind::kRow < Kind::kScalar);
  Kind kind = Kind::kScalar;
  for (const int arg : args) kind = std::min(kind, nodes_[arg].kind);
  if (is_norm_function(fn) || is_rotation(fn)) kind = Kind::kElement;
  if (is_group_function(fn)) kind = Kind::kGroup;
  if (is_row_function(fn)) kind = Kind::kRow;
  return intern({fn, kind, std::move(args), number});
}

void FormulaGraph::replace_by_input(int index, const std::string &name) {
  nodes_[index] = {Fn::kInput, nodes_[index].kind, {}, 0, name};
}

std::vector<bool> FormulaGraph::needed_by(const std::vector<Result> &results) const {
  std::vector<bool> needed(nodes_.size());
  for (const Result &result : results) {
    for (const int node : result.nodes()) needed[node] = true;
  }
  for (int i = size() - 1; i >= 0; i--) {
    if (!needed[i]) continue;
    for (const int arg : nodes_[i].args) needed[arg] = true;
  }
  return needed;
}

Formula FormulaGraph::formula_of(std::vector<Result> results) const {
  const std::vector<bool> needed = needed_by(results);
  std::vector<int> moved_to(nodes_.size());
  Formula formula;
  for (int i = 0; i < size(); i++) {
    if (!needed[i]) continue;
    moved_to[i] = static_cast<int>(formula.nodes.size());
    for (int &arg : formula.nodes.emplace_back(nodes_[i]).args) arg = moved_to[arg];
  }
  for (Result &result : results) {
    for (int *node : {&result.node, &result.factor, &result.addend}) {
      if (*node >= 0) *node = moved_to[*node];
    }
  }
  formula.results = std::move(results);
  return formula;
}

}  // namespace normkiln::compiler

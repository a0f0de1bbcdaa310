#include "generators/spec/op/backward.h"

#include "generators/spec/op/derivation.h"

namespace normkiln::compiler {
namespace {

// Gives the place of each node in the graph.
std::vector<int> copy_forward(const Formula &forward, normkiln_dtype dtype, FormulaGraph &graph) {
  std::vector<int> copies;
  for (Node node : forward.nodes) {
    for (int &arg : node.args) arg = copies[arg];
    const bool rounds_nothing = node.fn == Fn::kStored && dtype == compute_dtype(dtype);
    copies.push_back(rounds_nothing           ? node.args[0]
                     : node.fn == Fn::kInput  ? graph.input(node.name, node.kind)
                     : node.fn == Fn::kNumber ? graph.number(node.number)
                                              : graph.apply(node.fn, node.args));
  }
  return copies;
}

// A node that the backward can read from one of the forward's element tensors.
struct Saved {
  int node;
  std::string name;
  bool is_output;
};

// In the order of their nodes.
std::vector<Saved> saved_nodes(const OpFile &file, normkiln_dtype dtype, const std::vector<int> &copies,
                               FormulaGraph &graph) {
  std::map<int, Saved> by_node;
  for (const Declaration &input : file.inputs) {
    if (input.kind != Kind::kElement) continue;
    const int node = graph.input(input.name, input.kind);
    by_node[node] = {node, input.name, false};
  }
  for (size_t i = 0; i < file.outputs.size(); i++) {
    const int node = copies[file.formula.results[i].node];
    const normkiln_dtype held = file.outputs[i].dtype.value_or(dtype);
    const bool is_exact = held == compute_dtype(dtype) || (held == dtype && graph[node].fn == Fn::kStored);
    if (!is_exact || graph[node].kind != Kind::kElement || graph[node].fn == Fn::kInput) continue;
    by_node.try_emplace(node, Saved{node, file.outputs[i].name, true});
  }
  std::vector<Saved> saved;
  saved.reserve(by_node.size());
  for (const auto &each : by_node) saved.push_back(each.second);
  return saved;
}

// Which of `saved` to read: the fewest, and then the fewest outputs. It tries every set, on a graph of just those
// nodes.
TensorSet fewest_to_read(const FormulaGraph &graph, const std::vector<Result> &results,
                         const std::vector<Saved> &saved) {
  // The saved nodes that come first on the way down from a node's arguments, and from the node itself.
  std::vector<TensorSet> below(graph.size()), nearest(graph.size());
  TensorSet outputs;
  for (int i = 0, next = 0; i < graph.size(); i++) {
    for (const int arg : graph[i].args) below[i] = below[i] | nearest[arg];
    // A norm's gradient needs its statistics, so the norm's result is no help.
    if (graph[i].fn == Fn::kNormGradient) below[i] = below[i] | below[graph[i].args[0]];
    nearest[i] = below[i];
    if (next == std::ssize(saved) || saved[next].node != i) continue;
    outputs.add(next, saved[next].is_output);
    nearest[i] = {uint32_t{1} << next++};
  }
  TensorSet wanted;
  for (const Result &result : results) {
    for (const int node : result.nodes()) wanted = wanted | nearest[node];
  }

  const auto read_if_computing = [&](uint32_t computed) {
    uint32_t read = wanted.bits;
    for (size_t i = saved.size(); i-- > 0;) {
      if (((read & computed) >> i & 1) != 0) read = (read ^ uint32_t{1} << i) | below[saved[i].node].bits;
    }
    return read;
  };
  const auto cost = [&](uint32_t read) {
    return (std::popcount(read) * kMostTensors) + std::popcount(read & outputs.bits);
  };
  uint32_t best = wanted.bits;
  for (uint32_t computed = outputs.bits; computed != 0; computed = (computed - 1) & outputs.bits) {
    if (const uint32_t read = read_if_computing(computed); cost(read) < cost(best)) best = read;
  }
  return {best};
}

}  // namespace

std::string why_no_backward(const OpFile &file) {
  if (!file.wants_backward) return "its file asks for none";
  for (const Declaration &output : file.outputs) {
    if (output.dtype && size_of(*output.dtype) == 1)
      return "its output " + output.name + " is " + name_of(*output.dtype);
  }
  return "";
}

// The gradients of the element outputs alone decide which outputs stand in for inputs, so that a call without the
// others needs as few tensors as it can.
DerivedBackward derive_backward(const OpFile &file, normkiln_dtype dtype) {
  FormulaGraph graph;
  const std::vector<int> copies = copy_forward(file.formula, dtype, graph);
  const std::vector<Result> of_elements = derive(file, copies, /*with_rows=*/false, graph);
  const std::vector<Result> of_all = derive(file, copies, /*with_rows=*/true, graph);
  const std::vector<Saved> saved = saved_nodes(file, dtype, copies, graph);
  for (const int read : fewest_to_read(graph, of_elements, saved))
    graph.replace_by_input(saved[read].node, saved[read].name);
  DerivedBackward backward = {graph.formula_of(of_all), {}};
  for (const Node &node : graph.formula_of(of_elements).nodes) backward.read_for_elements.insert(node.name);
  return backward;
}

}  // namespace normkiln::compiler

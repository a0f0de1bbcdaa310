#include "generators/spec/op/backward.h"

#include <stdexcept>

#include "generators/spec/op/graph.h"

namespace normkiln::compiler {
namespace {

constexpr int kNoGradient = -1;

// Reverse mode, in a graph that starts as a copy of the forward. It derives more than is needed, and leaves the rest to
// FormulaGraph::formula_of().
class Derivation {
 public:
  Derivation(const OpFile &file, normkiln_dtype dtype, FormulaGraph &graph) : graph_(graph) {
    for (Node node : file.formula.nodes) {
      for (int &arg : node.args) arg = copies_[arg];
      const bool rounds_nothing = node.fn == Fn::kStored && dtype == compute_dtype(dtype);
      copies_.push_back(rounds_nothing           ? node.args[0]
                        : node.fn == Fn::kInput  ? graph.input(node.name, node.kind)
                        : node.fn == Fn::kNumber ? graph.number(node.number)
                                                 : graph.apply(node.fn, node.args));
    }
    arriving_.resize(graph.size());
    for (size_t i = 0; i < file.outputs.size(); i++) {
      if (!file.outputs[i].output_has_gradient()) continue;
      const int gradient = graph.input(file.outputs[i].gradient_name(), Kind::kElement);
      send(copy_of(file.formula.results[i].node), Kind::kElement, gradient);
    }
    for (int i = static_cast<int>(arriving_.size()) - 1; i >= 0; i--) {
      if (const int gradient = gradient_of(i); gradient != kNoGradient) pass_on(i, gradient);
    }
  }

  int copy_of(int forward_node) const { return copies_[forward_node]; }

  Result result_for(const Declaration &input) {
    const size_t node = graph_.input(input.name, input.kind);
    const int gradient = node < arriving_.size() ? gradient_of(static_cast<int>(node)) : kNoGradient;
    Result result{input.gradient_name(), gradient == kNoGradient ? number(0) : gradient};
    if (input.kind != Kind::kColumn) return result;
    const bool is_negated = graph_[result.node].fn == Fn::kNeg;
    const Node product = graph_[is_negated ? graph_[result.node].args[0] : result.node];
    if (product.fn != Fn::kMul) return result;
    return {result.name, is_negated ? neg(product.args[0]) : product.args[0], product.args[1]};
  }

 private:
  // What a node's users have sent it. A row's value gets the sum of what each element of the row sends.
  struct Arriving {
    int from_elements = kNoGradient, from_rows = kNoGradient;
  };

  // These simplify only where that changes no value.
  int number(double value) { return graph_.number(value); }
  bool is_one(int a) const { return graph_[a].fn == Fn::kNumber && graph_[a].number == 1; }
  int neg(int a) { return graph_[a].fn == Fn::kNeg ? graph_[a].args[0] : graph_.apply(Fn::kNeg, {a}); }
  int mul(int a, int b) { return is_one(b) ? a : graph_.apply(Fn::kMul, {a, b}); }
  int div(int a, int b) { return is_one(b) ? a : graph_.apply(Fn::kDiv, {a, b}); }
  int if_less(int a, int b, int then, int otherwise) { return graph_.apply(Fn::kIfLess, {a, b, then, otherwise}); }
  int add(int a, int b) {
    if (a == kNoGradient || b == kNoGradient) return std::max(a, b);
    if (graph_[b].fn == Fn::kNeg) return graph_.apply(Fn::kSub, {a, neg(b)});
    if (graph_[a].fn == Fn::kNeg) return graph_.apply(Fn::kSub, {b, neg(a)});
    return graph_.apply(Fn::kAdd, {a, b});
  }

  void send(int to, Kind from, int gradient) {
    if (graph_[to].kind == Kind::kScalar) return;
    int &sum = from == Kind::kElement ? arriving_[to].from_elements : arriving_[to].from_rows;
    sum = add(sum, gradient);
  }

  int gradient_of(int node) {
    const auto [from_elements, from_rows] = arriving_[node];
    const bool is_summed = graph_[node].kind == Kind::kRow && from_elements != kNoGradient;
    return add(is_summed ? graph_.apply(Fn::kRowSum, {from_elements}) : from_elements, from_rows);
  }

  // As in PyTorch, a tie gives each side half, and a NaN gives each all. Only a NaN is neither under 1 nor over 0.
  int gradient_of_tie(int result, int gradient) {
    const int half = number(0.5), one = number(1);
    return mul(gradient, if_less(result, one, half, if_less(number(0), result, half, one)));
  }

  // The node is y = f(a, b, c), and g is its gradient.
  void pass_on(int y, int g) {
    const Node node = graph_[y];
    if (node.args.empty()) return;
    const int a = node.args[0], b = node.args.size() > 1 ? node.args[1] : a, zero = number(0), one = number(1);
    const auto to = [&](int arg, int gradient) { send(arg, node.kind, gradient); };
    switch (node.fn) {
      case Fn::kAdd:
      case Fn::kSub:
        to(a, g);
        return to(b, node.fn == Fn::kAdd ? g : neg(g));
      case Fn::kFma:
        to(node.args[2], g);
        [[fallthrough]];
      case Fn::kMul:
        to(a, mul(g, b));
        return to(b, mul(g, a));
      case Fn::kDiv:
        to(a, div(g, b));
        return to(b, neg(mul(div(g, b), y)));
      case Fn::kMin:
      case Fn::kMax: {
        const int tie = gradient_of_tie(y, g), lesser = node.fn == Fn::kMin ? g : zero;
        const int greater = node.fn == Fn::kMin ? zero : g;
        to(a, if_less(a, b, lesser, if_less(b, a, greater, tie)));
        return to(b, if_less(a, b, greater, if_less(b, a, lesser, tie)));
      }
      case Fn::kNeg:
        return to(a, neg(g));
      case Fn::kStored:
        return to(a, g);
      case Fn::kAbs: {
        const int minus_one = number(-1);
        return to(a, mul(g, if_less(zero, a, one, if_less(a, zero, minus_one, zero))));
      }
      case Fn::kRelu:
        return to(a, if_less(zero, y, g, if_less(y, one, zero, g)));  // a NaN passes g, as in PyTorch
      case Fn::kSqrt:
        return to(a, div(g, add(y, y)));
      case Fn::kExp:
        return to(a, mul(g, y));
      case Fn::kTanh:
        return to(a, mul(g, graph_.apply(Fn::kFma, {neg(y), y, one})));
      case Fn::kSigmoid:
        return to(a, mul(g, graph_.apply(Fn::kFma, {neg(y), y, y})));
      case Fn::kSilu:
        return to(a, mul(g, graph_.apply(Fn::kSiluSlope, {a})));
      case Fn::kGelu:
        return to(a, mul(g, graph_.apply(Fn::kGeluSlope, {a})));
      case Fn::kGeluTanh:
        return to(a, mul(g, graph_.apply(Fn::kGeluTanhSlope, {a})));
      case Fn::kLayerNorm:
      case Fn::kRmsNorm:
        return to(a, graph_.apply(Fn::kNormGradient, {y, g}));
      case Fn::kRowSum:
        return send(a, Kind::kElement, g);
      case Fn::kRowMean:
        if (graph_[a].kind != Kind::kElement) return to(a, g);
        return send(a, Kind::kElement, div(g, graph_.apply(Fn::kRowSum, {one})));  // that sum is the width
      default:
        throw std::logic_error("a function without a derivative");
    }
  }

  FormulaGraph &graph_;
  std::vector<int> copies_;
  std::vector<Arriving> arriving_;
};

// A node that the backward can read from one of the forward's element tensors.
struct Saved {
  int node;
  std::string name;
  bool is_output;
};

// In the order of their nodes.
std::vector<Saved> saved_nodes(const OpFile &file, normkiln_dtype dtype, const Derivation &derivation,
                               FormulaGraph &graph) {
  std::map<int, Saved> by_node;
  for (const Declaration &input : file.inputs) {
    if (input.kind != Kind::kElement) continue;
    const int node = graph.input(input.name, input.kind);
    by_node[node] = {node, input.name, false};
  }
  for (size_t i = 0; i < file.outputs.size(); i++) {
    const int node = derivation.copy_of(file.formula.results[i].node);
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
    wanted = wanted | nearest[result.node] | (result.factor < 0 ? TensorSet() : nearest[result.factor]);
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
  for (const Declaration &output : file.outputs) {
    if (output.dtype && size_of(*output.dtype) == 1)
      return "its output " + output.name + " is " + name_of(*output.dtype);
  }
  if (std::ranges::count(file.formula.nodes, Fn::kRowMax, &Node::fn) > 0) return "its formula uses row_max";
  return std::ranges::any_of(file.outputs, &Declaration::output_has_gradient)
             ? ""
             : "it has only row outputs, which carry no gradient";
}

Formula derive_backward(const OpFile &file, normkiln_dtype dtype) {
  FormulaGraph graph;
  Derivation derivation(file, dtype, graph);
  std::vector<Result> results;
  for (const Declaration &input : file.inputs) {
    if (input.input_has_gradient()) results.push_back(derivation.result_for(input));
  }
  const std::vector<Saved> saved = saved_nodes(file, dtype, derivation, graph);
  for (const int read : fewest_to_read(graph, results, saved))
    graph.replace_by_input(saved[read].node, saved[read].name);
  return graph.formula_of(results);
}

}  // namespace normkiln::compiler

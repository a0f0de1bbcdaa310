#include "generators/spec/op/derivation.h"

#include <set>
#include <stdexcept>
#include <utility>

namespace normkiln::compiler {
namespace {

constexpr int kNone = -1;

// Each sum over a row takes a sweep, which computes its terms from the inputs again.
constexpr size_t kMostEarlySums = 16;

// A gradient that is absent reads as zero, and zero times infinity is NaN. So each value knows the outputs whose
// gradients it comes from, and is masked where it meets one that comes from others.
//
// The branch of a choice that is not taken has the same trouble, so a value also knows the conditions under which it
// counts at all. It is set to zero where it meets one that counts under others, or leaves its column.
class Derivation {
 public:
  Derivation(const OpFile &file, const std::vector<int> &copies, bool with_rows, FormulaGraph &graph)
      : file_(file), graph_(graph), arriving_(*std::ranges::max_element(copies) + 1) {
    for (int i = 0; i < std::ssize(file.outputs); i++) {
      const Declaration &output = file.outputs[i];
      if (output.kind == Kind::kRow && !with_rows) continue;
      const Gradient gradient = {graph.input(output.gradient_name, output.kind), {uint32_t{1} << i}};
      vanishing_.insert({gradient.node, gradient.outputs.bits});
      all_outputs_.add(i);
      row_outputs_.add(i, output.kind == Kind::kRow);
      send(copies[file.formula.results[i].node], output.kind, gradient);
    }
    const bool sums_late = rows_in_elements() > kMostEarlySums;
    for (int i = static_cast<int>(arriving_.size()) - 1; i >= 0; i--) {
      if (graph[i].args.empty()) continue;
      if (sums_late && is_pointwise(graph[i].fn) && graph[i].kind != Kind::kGroup) {
        pass_on(i, arriving_[i].from_elements, Kind::kElement);
        pass_on(i, arriving_[i].from_others, Kind::kRow);
      } else {
        pass_on(i, gradient_of(i), graph[i].kind);
      }
    }
  }

  Result result_for(const Declaration &input) {
    const size_t node = graph_.input(input.name, input.kind);
    if (node >= arriving_.size()) return {input.gradient_name, number(0)};
    for (Gradient *part : {&arriving_[node].from_elements, &arriving_[node].from_others})
      part->node = where_all(std::exchange(part->conditions, {}), part->node);
    const Gradient gradient = gradient_of(static_cast<int>(node));
    if (gradient.node == kNone) return {input.gradient_name, number(0)};
    const Result result = {input.gradient_name, masked_among(all_outputs_, gradient)};
    return input.kind == Kind::kColumn ? as_product(result) : result;
  }

 private:
  using Conditions = std::set<int>;  // nodes that are positive where they hold, and otherwise zero

  struct Gradient {
    int node = kNone;
    TensorSet outputs = {};
    Conditions conditions = {};
  };

  // What a node's users have sent it. The value of a row or a group gets the sum of what its elements send.
  struct Arriving {
    Gradient from_elements, from_others;
  };

  // ---- Arithmetic, which simplifies only where that changes no value ----

  int number(double value) { return graph_.number(value); }
  bool is_one(int a) const { return graph_[a].fn == Fn::kNumber && graph_[a].number == 1; }
  int neg(int a) { return graph_[a].fn == Fn::kNeg ? graph_[a].args[0] : graph_.apply(Fn::kNeg, {a}); }
  int mul(int a, int b) { return is_one(b) ? a : graph_.apply(Fn::kMul, {a, b}); }
  int div(int a, int b) { return is_one(b) ? a : graph_.apply(Fn::kDiv, {a, b}); }
  int if_less(int a, int b, int then, int otherwise) { return graph_.apply(Fn::kIfLess, {a, b, then, otherwise}); }
  int add(int a, int b) {
    if (a == kNone || b == kNone) return std::max(a, b);
    if (graph_[b].fn == Fn::kNeg) return graph_.apply(Fn::kSub, {a, neg(b)});
    if (graph_[a].fn == Fn::kNeg) return graph_.apply(Fn::kSub, {b, neg(a)});
    return graph_.apply(Fn::kAdd, {a, b});
  }

  // ---- Branches ----

  int where_all(const Conditions &conditions, int value) {
    const int zero = number(0);
    for (const int condition : conditions) value = if_less(zero, condition, value, zero);
    return value;
  }

  // Takes from both what is not common to them. Their sum then counts where either did.
  Conditions join_conditions(Gradient &a, Gradient &b) {
    Conditions common;
    std::ranges::set_intersection(a.conditions, b.conditions, std::inserter(common, common.end()));
    if (a.conditions == b.conditions) return common;
    const bool have_same_outputs = a.outputs == b.outputs;
    std::vector<int> counts;
    for (Gradient *side : {&a, &b}) {
      std::erase_if(side->conditions, [&](int condition) { return common.contains(condition); });
      side->node = where_all(side->conditions, side->node);
      const int holds = where_all(side->conditions, number(1));
      counts.push_back(have_same_outputs ? holds : masked({holds, side->outputs}));
    }
    const bool is_always = a.conditions.empty() || b.conditions.empty() ||
                           opposites_.contains({a.conditions, b.conditions}) ||
                           opposites_.contains({b.conditions, a.conditions});
    if (!have_same_outputs || !is_always) common.insert(add(counts[0], counts[1]));
    return common;
  }

  // For a function that mixes columns. The conditions that vary as much as `kind` are applied, and the gradient then
  // counts where `mix` of them is not zero.
  Gradient across_columns(Gradient gradient, Kind kind, Fn mix) {
    Conditions varying;
    std::ranges::copy_if(gradient.conditions, std::inserter(varying, varying.end()),
                         [&](int condition) { return graph_[condition].kind <= kind; });
    if (varying.empty()) return gradient;
    std::erase_if(gradient.conditions, [&](int condition) { return varying.contains(condition); });
    gradient.node = where_all(varying, gradient.node);
    gradient.conditions.insert(graph_.apply(Fn::kAbs, {graph_.apply(mix, {where_all(varying, number(1))})}));
    return gradient;
  }

  // ---- Masks ----

  int masked(const Gradient &gradient) {
    int any = kNone;
    for (const int output : gradient.outputs) {
      const int given = graph_.given(file_.outputs[output].gradient_name);
      any = any == kNone ? given : graph_.apply(Fn::kMin, {any, given});
    }
    const int node = graph_.apply(Fn::kIfGiven, {any, gradient.node});
    vanishing_.insert({node, gradient.outputs.bits});
    return node;
  }

  bool vanishes(const Gradient &gradient) const {
    const Node &node = graph_[gradient.node];
    return vanishing_.contains({node.fn == Fn::kNeg ? node.args[0] : gradient.node, gradient.outputs.bits});
  }

  // For a call that has a gradient of one of `outputs`.
  int masked_among(TensorSet outputs, const Gradient &gradient) {
    return gradient.outputs == outputs || vanishes(gradient) ? gradient.node : masked(gradient);
  }

  // Absent gradients of rows change no bit of the rest: subtracting +0 keeps even the sign of a zero.
  Gradient merged(Gradient a, Gradient b) {
    if (a.node == kNone || b.node == kNone) return a.node == kNone ? b : a;
    const auto is_of_rows = [&](const Gradient &gradient) { return (gradient.outputs - row_outputs_).empty(); };
    if (is_of_rows(a) && !is_of_rows(b)) std::swap(a, b);
    const TensorSet outputs = a.outputs | b.outputs;
    const Conditions conditions = join_conditions(a, b);
    a.node = masked_among(outputs, a);
    int sum = kNone;
    if (is_of_rows(b) && !is_of_rows(a)) {
      b.node = masked({neg(b.node), b.outputs});
      with_rows_.insert(sum = graph_.apply(Fn::kSub, {a.node, b.node}));
    } else {
      b.node = masked_among(outputs, b);
      sum = add(a.node, b.node);
    }
    if (vanishes(a) && vanishes(b)) vanishing_.insert({sum, outputs.bits});
    return {sum, outputs, conditions};
  }

  // A sum over the rows takes a product without rounding it, so signs, masks and rows' parts are moved out of its way.
  Result as_product(const Result &whole) {
    int node = whole.node, addend = kNone, mask = kNone;
    bool is_negated = false;
    for (Node part = graph_[node]; part.fn != Fn::kMul; part = graph_[node]) {
      if (part.fn == Fn::kNeg) {
        is_negated = !is_negated;
      } else if (part.fn == Fn::kIfGiven) {
        mask = part.args[0];
      } else if (with_rows_.contains(node)) {
        addend = add(addend, is_negated ? part.args[1] : neg(part.args[1]));
      } else {
        return whole;
      }
      node = part.args[part.fn == Fn::kIfGiven ? 1 : 0];
    }
    std::vector<int> factors = graph_[node].args;
    for (int &factor : factors) {
      const bool is_mask_itself =
          mask != kNone && graph_[mask].name == graph_[factor].name && !graph_[mask].name.empty();
      if (mask != kNone && !is_mask_itself) factor = graph_.apply(Fn::kIfGiven, {mask, factor});
    }
    return {whole.name, is_negated ? neg(factors[0]) : factors[0], factors[1], addend};
  }

  // ---- From the outputs to the inputs ----

  // The values of a row that its elements use. Each would take a sum, unless the elements' parts are passed on as they
  // are, up to a row function or an input.
  size_t rows_in_elements() const {
    std::set<int> rows;
    for (const Node &node : file_.formula.nodes) {
      for (const int arg : node.args) {
        if (node.kind == Kind::kElement && file_.formula.nodes[arg].kind == Kind::kRow) rows.insert(arg);
      }
    }
    return rows.size();
  }

  void send(int to, Kind from, Gradient gradient) {
    if (graph_[to].kind == Kind::kScalar) return;
    if (from == Kind::kGroup && graph_[to].kind == Kind::kRow) {  // each of its columns takes a share
      gradient.node = mul(gradient.node, number(1.0 / file_.neighbours.group_size));
      from = Kind::kElement;
    }
    Gradient &sum = from == Kind::kElement ? arriving_[to].from_elements : arriving_[to].from_others;
    sum = merged(sum, gradient);
  }

  Gradient gradient_of(int node) {
    auto [from_elements, from_others] = arriving_[node];
    if (graph_[node].kind != Kind::kElement && from_elements.node != kNone) {
      const bool is_row = graph_[node].kind == Kind::kRow;
      const Fn sum = is_row ? Fn::kRowSum : Fn::kGroupSum;
      from_elements = across_columns(from_elements, is_row ? Kind::kGroup : Kind::kElement, sum);
      from_elements.node = graph_.apply(sum, {from_elements.node});
    }
    return merged(from_elements, from_others);
  }

  // As in PyTorch, a tie gives each side half, and a NaN gives each all. Only a NaN is neither under 1 nor over 0.
  int gradient_of_tie(int result, int gradient) {
    const int half = number(0.5), one = number(1);
    return mul(gradient, if_less(result, one, half, if_less(number(0), result, half, one)));
  }

  // The node is y = f(a, b, c), and g is its gradient, or the part of it that comes `from` elements or rows.
  void pass_on(int y, Gradient arrived, Kind from) {
    const Node node = graph_[y];
    if (arrived.node == kNone) return;
    if (is_norm_function(node.fn) || is_rotation(node.fn))
      arrived = across_columns(arrived, Kind::kGroup, is_rotation(node.fn) ? node.fn : Fn::kRowSum);
    const int g = arrived.node;
    const int a = node.args[0], b = node.args.size() > 1 ? node.args[1] : a, zero = number(0), one = number(1);
    const auto to = [&](int arg, int gradient) { send(arg, from, {gradient, arrived.outputs, arrived.conditions}); };
    const auto to_elements = [&](int gradient) {
      send(a, Kind::kElement, {gradient, arrived.outputs, arrived.conditions});
    };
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
      case Fn::kLog:
        return to(a, div(g, a));
      case Fn::kPow2Ceil:
        return;
      case Fn::kClamp:
        return to(a, if_less(b, y, if_less(y, node.args[2], g, zero), zero));
      case Fn::kIfLess:
      case Fn::kIfAtMost:
      case Fn::kIfEqual: {
        const std::array is_taken = {graph_.apply(node.fn, {a, b, one, zero}),
                                     graph_.apply(node.fn, {a, b, zero, one})};
        opposites_.insert({{is_taken[0]}, {is_taken[1]}});
        for (const int branch : {0, 1}) {
          Gradient own = arrived;
          own.conditions.insert(is_taken[branch]);
          send(node.args[2 + branch], from, own);
        }
        return;
      }
      case Fn::kRotateHalf:
      case Fn::kRotatePairs:
        return to(a, neg(graph_.apply(node.fn, {g})));
      case Fn::kRowSum:
      case Fn::kGroupSum:
        return to_elements(g);
      case Fn::kRowMean:
        if (graph_[a].kind >= Kind::kRow) return to(a, g);
        return to_elements(div(g, graph_.apply(Fn::kRowSum, {one})));  // that sum is the width
      case Fn::kRowMax:
      case Fn::kGroupMax: {  // as in torch.amax, ties share it, and a NaN gives NaN to all
        if (graph_[a].kind >= node.kind) return to(a, g);
        const int is_largest = graph_.apply(Fn::kIfEqual, {a, y, one, zero});
        const int ties = graph_.apply(node.fn == Fn::kRowMax ? Fn::kRowSum : Fn::kGroupSum, {is_largest});
        return to_elements(mul(div(g, ties), is_largest));
      }
      default:
        throw std::logic_error("a function without a derivative");
    }
  }

  const OpFile &file_;
  FormulaGraph &graph_;
  std::vector<Arriving> arriving_;
  TensorSet all_outputs_, row_outputs_;
  std::set<std::pair<int, uint32_t>> vanishing_;  // nodes that are zero if none of these outputs has a gradient
  std::set<int> with_rows_;                       // differences whose second argument comes from row outputs alone
  std::set<std::pair<Conditions, Conditions>> opposites_;  // the two branches of each choice
};

}  // namespace

std::vector<Result> derive(const OpFile &file, const std::vector<int> &copies, bool with_rows, FormulaGraph &graph) {
  Derivation derivation(file, copies, with_rows, graph);
  std::vector<Result> results;
  for (const Declaration &input : file.inputs) {
    if (input.input_has_gradient()) results.push_back(derivation.result_for(input));
  }
  return results;
}

}  // namespace normkiln::compiler

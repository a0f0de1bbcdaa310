#include "tools/verify/formula_judge.h"

#include <memory>
#include <sstream>

#include "tools/verify/functions.h"

namespace normkiln::verify {
namespace {

using compiler::Node;

// Shares of the sum of the terms' magnitudes.
constexpr double kRounding = 0x1p-24, kRowSumTolerance = 5e-6;

// A narrow dtype may be reached from f64 directly or by way of f32.
template <typename T>
Bounds<T> rounded(const Bounds<T> &value, normkiln_dtype dtype) {
  if (size_of(dtype) == sizeof(T)) return value;
  Bounds<T> result;
  const auto include = [&](T end) {
    result.include(static_cast<T>(round_to(end, dtype)));
    if (sizeof(T) > sizeof(float)) result.include(static_cast<T>(round_to(static_cast<float>(end), dtype)));
  };
  if (value.nan) include(NAN);
  if (value.has_numbers()) include(value.low);
  if (value.low < value.high || value.high == 0) include(value.high);
  for (const T limit : {T(0), T(0x1p127)}) {  // beyond these, e8m0 is NaN
    if (dtype == NORMKILN_E8M0 && value.low < limit && limit < value.high) include(limit);
  }
  return result;
}

// The bounds of every node of the formula, one row at a time.
template <typename T>
class Forward {
 public:
  using B = Bounds<T>;

  explicit Forward(const Problem &problem)
      : problem(problem),
        formula(compiler::find_op(problem.variant.op)->formula(Pass::kForward, problem.dtype())),
        width(problem.width()),
        group(problem.signature(Pass::kForward).neighbours.group_size),
        norms(formula.nodes.size()) {
    for (const Node &node : formula.nodes) values_.emplace_back(node.kind >= Kind::kRow ? 1 : width / span(node.kind));
  }

  // The columns that share a value, which of a node's values a column has, and that value.
  size_t span(Kind kind) const { return kind == Kind::kElement ? 1 : kind == Kind::kGroup ? group : width; }
  size_t place(int node, size_t column) const {
    return size(node) == 1 ? 0 : size(node) == width ? column : column / group;
  }
  size_t size(int node) const { return values_[node].size(); }
  const B &operator()(int node, size_t column) const { return values_[node][place(node, column)]; }

  // The column that a rotation reads, and whether it negates that.
  std::pair<size_t, bool> partner(Fn rotation, size_t column) const {
    if (rotation == Fn::kRotatePairs) return {column ^ 1, column % 2 == 0};
    return {(column + (width / 2)) % width, column < width / 2};
  }

  void evaluate(int64_t row) {
    for (size_t n = 0; n < values_.size(); n++) {
      if (formula.nodes[n].fn == Fn::kInput) {
        read(formula.nodes[n].name, row, values_[n]);
      } else {
        compute(formula.nodes[n], values_[n], norms[n]);
      }
    }
  }

  const Problem &problem;
  const compiler::Formula &formula;
  size_t width, group;
  std::vector<std::unique_ptr<NormOfRow<T>>> norms;

 private:
  normkiln_dtype dtype_of(const Node &stored) const {
    const auto own = static_cast<int>(stored.number);
    return own != 0 ? static_cast<normkiln_dtype>(own) : problem.dtype();
  }

  void read(const std::string &name, int64_t row, std::vector<B> &out) const {
    const Signature &signature = problem.signature(Pass::kForward);
    const int index = signature.index_of(name);
    const Array &array = problem[name];
    if (index < 0 || !array) {
      return std::fill(
          out.begin(), out.end(),
          B::exactly(static_cast<T>(index < 0 ? problem.scalar(name) : signature.tensors[index].if_absent)));
    }
    const Problem::Run run = problem.run_of(Pass::kForward, index, row);
    for (size_t c = 0; c < out.size(); c++) out[c] = B::exactly(static_cast<T>(array[run[c]]));
  }

  void compute(const Node &node, std::vector<B> &out, std::unique_ptr<NormOfRow<T>> &norm) const {
    const auto a = [&](size_t c) -> const B & { return (*this)(node.args[0], c); };
    const auto b = [&](size_t c) -> const B & { return (*this)(node.args[1], c); };
    const auto other = [&](int argument, size_t c) -> const B & { return (*this)(node.args[argument], c); };
    const size_t columns = span(node.kind);
    const auto each = [&](auto value) {
      for (size_t i = 0; i < out.size(); i++) out[i] = value(i * columns);
    };
    switch (node.fn) {
        // clang-format off
      case Fn::kNumber: return each([&](size_t) { return B::exactly(static_cast<T>(node.number)); });
      case Fn::kAdd:    return each([&](size_t c) { return a(c) + b(c); });
      case Fn::kSub:    return each([&](size_t c) { return a(c) - b(c); });
      case Fn::kMul:    return each([&](size_t c) { return a(c) * b(c); });
      case Fn::kDiv:    return each([&](size_t c) { return a(c) / b(c); });
      case Fn::kNeg:    return each([&](size_t c) { return -a(c); });
      case Fn::kFma:    return each([&](size_t c) { return fused(a(c), b(c), other(2, c)); });
      case Fn::kAbs:    return each([&](size_t c) { return absolute(a(c)); });
      case Fn::kMin:    return each([&](size_t c) { return -greater(-a(c), -b(c)); });
      case Fn::kMax:    return each([&](size_t c) { return greater(a(c), b(c)); });
      case Fn::kRelu:   return each([&](size_t c) { return greater(a(c), B::exactly(0)); });
      case Fn::kSqrt:   return each([&](size_t c) { return root(a(c)); });
      case Fn::kStored: return each([&](size_t c) { return rounded(a(c), dtype_of(node)); });
      case Fn::kLog:    return each([&](size_t c) { return logarithm_of(a(c)); });
      case Fn::kClamp:  return each([&](size_t c) { return -greater(-greater(a(c), b(c)), -other(2, c)); });
      case Fn::kPow2Ceil: return each([&](size_t c) { return power_of_two_from(a(c)); });
      case Fn::kIfLess: case Fn::kIfAtMost: case Fn::kIfEqual:
        return each([&](size_t c) { return chosen(node.fn, a(c), b(c), other(2, c), other(3, c)); });
      case Fn::kExp: case Fn::kTanh: case Fn::kSigmoid: case Fn::kSilu: case Fn::kGelu: case Fn::kGeluTanh:
        return each([&](size_t c) { return function_of(node.fn, a(c)); });
      // clang-format on
      case Fn::kLayerNorm:
      case Fn::kRmsNorm: {
        std::vector<B> x(width);
        for (size_t c = 0; c < width; c++) x[c] = a(c);
        norm = std::make_unique<NormOfRow<T>>(node.fn == Fn::kLayerNorm, x, b(0));
        return each([&](size_t c) { return (*norm)[c]; });
      }
      case Fn::kRotateHalf:
      case Fn::kRotatePairs:
        return each([&](size_t c) {
          const auto [from, negates] = partner(node.fn, c);
          return negates ? -a(from) : a(from);
        });
      case Fn::kRowMax:
      case Fn::kGroupMax:
        return each([&](size_t first) {
          B largest = a(first);
          for (size_t c = 1; c < columns; c++) largest = greater(largest, a(first + c));
          return largest;
        });
      case Fn::kRowSum:
      case Fn::kRowMean:
      case Fn::kGroupSum:
        return each([&](size_t first) {
          Total<T> total;
          for (size_t c = 0; c < columns; c++) total.add(a(first + c));
          return total.bounds(kRowSumTolerance) / B::exactly(node.fn == Fn::kRowMean ? static_cast<T>(width) : 1);
        });
      default:
        throw std::logic_error("a forward's formula has a function of a backward's");
    }
  }

  std::vector<std::vector<B>> values_;
};

// The share of max(a, b)'s gradient that goes to a, as in PyTorch: half at a tie, and all if either is NaN.
template <typename T>
Bounds<T> gradient_of_greater(const Bounds<T> &g, const Bounds<T> &a, const Bounds<T> &b, const Bounds<T> &at_tie) {
  Bounds<T> result;
  if (a.nan || b.nan || a.high > b.low) result.include(g);
  if (a.low < b.high) result.include(0);
  if (a.has_numbers() && b.has_numbers() && a.low <= b.high && b.low <= a.high) result.include(at_tie);
  return result;
}

// The gradient of every node, from the last to the first.
template <typename T>
class Backward {
 public:
  using B = Bounds<T>;

  explicit Backward(const Forward<T> &forward)
      : f_(forward), totals_(forward.formula.nodes.size()), counts_(totals_.size()) {}

  void evaluate(int64_t row) {
    for (int n = 0; n < std::ssize(totals_); n++) totals_[n].assign(f_.size(n), {}), counts_[n].assign(f_.size(n), kNo);
    const Signature &signature = f_.problem.signature(Pass::kBackward);
    for (const compiler::Result &result : f_.formula.results) {
      const int index = signature.index_of(compiler::find_op(signature.op)->gradient_of(result.name));
      const Array &given = f_.problem.tensor(Pass::kBackward, index);
      const Problem::Run run = f_.problem.run_of(Pass::kBackward, index, row);
      const size_t span = f_.span(signature.tensors[index].kind);
      for (size_t i = 0; i < run.size && given; i++)
        add(result.node, i * span, B::exactly(static_cast<T>(given[run[i]])), kYes);
    }
    for (int n = static_cast<int>(totals_.size()) - 1; n >= 0; n--) {
      const Node &node = f_.formula.nodes[n];
      if (node.kind == Kind::kScalar || node.args.empty() || std::ranges::max(counts_[n]) == kNo) continue;
      g_.resize(f_.size(n));
      for (size_t i = 0; i < g_.size(); i++) g_[i] = (*this)(n, i);
      pass_on(n, node);
    }
  }

  // The terms may be rounded a few times each, and added in any order.
  B operator()(int node, size_t place) const {
    const Total<T> &total = totals_[node][place];
    return total.bounds(std::min((total.terms() + 3) * kRounding, kBackwardTolerance));
  }

 private:
  // Whether a gradient arrives at all, or is absent or in a branch that is not taken.
  enum Counts : uint8_t { kNo, kPerhaps, kYes };

  void add(int node, size_t column, B term, Counts counts) {
    if (counts == kNo || f_.formula.nodes[node].kind == Kind::kScalar) return;
    if (counts == kPerhaps) term.include(0);
    const size_t place = f_.place(node, column);
    totals_[node][place].add(term);
    counts_[node][place] = std::max(counts_[node][place], counts);
  }

  // As torch.amax does: evenly, and with a NaN among them, NaN to all. Any that the bounds allow may tie.
  void share_among_largest(int n, size_t place) {
    const Node &node = f_.formula.nodes[n];
    const int values = node.args[0];
    const size_t span = f_.span(node.kind), first = place * span;
    const B &largest = f_(n, first);
    const auto may_be_largest = [&](size_t c) { return f_(values, c).high >= largest.low; };
    size_t most = 0, least = 0;
    for (size_t c = first; c < first + span; c++) {
      most += may_be_largest(c) ? 1 : 0;
      least += f_(values, c).low >= largest.high ? 1 : 0;
    }
    const B share =
        g_[place] / B{static_cast<T>(std::max<size_t>(least, 1)), static_cast<T>(std::max<size_t>(most, 1))};
    for (size_t c = first; c < first + span; c++) {
      B own = B().or_nan(largest.nan);
      if (largest.has_numbers() && may_be_largest(c)) own.include(share);
      if (largest.has_numbers() && f_(values, c).low < largest.high && (most > 1 || !may_be_largest(c)))
        own.include(share * B::exactly(0));
      add(values, c, own, counts_[n][place]);
    }
  }

  void pass_to_branches(int n, size_t place) {
    const Node &node = f_.formula.nodes[n];
    const size_t column = place * f_.span(node.kind);
    const std::array may = outcomes_of(node.fn, f_(node.args[0], column), f_(node.args[1], column));
    const Counts counts = std::min(counts_[n][place], may[0] && may[1] ? kPerhaps : kYes);
    for (const int branch : {0, 1}) add(node.args[2 + branch], column, g_[place], may[branch] ? counts : kNo);
  }

  // For the functions that do more than multiply a column's gradient by something. False for the others.
  bool pass_on_elsewhere(int n, const Node &node) {
    const int a = node.args[0];
    const size_t span = f_.span(node.kind);
    const bool is_largest = node.fn == Fn::kRowMax || node.fn == Fn::kGroupMax;
    const Counts of_any = std::ranges::max(counts_[n]);
    if (compiler::is_norm_function(node.fn)) f_.norms[n]->differentiate(g_);
    for (size_t i = 0; i < g_.size(); i++) {
      if (compiler::is_norm_function(node.fn)) {
        add(a, i, g_[i], of_any);
      } else if (compiler::is_rotation(node.fn)) {
        const auto [from, negates] = f_.partner(node.fn, i);
        add(a, from, negates ? -g_[i] : g_[i], counts_[n][i]);
      } else if (compiler::is_choice(node.fn)) {
        pass_to_branches(n, i);
      } else if (is_largest) {
        f_.formula.nodes[a].kind < node.kind ? share_among_largest(n, i) : add(a, i * span, g_[i], counts_[n][i]);
      } else if (!compiler::is_pointwise(node.fn)) {
        const B each = g_[i] / B::exactly(node.fn == Fn::kRowMean ? static_cast<T>(f_.width) : 1);
        for (size_t c = 0; c < span; c++) add(a, (i * span) + c, each, counts_[n][i]);
      } else {
        return node.fn == Fn::kPow2Ceil;
      }
    }
    return true;
  }

  void pass_on(int n, const Node &node) {
    if (pass_on_elsewhere(n, node)) return;
    const auto a = [&](size_t c) -> const B & { return f_(node.args[0], c); };
    const auto b = [&](size_t c) -> const B & { return f_(node.args[1], c); };
    const auto to = [&, span = f_.span(node.kind)](int argument, auto term) {
      if (f_.formula.nodes[node.args[argument]].kind == Kind::kScalar) return;
      for (size_t i = 0; i < g_.size(); i++) add(node.args[argument], i * span, term(g_[i], i * span), counts_[n][i]);
    };
    const auto same = [](const B &g, size_t) { return g; };
    const auto negated = [](const B &g, size_t) { return -g; };
    const B zero = B::exactly(0), half = B::exactly(0.5), one = B::exactly(1);
    switch (node.fn) {
      case Fn::kAdd:
        return to(0, same), to(1, same);
      case Fn::kSub:
        return to(0, same), to(1, negated);
      case Fn::kNeg:
        return to(0, negated);
      case Fn::kStored:
        return to(0, same);
      case Fn::kFma:
        to(2, same);
        [[fallthrough]];
      case Fn::kMul:
        to(0, [&](const B &g, size_t c) { return g * b(c); });
        return to(1, [&](const B &g, size_t c) { return g * a(c); });
      case Fn::kDiv:
        to(0, [&](const B &g, size_t c) { return g / b(c); });
        return to(1, [&](const B &g, size_t c) {  // each order overflows and underflows elsewhere
          B any = g / b(c) * f_(n, c);
          any.include(g * f_(n, c) / b(c));
          any.include(g * (f_(n, c) / b(c)));
          return -any;
        });
      case Fn::kAbs:
        return to(0, [&](const B &g, size_t c) {
          B any;
          if (a(c).high > 0) any.include(g);
          if (a(c).low < 0) any.include(-g);
          if (a(c).may_be_zero() || a(c).nan) any.include(g * zero), any.include(0);
          return any;
        });
      case Fn::kMax:
        to(0, [&](const B &g, size_t c) { return gradient_of_greater(g, a(c), b(c), g * half); });
        return to(1, [&](const B &g, size_t c) { return gradient_of_greater(g, b(c), a(c), g * half); });
      case Fn::kMin:
        to(0, [&](const B &g, size_t c) { return gradient_of_greater(g, b(c), a(c), g * half); });
        return to(1, [&](const B &g, size_t c) { return gradient_of_greater(g, a(c), b(c), g * half); });
      case Fn::kRelu:
        return to(0, [&](const B &g, size_t c) { return gradient_of_greater(g, a(c), zero, zero); });
      case Fn::kSqrt:
        return to(0, [&](const B &g, size_t c) { return g / (f_(n, c) + f_(n, c)); });
      case Fn::kExp:
        return to(0, [&](const B &g, size_t c) { return g * f_(n, c); });
      case Fn::kTanh:
        return to(0, [&](const B &g, size_t c) { return g * (one - (f_(n, c) * f_(n, c))); });
      case Fn::kSigmoid:
        return to(0, [&](const B &g, size_t c) { return g * (f_(n, c) * (one - f_(n, c))); });
      case Fn::kSilu:
      case Fn::kGelu:
      case Fn::kGeluTanh:
        return to(0, [&](const B &g, size_t c) { return g * function_of(node.fn, a(c), /*slope=*/true); });
      case Fn::kLog:
        return to(0, [&](const B &g, size_t c) { return g / a(c); });
      case Fn::kClamp:
        return to(0, [&](const B &g, size_t c) {
          return chosen(Fn::kIfLess, b(c), a(c), chosen(Fn::kIfLess, a(c), f_(node.args[2], c), g, zero), zero);
        });
      default:
        throw std::logic_error("this function has no gradient");
    }
  }

  const Forward<T> &f_;
  std::vector<std::vector<Total<T>>> totals_;
  std::vector<std::vector<Counts>> counts_;
  std::vector<B> g_;  // of the node at hand
};

template <typename T>
class Verdict {
 public:
  void look_at(const char *name, const Array &result, int64_t index, const Bounds<T> &value) {
    const double got = result[index];
    const Bounds<T> allowed = rounded(value, result.dtype());
    const bool right = std::isnan(got) ? allowed.nan : allowed.low <= got && got <= allowed.high;
    // How far from the middle the value lay before its last rounding, at the least.
    double error = right ? 0 : INFINITY;
    if (std::isfinite(got) && value.is_finite() && value.radius() > 0 && (!right || allowed.low < allowed.high)) {
      const auto share =
          static_cast<double>((std::abs(got - value.middle()) - rounding_error(got, result.dtype())) / value.radius());
      error = right ? std::min(share, 1.0) : std::max(share, 1.01);
    }
    if (error <= worst.error) return;
    std::ostringstream where;
    where.precision(std::numeric_limits<T>::max_digits10);
    where << name << "[" << index << "] is " << got << ", and the formula gives ";
    if (allowed.has_numbers()) where << allowed.low;
    if (allowed.low < allowed.high) where << " to " << allowed.high;
    if (allowed.nan) where << (allowed.has_numbers() ? " or nan" : "nan");
    worst = {error, where.str()};
  }

  Worst worst;
};

template <typename T>
Worst compare_forward(const Problem &problem) {
  Forward<T> forward(problem);
  Verdict<T> verdict;
  const Signature &signature = problem.signature(Pass::kForward);
  for (int64_t row = 0; row < problem.rows(); row++) {
    forward.evaluate(row);
    for (const compiler::Result &result : forward.formula.results) {
      const int index = signature.index_of(result.name);
      const Array &output = problem[result.name];
      const Problem::Run run = problem.run_of(Pass::kForward, index, row);
      for (size_t c = 0; c < run.size && output; c++)
        verdict.look_at(result.name.c_str(), output, run[c],
                        forward(result.node, c * forward.span(signature.tensors[index].kind)));
    }
  }
  return verdict.worst;
}

template <typename T>
Worst compare_backward(const Problem &problem) {
  Forward<T> forward(problem);
  Backward<T> backward(forward);
  Verdict<T> verdict;
  const Signature &signature = problem.signature(Pass::kBackward);
  const std::vector<Node> &nodes = forward.formula.nodes;
  std::array<std::vector<Total<T>>, kMostTensors> sums;  // of the gradients of columns and rows
  const TensorSet unshared = signature.elements | signature.grouped;
  for (const int i : signature.outputs() - unshared) sums[i].resize(problem.tensor(Pass::kBackward, i).size());
  for (int64_t row = 0; row < problem.rows(); row++) {
    forward.evaluate(row);
    backward.evaluate(row);
    for (const int i : signature.outputs()) {
      const Array &output = problem.tensor(Pass::kBackward, i);
      const char *name = signature.tensors[i].name;
      const auto input = std::ranges::find(nodes, std::string(name + 1), &Node::name);
      const Problem::Run run = problem.run_of(Pass::kBackward, i, row);
      for (size_t c = 0; c < run.size && output; c++) {
        const Bounds<T> value =
            input == nodes.end() ? Bounds<T>::exactly(0) : backward(static_cast<int>(input - nodes.begin()), c);
        unshared.has(i) ? verdict.look_at(name, output, run[c], value) : sums[i][run[c]].add(value);
      }
    }
  }
  for (const int i : signature.outputs()) {
    for (int64_t at = 0; at < std::ssize(sums[i]); at++) {
      verdict.look_at(signature.tensors[i].name, problem.tensor(Pass::kBackward, i), at,
                      sums[i][at].bounds(kBackwardTolerance));
    }
  }
  return verdict.worst;
}

template <typename T>
void set_outputs(Problem &problem) {
  Forward<T> forward(problem);
  const Signature &signature = problem.signature(Pass::kBackward);
  std::vector<compiler::Result> wanted = forward.formula.results;
  std::erase_if(wanted, [&](const compiler::Result &result) {
    return !problem[result.name] || !signature.used_in[problem.dtype() - 1].has(signature.index_of(result.name));
  });
  for (int64_t row = 0; row < problem.rows() && !wanted.empty(); row++) {
    forward.evaluate(row);
    for (const compiler::Result &result : wanted) {
      Array &output = problem[result.name];
      const Problem::Run run = problem.run_of(Pass::kBackward, signature.index_of(result.name), row);
      for (size_t c = 0; c < run.size; c++) {
        const Bounds<T> &value = forward(result.node, c);
        output.set(run[c], value.is_finite() ? static_cast<double>(value.middle()) : value.nan ? NAN : value.low);
      }
    }
  }
}

}  // namespace

Worst compare_with_formula(const Problem &problem, Pass pass) {
  if (problem.dtype() == NORMKILN_F64)
    return pass == Pass::kForward ? compare_forward<double>(problem) : compare_backward<double>(problem);
  return pass == Pass::kForward ? compare_forward<float>(problem) : compare_backward<float>(problem);
}

void set_outputs_that_backward_reads(Problem &problem) {
  problem.dtype() == NORMKILN_F64 ? set_outputs<double>(problem) : set_outputs<float>(problem);
}

}  // namespace normkiln::verify

// An op file's formula in terms of Rows, and the generator that runs it or one of the norms.
#include "generators/algorithm/formulas.h"

#include "generators/algorithm/conversions.h"
#include "generators/algorithm/functions.h"
#include "generators/algorithm/norms.h"

namespace normkiln::compiler {
namespace {

class Translation {
 public:
  Translation(const Formula &formula, Rows &row)
      : nodes_(formula.nodes), row_(row), values_(nodes_.size()), kept_(nodes_.size()) {
    // Every tensor is opened before the first sum, during which the back ends fetch ahead.
    for (size_t i = 0; i < nodes_.size(); i++) {
      if (nodes_[i].fn == Fn::kInput) values_[i] = row_.load(nodes_[i].name);
    }
    for (size_t i = 0; i < nodes_.size(); i++) {
      if (nodes_[i].fn == Fn::kInput || is_left_to_routines(nodes_[i])) continue;
      call_routines_for(nodes_[i].args);
      values_[i] = translate(static_cast<int>(i));
    }
    std::vector<int> outputs;
    for (const Result &result : formula.results) std::ranges::copy(result.nodes(), std::back_inserter(outputs));
    call_routines_for(outputs);
    for (const Result &result : formula.results) store(result);
    // The back ends need a main output. If the op has no element to write, it is one that no call has.
    const Tensor &main = row_.tensors().back();
    if (main.offset == 0) row_.store(main.name, row_.spread(number(0)));
  }

 private:
  Expr number(double value) const { return Halide::Internal::make_const(row_.compute_type(), value); }

  // For the elements of a row, what they share is computed once.
  Expr in_element(int node) {
    const Fn fn = nodes_[node].fn;
    if (nodes_[node].kind == Kind::kElement || fn == Fn::kNumber || fn == Fn::kGiven) return values_[node];
    if (!kept_[node].defined()) kept_[node] = row_.per_row("value", {compact(values_[node])})[0];
    return kept_[node];
  }
  Expr as_element(int node) {
    return nodes_[node].kind == Kind::kElement ? values_[node] : row_.spread(in_element(node));
  }

  bool is_left_to_routines(const Node &node) const {
    return row_.has_long_formula() && is_pointwise(node.fn) && node.fn != Fn::kNumber;
  }

  // One for those of the nodes that have no value yet and are the same along a row, and one for the others.
  void call_routines_for(const std::vector<int> &wanted) {
    for (const bool of_elements : {false, true}) {
      std::vector<int> roots = wanted;
      std::erase_if(roots,
                    [&](int i) { return values_[i].defined() || (nodes_[i].kind == Kind::kElement) != of_elements; });
      if (roots.empty()) continue;
      const Routine &routine = row_.routines.emplace_back(
          nodes_, roots, [&](int node) { return values_[node].defined(); }, row_.dtype(), row_.target());
      Values arguments;
      for (const int node : routine.sources) arguments.push_back(of_elements ? in_element(node) : values_[node]);
      for (size_t i = 0; i < roots.size(); i++)
        values_[roots[i]] = call_of_routine(row_.routines.size() - 1, i, row_.compute_type(), arguments);
    }
  }

  Expr translate(int index) {
    const Node &node = nodes_[index];
    switch (node.fn) {
      case Fn::kNumber:
        return number(node.number);
      case Fn::kGiven:
        return select(row_.has(node.name), number(-1), number(0));
      case Fn::kStored: {
        const Expr &value = values_[node.args[0]];
        const normkiln_dtype to = rounds_to(node, row_.dtype());
        if (to == compute_dtype(row_.dtype())) return value;
        if (to != row_.dtype()) return row_.rounded_to(to, value);
        return row_.stored(node.kind == Kind::kElement ? value : plain_nan(value));
      }
      case Fn::kLayerNorm:
      case Fn::kRmsNorm: {
        const Expr x = as_element(node.args[0]);
        return (norms_[index] =
                    measure(node.fn == Fn::kLayerNorm, compact(x), compact(values_[node.args[1]]), row_))(x);
      }
      case Fn::kNormGradient:
        return norm_gradient(norms_.at(node.args[0]), values_[node.args[0]], as_element(node.args[1]), row_);
      case Fn::kRowSum:
        return row_.sums("sum", {{compact(as_element(node.args[0]))}})[0];
      case Fn::kRowMean:
        return row_.averages("mean", {{compact(as_element(node.args[0]))}})[0];
      case Fn::kRowMax: {
        const bool is_magnitude = nodes_[node.args[0]].fn == Fn::kAbs;
        const Term term = {
            compact(to_order(as_element(node.args[0]), is_magnitude, row_.target())), {}, /*takes_largest=*/true};
        return from_order(row_.sums("largest", {term})[0], is_magnitude);
      }
      default:
        Values args;
        for (const int arg : node.args) args.push_back(node.kind == Kind::kElement ? in_element(arg) : values_[arg]);
        return compiler::apply(node.fn, args, divides_slowly(row_.target()));
    }
  }

  void store(const Result &result) {
    const Operand &output = row_.signature().tensors[row_.signature().index_of(result.name)];
    if (output.role == Role::kSummed) {
      const auto part = [&](int node) { return node < 0 ? Expr() : compact(in_element(node)); };
      row_.sum_over_rows(result.name,
                         {compact(as_element(result.node)), part(result.factor), false, part(result.addend)});
    } else {
      row_.store(result.name, output.kind == Kind::kRow ? compact(values_[result.node]) : as_element(result.node));
    }
  }

  const std::vector<Node> &nodes_;
  Rows &row_;
  Values values_, kept_;
  std::map<int, Normaliser> norms_;
};

// Its inputs and further outputs are those of the signature, which the back end declares.
class OpGenerator : public Halide::Generator<OpGenerator> {
 public:
  Output<Halide::Func> main_output{"main_output"};
  Rows *row = nullptr;

  void generate() {
    const Pass pass = row->signature().pass;
    if (const Op *op = find_op(row->signature().op)) {
      const Translation translation(op->formula(pass, row->dtype()), *row);
    } else {
      (pass == Pass::kForward ? norm_forward : norm_backward)(*row);
    }
    main_output = row->finish();
  }
};

}  // namespace

Halide::Pipeline run_formulas(Rows &rows, const Halide::Target &target) {
  const auto generator = OpGenerator::create(Halide::GeneratorContext(target), "op", "op");
  generator->row = &rows;
  return static_cast<Halide::Internal::AbstractGenerator &>(*generator).build_pipeline();
}

}  // namespace normkiln::compiler

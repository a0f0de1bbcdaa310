// An op file's formula in terms of Rows, and the generator that runs it or one of the norms.
#include "generators/algorithm/formulas.h"

#include "generators/algorithm/conversions.h"
#include "generators/algorithm/functions.h"
#include "generators/algorithm/norms.h"
#include "generators/spec/kept_rows.h"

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
    const Keeping keeping = keeping_of(row_.conditions());
    for (int i = 0; i < std::ssize(nodes_); i++) {
      if (nodes_[i].fn == Fn::kInput || is_left_to_routines(nodes_[i])) continue;
      call_routines_for(nodes_[i].args);
      values_[i] = translate(i);
      if (keeping.in_scratch.contains(i)) values_[i] = row_.keep(values_[i]);
      if (i == keeping.in_output.node) values_[i] = row_.store_and_keep(keeping.in_output.name, values_[i]);
    }
    std::vector<int> outputs;
    for (const Result &result : formula.results) std::ranges::copy(result.nodes(), std::back_inserter(outputs));
    call_routines_for(outputs);
    for (const Result &result : formula.results) {
      if (result.name != keeping.in_output.name) store(result);
    }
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
    if (kept_[node].defined()) return kept_[node];
    const Expr value = compact(values_[node]);
    return kept_[node] =
               nodes_[node].kind == Kind::kGroup ? row_.from_groups(value) : row_.per_row("value", {value})[0];
  }
  // The node, for the use of one of this kind.
  Expr within(Kind kind, int node) {
    return kind < Kind::kRow && kind != nodes_[node].kind ? in_element(node) : values_[node];
  }
  Expr as_element(int node) {
    return nodes_[node].kind == Kind::kElement ? values_[node] : row_.spread(in_element(node));
  }

  // Later uses of an element read what is kept.
  Expr replace(int node, const Expr &kept) {
    if (nodes_[node].kind == Kind::kElement) values_[node] = kept;
    return kept;
  }

  // Of a magnitude, the value under it is kept, since that is what the elements go on with.
  Expr largest_of_groups(int node) {
    const bool is_magnitude = nodes_[node].fn == Fn::kAbs && values_[nodes_[node].args[0]].defined();
    const int source = is_magnitude ? nodes_[node].args[0] : node;
    const Expr value = is_magnitude ? replace(source, row_.keep(as_element(source)))
                                    : to_order(as_element(node), false, row_.target());
    return from_order(row_.sum_of_groups({value, {}, /*takes_largest=*/true}, is_magnitude), is_magnitude);
  }

  bool is_left_to_routines(const Node &node) const {
    return row_.has_long_formula() && is_pointwise(node.fn) && node.fn != Fn::kNumber;
  }

  // For those of the nodes that have no value yet: one for those that are the same along a row, and one for each other
  // kind.
  void call_routines_for(const std::vector<int> &wanted) {
    for (const Kind kind : {Kind::kRow, Kind::kGroup, Kind::kElement}) {
      std::vector<int> roots = wanted;
      std::erase_if(roots, [&](int i) { return values_[i].defined() || std::min(nodes_[i].kind, Kind::kRow) != kind; });
      if (roots.empty()) continue;
      const Routine &routine = row_.routines.emplace_back(
          nodes_, roots, [&](int node) { return values_[node].defined(); }, row_.dtype(), row_.target());
      Values arguments;
      for (const int node : routine.sources) arguments.push_back(within(kind, node));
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
      case Fn::kRotateHalf:
      case Fn::kRotatePairs: {
        const Rows::Rotated both = row_.rotate(node.fn, as_element(node.args[0]));
        replace(node.args[0], both.kept);
        return both.rotated;
      }
      case Fn::kGroupSum:
        return row_.sum_of_groups({replace(node.args[0], row_.keep(as_element(node.args[0])))}, false);
      case Fn::kGroupMax:
        return largest_of_groups(node.args[0]);
      default:
        Values args;
        for (const int arg : node.args) args.push_back(within(node.kind, arg));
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
      row_.store(result.name,
                 output.kind == Kind::kElement ? as_element(result.node) : compact(within(output.kind, result.node)));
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

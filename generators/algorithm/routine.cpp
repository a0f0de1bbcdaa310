#include "generators/algorithm/routine.h"

#include "generators/algorithm/conversions.h"
#include "generators/algorithm/functions.h"

namespace normkiln::compiler {
namespace {

Expr value_of_step(const Node &node, normkiln_dtype dtype, Target target) {
  const Halide::Type type = storage_type_of(compute_dtype(dtype));
  Values args;
  for (size_t i = 0; i < node.args.size(); i++)
    args.push_back(Halide::Internal::Variable::make(type, step_argument(i)));
  if (node.fn == Fn::kNumber) return Halide::Internal::make_const(type, node.number);
  if (node.fn != Fn::kStored) return compact(apply(node.fn, args, divides_slowly(target)));
  return compact(round_to(args[0], rounds_to(node, dtype), row_of(target).converts_f16));
}

}  // namespace

Routine::Routine(const std::vector<Node> &nodes, const std::vector<int> &roots,
                 const std::function<bool(int)> &is_known, normkiln_dtype dtype, Target target) {
  const auto is_source = [&](int node) { return is_known(node) && nodes[node].fn != Fn::kNumber; };
  std::set<int> needed(roots.begin(), roots.end());
  for (auto node = needed.rbegin(); node != needed.rend(); ++node) {
    if (!is_source(*node)) needed.insert(nodes[*node].args.begin(), nodes[*node].args.end());
  }
  std::map<int, int> places;
  for (const int node : needed) {
    if (!is_source(node)) continue;
    places[node] = static_cast<int>(sources.size());
    sources.push_back(node);
  }
  std::map<std::pair<Fn, uint64_t>, Expr> values;  // by the function and its number's bits
  for (const int node : needed) {
    if (is_source(node)) continue;
    places[node] = static_cast<int>(sources.size() + steps.size());
    const Fn fn = nodes[node].fn;
    Expr &value = values[{fn, std::bit_cast<uint64_t>(nodes[node].number)}];
    if (!value.defined()) value = value_of_step(nodes[node], dtype, target);
    for (int &arg : steps.emplace_back(Step{fn, value, nodes[node].args}).args) arg = places[arg];
  }
  for (const int root : roots) results.push_back(places[root]);
}

Expr call_of_routine(size_t routine, size_t result, Halide::Type type, const Values &sources) {
  return Halide::Internal::Call::make(type, kRoutineCall + std::to_string(routine) + ":" + std::to_string(result),
                                      sources, Halide::Internal::Call::PureExtern);
}

}  // namespace normkiln::compiler

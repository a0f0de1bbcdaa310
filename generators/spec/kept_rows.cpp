#include "generators/spec/kept_rows.h"

namespace normkiln::compiler {
namespace {

// The instructions that keeping a value in scratch memory has to save for each vector. It also takes room in the cache,
// of which a backward has less to spare.
constexpr int least_saving(Pass pass) { return pass == Pass::kForward ? 5 : 12; }

// For each node, the sweeps that would compute it. A sweep is known by the node that it gives, or by -1 if it writes.
std::vector<std::set<int>> sweeps_of(const Formula &formula) {
  std::vector<std::set<int>> sweeps(formula.nodes.size());
  for (const Result &result : formula.results) {
    for (const int node : result.nodes()) sweeps[node].insert(-1);
  }
  for (int i = static_cast<int>(sweeps.size()) - 1; i >= 0; i--) {
    const Node &node = formula.nodes[i];
    const Reads reads = row_of(node.fn).reads;
    for (const int arg : node.args) {
      if (reads != Reads::kOwnColumn) sweeps[arg].insert(i);
      if (reads == Reads::kOwnColumn || reads == Reads::kRowForEach)
        sweeps[arg].insert(sweeps[i].begin(), sweeps[i].end());
    }
  }
  return sweeps;
}

const Operand *tensor_named(const Signature &signature, const std::string &name) {
  const int index = signature.index_of(name);
  return index < 0 ? nullptr : &signature.tensors[index];
}

// Whether the results need an element input in another way than through this node.
bool reads_inputs_beside(int node, const Formula &formula, const Signature &signature) {
  std::vector<bool> is_needed(formula.nodes.size());
  for (const Result &result : formula.results) is_needed[result.node] = true;
  for (int i = static_cast<int>(is_needed.size()) - 1; i >= 0; i--) {
    if (i == node || !is_needed[i]) continue;
    const Node &own = formula.nodes[i];
    if (own.fn == Fn::kInput && own.kind == Kind::kElement && tensor_named(signature, own.name)->kind == Kind::kElement)
      return true;
    for (const int arg : own.args) is_needed[arg] = true;
  }
  return false;
}

// An output that holds such a node exactly. If a call may leave it out, the main output has to have room for it.
Result output_to_read_back(const Conditions &kernel, const Formula &formula, const std::vector<std::set<int>> &sweeps) {
  const Signature &signature = signature_of(kernel);
  const Operand &main = signature.tensors[signature.main_output()];
  for (const Result &result : formula.results) {
    const Operand &output = *tensor_named(signature, result.name);
    const Node &node = formula.nodes[result.node];
    const normkiln_dtype dtype = output.dtype_in_kernel(kernel.dtype);
    const bool is_exact = dtype == compute_dtype(kernel.dtype) ||
                          (dtype == kernel.dtype && node.fn == Fn::kStored && rounds_to(node, dtype) == dtype);
    if (&output == &main || output.kind != Kind::kElement || node.kind != Kind::kElement || node.fn == Fn::kInput)
      continue;
    if (output.optional && dtype != main.dtype_in_kernel(kernel.dtype)) continue;
    if (is_exact && sweeps[result.node].size() > 1 && !reads_inputs_beside(result.node, formula, signature))
      return result;
  }
  return {"", -1};
}

int instructions_of(const Node &node, const Conditions &kernel) {
  if (node.fn == Fn::kInput)
    return size_of(tensor_named(signature_of(kernel), node.name)->dtype_in_kernel(kernel.dtype)) < 4 ? 2 : 1;
  if (node.fn == Fn::kStored && rounds_to(node, kernel.dtype) == compute_dtype(kernel.dtype)) return 0;
  return node.fn == Fn::kLayerNorm ? 2 : row_of(node.fn).instructions;
}

}  // namespace

// Of a chain, the last is taken.
Keeping keeping_of(const Conditions &kernel) {
  Keeping keeping;
  if (is_long(kernel.form.op)) return keeping;
  const Formula &formula = find_op(kernel.form.op)->formula(kernel.pass, kernel.dtype);
  const std::vector<Node> &nodes = formula.nodes;
  const std::vector<std::set<int>> sweeps = sweeps_of(formula);
  if (reads_outputs_back(kernel)) keeping.in_output = output_to_read_back(kernel, formula, sweeps);
  std::vector<int> users(nodes.size()), last_user(nodes.size()), cost(nodes.size());
  for (int i = 0; i < std::ssize(nodes); i++) {
    for (const int arg : nodes[i].args) users[arg]++, last_user[arg] = i;
  }
  for (int i = 0; i < std::ssize(nodes); i++) {
    if (nodes[i].kind != Kind::kElement) continue;
    cost[i] = instructions_of(nodes[i], kernel);
    for (const int arg : std::set(nodes[i].args.begin(), nodes[i].args.end()))
      cost[i] = std::min(cost[i] + (is_rotation(nodes[i].fn) ? 0 : cost[arg]), kOfAPolynomial);
    const bool is_passed_on =
        users[i] == 1 && is_pointwise(nodes[last_user[i]].fn) && sweeps[last_user[i]] == sweeps[i];
    const int saving = (static_cast<int>(sweeps[i].size()) - 1) * (cost[i] - 1);
    if (i != keeping.in_output.node && is_pointwise(nodes[i].fn) && !is_passed_on &&
        saving >= least_saving(kernel.pass))
      keeping.in_scratch.insert(i);
    if (i == keeping.in_output.node || keeping.in_scratch.contains(i)) cost[i] = 1;
  }
  return keeping;
}

int rows_for_neighbours(const Formula &formula, bool has_routines) {
  std::set<int> spread;
  const auto use_in_elements = [&](const std::vector<int> &nodes) {
    std::ranges::copy_if(nodes, std::inserter(spread, spread.end()),
                         [&](int node) { return formula.nodes[node].kind == Kind::kGroup; });
  };
  int rows = 0;
  for (const Node &node : formula.nodes) {
    rows += node.fn == Fn::kRotateHalf || is_group_function(node.fn) ? 2 : node.fn == Fn::kRotatePairs ? 1 : 0;
    if (node.kind != Kind::kGroup || is_group_function(node.fn)) use_in_elements(node.args);
    if (node.fn == Fn::kAbs) use_in_elements(node.args);  // see largest_of_groups()
  }
  for (const Result &result : formula.results) use_in_elements(result.nodes());
  for (int i = 0; has_routines && i < std::ssize(formula.nodes); i++) {
    if (!is_pointwise(formula.nodes[i].fn)) use_in_elements({i});  // a routine for elements starts from these
  }
  return rows + static_cast<int>(spread.size());
}

int most_values_of_a_row(const Conditions &kernel) {
  constexpr int kOfANorm = 3;
  if (is_norm(kernel.form.op)) return kOfANorm + signature_of(kernel).rows.size();
  int values = 1;
  for (const Node &node : find_op(kernel.form.op)->formula(kernel.pass, kernel.dtype).nodes)
    values += row_of(node.fn).reads == Reads::kRowForEach         ? kOfANorm
              : node.kind >= Kind::kRow && node.fn != Fn::kNumber ? 1
                                                                  : 0;
  return values;
}

}  // namespace normkiln::compiler

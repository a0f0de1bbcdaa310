// The values that a CPU kernel keeps in scratch memory between its sweeps over a row.
#pragma once

#include <set>

#include "generators/spec/formula.h"

namespace normkiln::compiler {

// For each node, the sweeps that would compute it. A sweep is known by the node that it gives, or by -1 if it writes.
inline std::vector<std::set<int>> sweeps_of(const Formula &formula) {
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

// Elements that several sweeps need, and that cost more than a store and a load. Of a chain, the last is taken.
inline std::set<int> worth_keeping(const Formula &formula) {
  const std::vector<Node> &nodes = formula.nodes;
  const std::vector<std::set<int>> sweeps = sweeps_of(formula);
  std::vector<int> users(nodes.size()), last_user(nodes.size());
  for (int i = 0; i < std::ssize(nodes); i++) {
    for (const int arg : nodes[i].args) users[arg]++, last_user[arg] = i;
  }
  std::set<int> kept;
  std::vector<bool> is_costly(nodes.size());
  for (int i = 0; i < std::ssize(nodes); i++) {
    if (nodes[i].kind != Kind::kElement || !is_pointwise(nodes[i].fn) || sweeps[i].size() < 2) continue;
    is_costly[i] = row_of(nodes[i].fn).instructions >= kOfAPolynomial ||
                   std::ranges::any_of(nodes[i].args, [&](int arg) { return is_costly[arg] && !kept.contains(arg); });
    const bool is_passed_on =
        users[i] == 1 && is_pointwise(nodes[last_user[i]].fn) && sweeps[last_user[i]] == sweeps[i];
    if (is_costly[i] && !is_passed_on) kept.insert(i);
  }
  return kept;
}

// The most rows of values for a row, apart from those: what is rotated or grouped, and the values of groups.
inline int rows_for_neighbours(const Formula &formula, bool has_routines) {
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

}  // namespace normkiln::compiler

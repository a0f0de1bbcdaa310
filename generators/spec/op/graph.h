// Builds a Formula.
#pragma once

#include <map>
#include <tuple>

#include "generators/spec/formula.h"

namespace normkiln::compiler {

// Each of its functions gives the node that it has already, if one is equal.
class FormulaGraph {
 public:
  int input(const std::string &name, Kind kind);
  int number(double value);
  int given(const std::string &gradient);
  int apply(Fn fn, std::vector<int> args, double number = 0);

  // Valid until the next node is added.
  const Node &operator[](int index) const { return nodes_[index]; }
  int size() const { return static_cast<int>(nodes_.size()); }

  // Turns a node into an input. Call it last, since later nodes could repeat that input.
  void replace_by_input(int index, const std::string &name);

  std::vector<bool> needed_by(const std::vector<Result> &results) const;
  Formula formula_of(std::vector<Result> results) const;

 private:
  int intern(Node node);

  std::vector<Node> nodes_;
  std::map<std::tuple<Fn, std::vector<int>, uint64_t, std::string>, int> indices_;
};

}  // namespace normkiln::compiler

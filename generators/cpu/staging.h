// Streams whole cache lines of an output, wherever its rows start and end. The kernel's stores go to a small buffer
// that is aligned as the output is, and leave it in bursts. The rows have to follow each other with no gap.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

class Staging {
 public:
  using Stmt = Halide::Internal::Stmt;

  explicit Staging(int vector_bytes) : vector_bytes_(vector_bytes) {}

  // In the place of a store to the output.
  static Stmt store(const std::string &output, const Expr &index, const Expr &value);

  // Comes before the stores of each whole group, of `columns` from `index` on.
  Stmt make_room(const std::string &output, Halide::Type element, const Expr &index, int columns);

  // Adds the buffers, and writes what is left in them at the end.
  Stmt around(Stmt kernel) const;

 private:
  Stmt copy(const std::string &to, const Expr &to_byte, const std::string &from, int from_byte, int bytes) const;

  int vector_bytes_;
  std::map<std::string, int> element_bytes_;  // of each output
};

}  // namespace normkiln::compiler

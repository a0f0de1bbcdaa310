// Builds the Halide statement that one thread runs, from its first line to its last.
//
// Indices and addresses are unsigned, so that Halide's division is the machine's.
#pragma once

#include "Halide.h"

namespace normkiln::compiler {

using Halide::Expr;
using Values = std::vector<Expr>;

class ThreadProgram {
 public:
  // Computes a value here, for the rest of the enclosing body.
  Expr let(const std::string &name, const Expr &value);
  Values let(const std::string &name, const Values &values);

  // Gives what let() has returned a new value, outside its own body.
  void let_again(const Expr &variable, const Expr &value);

  // A register that holds `initial`, a constant, when the thread starts.
  Expr variable(const std::string &name, const Expr &initial);

  // An array on the stack, or in a CUDA block's shared memory, as a function of the index. There, a count of 0 leaves
  // its size to the launch.
  using Array = std::function<Expr(const Expr &)>;
  Array local(const std::string &name, Halide::Type type, int count);
  Array shared(const std::string &name, Halide::Type type, int count);

  // `place` is a variable, or an element of an array.
  void set(const Expr &place, const Expr &value);
  void run(const Expr &instruction);

  void when(const Expr &condition, const std::function<void()> &body, const std::function<void()> &otherwise = {});
  void loop(const std::string &name, const Expr &count, const std::function<void(const Expr &)> &body);

  Halide::Internal::Stmt finish();

 private:
  using Stmt = Halide::Internal::Stmt;
  using Step = std::function<Stmt(const Stmt &rest)>;

  Array array(const std::string &name, Halide::Type type, Halide::MemoryType memory, int count);
  std::string fresh(const std::string &name);
  void add(const Stmt &statement);
  Stmt nested(const std::function<void()> &body);

  std::vector<Step> declarations_, steps_;
  std::map<std::string, int> uses_;
};

}  // namespace normkiln::compiler

// Turns a lowered Halide statement into LLVM's IR. Halide's own back ends cannot keep the numerical promises: those for
// CPUs have no fused multiply-add under strict_float, and that for PTX assumes that nothing is NaN.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// Knows the nodes that the back ends and Halide's lowering make, and refuses the others. It adds no fast-math flag.
class Translator {
 public:
  Translator(const Translator &) = delete;
  Translator &operator=(const Translator &) = delete;
  virtual ~Translator() = default;

  // Leaves the return to the caller.
  llvm::IRBuilder<> &translate(const Halide::Internal::Stmt &body) {
    emit(body);
    return builder_;
  }

 protected:
  using Arguments = std::vector<llvm::Value *>;

  // `argument` is the name that the statement has for the function's one argument. With `vector_bytes`, routines are
  // functions on such vectors. Without, they take single values, and are marked for inlining.
  Translator(llvm::Function &function, const std::string &argument, std::span<const Routine> routines,
             int vector_bytes);

  // What differs between targets.
  virtual llvm::Value *memory(const Halide::Internal::Allocate &allocate) = 0;
  virtual llvm::Value *own_call(const Halide::Internal::Call &op) = 0;  // null if it is none of the target's
  virtual void describe_access(llvm::Instruction & /*access*/, const std::string & /*buffer*/) {}

  llvm::Type *type_of(Halide::Type type);
  llvm::Value *value(const Expr &e);
  Arguments values(const Values &exprs);
  llvm::Value *vector_of(const Arguments &lanes);

  llvm::Function &function_;
  llvm::IRBuilder<> builder_;

 private:
  llvm::BasicBlock *block();
  void emit(Halide::Internal::Stmt s);
  void emit_simple(const Halide::Internal::Stmt &s);
  void emit_loop(const Halide::Internal::For &loop);
  llvm::BasicBlock *emit_if(llvm::Value *condition, const Halide::Internal::Stmt &body, llvm::BasicBlock *next);

  llvm::Value *offset(const Expr &index);
  llvm::Value *access(const std::string &buffer, Halide::Type type, const Expr &index, const Expr &predicate,
                      llvm::Value *stored = nullptr);
  llvm::Value *shuffle(const Halide::Internal::Shuffle &op);
  llvm::Value *operation(const Expr &e);
  llvm::Value *call(const Halide::Internal::Call &op);

  template <typename Node, typename Kind>
  llvm::Value *binary(const Expr &e, Kind on_floats, Kind on_signed, Kind on_unsigned);

  // These are in routines.cpp.
  llvm::Value *call_routine(const Halide::Internal::Call &op);
  llvm::Function *function_of(const Routine &routine, llvm::Type *scalar);
  llvm::Function *define(llvm::FunctionType *type, llvm::function_ref<void(llvm::Function &)> body);
  llvm::Value *step(const Routine::Step &step, const Arguments &arguments);

  std::map<std::string, llvm::Value *> names_;
  std::span<const Routine> routines_;
  int vector_bytes_;
  int lanes_ = 1;  // within a routine, of the vectors that its single values stand for
  std::map<const Routine *, llvm::Function *> defined_;
  std::map<std::pair<Fn, int>, llvm::Function *> exponentials_;  // by their lanes
};

}  // namespace normkiln::compiler

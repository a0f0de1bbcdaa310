// Rounds to bf16 with AVX512-BF16's instruction. The kernel asks its arguments whether the CPU has that, so one kernel
// serves every AVX-512 CPU.
#pragma once

#include <llvm/IR/IRBuilder.h>

namespace normkiln::compiler {

// Stands for `plain`, the bits that integer arithmetic gives for the even and the odd columns, until the next function.
llvm::Value *either_rounding(llvm::IRBuilder<> &builder, llvm::Value *even, llvm::Value *odd, llvm::Value *plain);

// Comes after the optimiser, and after stores have been put in order.
void choose_roundings(llvm::Function &function);

}  // namespace normkiln::compiler

// A CudaTensor among a kernel's arguments, as a thread reads it.
#pragma once

#include "generators/cuda/ptx_instructions.h"
#include "generators/ir/thread_program.h"
#include "runtime/abi/cuda_kernel.h"

// The value of a member of CudaArguments.
#define NORMKILN_CUDA_ARGUMENT(type, member) ptx::argument(type, static_cast<int>(offsetof(CudaArguments, member)))

namespace normkiln::compiler {

class TensorArgument {
 public:
  explicit TensorArgument(Expr index) : index_(std::move(index)) {}
  explicit TensorArgument(const Tensor &tensor) : index_(tensor.index) {}

  Expr data() const { return field(offsetof(CudaTensor, data)); }
  Expr is_present() const { return dtype() != 0; }
  Expr has_dtype(normkiln_dtype wanted) const { return dtype() == static_cast<int>(wanted); }

  // The address of a row, in the layouts that kernels with a row in registers take.
  Expr row_in_runs(const Expr &row) const;

  // The same for a column, which has a row for each group.
  Expr row_of_group(const Expr &group) const {
    return data() + group * field(offsetof(CudaTensor, rows) + offsetof(CudaAxis, stride));
  }

  // The same in any layout, and the bytes from there to some columns.
  Expr row_anywhere(ThreadProgram &program, const Expr &row) const;
  Values column_offsets(ThreadProgram &program, const Values &columns) const;

 private:
  Expr dtype() const { return field(offsetof(CudaTensor, dtype), Halide::UInt(32)); }
  Expr field(size_t offset, Halide::Type type = Halide::UInt(64)) const;
  Values offsets(ThreadProgram &program, size_t axis, const Values &indices) const;

  Expr index_;
};

}  // namespace normkiln::compiler

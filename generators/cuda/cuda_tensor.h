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

  Expr repeats() const { return field(offsetof(CudaTensor, repeats), Halide::UInt(32)) != 0; }

  // For vector and scalar kernels.
  Expr stride() const { return field(offsetof(CudaTensor, in_runs.stride)); }
  Expr group_stride() const {
    return Halide::cast<int64_t>(field(offsetof(CudaTensor, group_stride), Halide::Int(32)));
  }
  Expr jump(int run) const { return field(offsetof(CudaTensor, in_runs.jumps) + (run * sizeof(int64_t))); }

  Expr has_even_columns() const { return field(offsetof(CudaTensor, general.columns.count), Halide::UInt(32)) == 0; }
  Expr column_stride() const { return field(offsetof(CudaTensor, general.columns.stride)); }

  // For the general ones: the address of a row, and the bytes from there to some columns.
  Expr row_anywhere(ThreadProgram &program, const Expr &row) const;
  Values column_offsets(ThreadProgram &program, const Values &columns) const;

 private:
  Expr dtype() const { return field(offsetof(CudaTensor, dtype), Halide::UInt(32)); }
  Expr field(size_t offset, Halide::Type type = Halide::UInt(64)) const;
  Values offsets(ThreadProgram &program, size_t axis, const Values &indices) const;

  Expr index_;
};

}  // namespace normkiln::compiler

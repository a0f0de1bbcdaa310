#include "generators/cuda/cuda_tensor.h"

namespace normkiln::compiler {

using namespace Halide;

Expr TensorArgument::field(size_t offset, Type type) const {
  return ptx::argument(type, index_ * static_cast<int>(sizeof(CudaTensor)) +
                                 static_cast<int>(offsetof(CudaArguments, tensors) + offset));
}

Expr TensorArgument::row_anywhere(ThreadProgram &program, const Expr &row) const {
  return program.let("row_address", data() + offsets(program, offsetof(CudaTensor, general.rows), {row})[0]);
}

Values TensorArgument::column_offsets(ThreadProgram &program, const Values &columns) const {
  return offsets(program, offsetof(CudaTensor, general.columns), columns);
}

Values TensorArgument::offsets(ThreadProgram &program, size_t axis, const Values &indices) const {
  const Type type = indices[0].type();
  Values left, sums;
  for (const Expr &index : indices) {
    left.push_back(program.variable("index", cast(type, 0)));
    sums.push_back(program.variable("offset", cast<uint64_t>(0)));
    program.set(left.back(), index);
    program.set(sums.back(), cast<uint64_t>(0));
  }
  program.loop("dimension", field(axis + offsetof(CudaAxis, count), UInt(32)), [&](const Expr &d) {
    const Expr start =
        static_cast<int>(offsetof(CudaArguments, dimensions)) +
        (field(axis + offsetof(CudaAxis, first), UInt(32)) + d) * static_cast<int>(sizeof(CudaDimension));
    const Expr size = program.let("size", cast(type, ptx::argument(UInt(64), start)));
    const Expr stride =
        program.let("stride", ptx::argument(UInt(64), start + static_cast<int>(offsetof(CudaDimension, stride))));
    for (size_t i = 0; i < indices.size(); i++) {
      const Expr outer = program.let("outer", left[i] / size);
      program.set(sums[i], sums[i] + cast<uint64_t>(left[i] - outer * size) * stride);
      program.set(left[i], outer);
    }
  });
  for (size_t i = 0; i < indices.size(); i++) {
    sums[i] += cast<uint64_t>(left[i]) * field(axis + offsetof(CudaAxis, stride));
  }
  return program.let("offset", sums);
}

}  // namespace normkiln::compiler

// Describes a call's tensors to a CUDA kernel.
#pragma once

#include "runtime/abi/cuda_kernel.h"
#include "runtime/call/call.h"

namespace normkiln::internal {

// Sets the tensors, the sizes and the scalars. Looks at no data pointer, and fails only if the dimensions do not fit.
normkiln_status fill_cuda_arguments(const Call &call, CudaArguments &arguments);

// Whether a kernel that keeps a row in registers can reach the tensors. If so, this tells it where their rows are.
bool fit_to_registers(const Signature &signature, Access access, CudaArguments &arguments);

// `rows` values of the compute dtype, side by side.
CudaTensor dense_row_values(const void *data, normkiln_dtype dtype);

}  // namespace normkiln::internal

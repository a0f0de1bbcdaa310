// Describes a call's tensors to a CUDA kernel.
#pragma once

#include "runtime/abi/cuda_kernel.h"
#include "runtime/call/call.h"

namespace normkiln::internal {

// Sets the tensors, the sizes and the scalars. Looks at no data pointer, and fails only if the dimensions do not fit.
normkiln_status fill_cuda_arguments(const Call &call, CudaArguments &arguments);

// Whether a vector or scalar kernel can reach the tensors. If so, this tells it where their rows are.
bool fit_to_chunks(const Signature &signature, const Conditions &kernel, int64_t rows, CudaArguments &arguments);

// For the kernel that adds up `parts` partial sums of each row of the `targets`, which have one shape and repeat the
// same rows. Gives the number of distinct rows.
int64_t fill_totals_arguments(const Call &call, TensorSet targets, const void *sums, int64_t parts, int64_t part_stride,
                              CudaArguments &arguments);

// `rows` values of the compute dtype, side by side.
CudaTensor dense_row_values(const void *data, normkiln_dtype dtype);

}  // namespace normkiln::internal

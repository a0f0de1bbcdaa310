// Torch keeps LayerNorm's statistics in 16 bits on the CPU if x and the parameters are. The kernels then work on a
// copy in f32.
#pragma once

#include <span>

#include "normkiln/normkiln.h"

namespace normkiln::python {

// Whether it is f16 or bf16, and the library has kernels for it.
bool can_widen(normkiln_dtype dtype);

// The tensor is contiguous, in such a dtype, and has as many elements as the copy.
void widen(const normkiln_input &tensor, std::span<float> copy);
void narrow(std::span<const float> copy, const normkiln_input &tensor);

}  // namespace normkiln::python

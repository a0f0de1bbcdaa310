// Torch's tensors, as normkiln's C interface sees them.
#pragma once

#include <span>

#include "normkiln/normkiln.h"
#include "python/native/torch/api.h"

namespace normkiln::python {

using Shape = std::span<const int64_t>;

struct Device {
  int32_t type = 0, index = -1;

  bool operator==(const Device &) const = default;
};

inline Shape sizes_of(const normkiln_input &tensor) { return {tensor.shape, static_cast<size_t>(tensor.rank)}; }
int64_t product(Shape shape);

// Borrows a tensor. A dtype that normkiln lacks becomes one that it refuses. A contiguous tensor has no strides.
struct View : normkiln_input {
  View() : normkiln_input{} {}
  explicit View(TensorHandle tensor);  // absent if that is null or undefined

  bool present() const { return dtype != 0; }

  Device device;
};

// Makes a tensor of the given one's shape and dtype, and puts its data and strides there. Null if that fails.
// With `channels_first`, the last dimension lies second in memory.
TensorHandle allocate(normkiln_input &tensor, Device device, bool channels_first = false);

}  // namespace normkiln::python

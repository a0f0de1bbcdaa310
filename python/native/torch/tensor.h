// Torch's tensors, as normkiln's C interface sees them.
#pragma once

#include <span>

#include "normkiln/normkiln.h"
#include "python/native/torch/api.h"

namespace normkiln::python {

using Shape = std::span<const int64_t>;
using Order = std::span<const uint8_t>;  // the dimensions, from the outermost in memory. Empty: contiguous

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
TensorHandle allocate(normkiln_input &tensor, Device device, Order order = {});

}  // namespace normkiln::python

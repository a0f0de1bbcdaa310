#include "python/native/torch/tensor.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "runtime/abi/signature.h"

namespace normkiln::python {
namespace {

bool is_contiguous(Shape sizes, const int64_t *strides) {
  int64_t dense = 1;
  for (size_t d = sizes.size(); d-- > 0; dense *= std::max<int64_t>(sizes[d], 1)) {
    if (sizes[d] > 1 && strides[d] != dense) return false;
  }
  return true;
}

}  // namespace

int64_t product(Shape shape) { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

View::View(TensorHandle tensor) : View() {
  bool defined = false;
  if (tensor != nullptr) torch.is_defined(tensor, &defined);
  if (!defined) return;
  int64_t dimensions = 0;
  int32_t type = 0;
  const int32_t failed = torch.get_dim(tensor, &dimensions) | torch.get_sizes(tensor, const_cast<int64_t **>(&shape)) |
                         torch.get_strides(tensor, const_cast<int64_t **>(&strides)) | torch.get_dtype(tensor, &type) |
                         torch.get_device_type(tensor, &device.type) | torch.get_const_data_ptr(tensor, &data);
  if (device.type != torch.cpu) torch.get_device_index(tensor, &device.index);
  const auto &known = torch.dtypes;
  const auto index = failed != 0 ? std::ssize(known) : std::ranges::find(known, type) - known.begin();
  dtype = static_cast<normkiln_dtype>(NORMKILN_F32 + index);
  rank = failed != 0 ? 0 : static_cast<int32_t>(dimensions);
  if (is_contiguous(sizes_of(*this), strides)) strides = nullptr;
}

TensorHandle allocate(normkiln_input &tensor, Device device, Order order) {
  std::array<int64_t, NORMKILN_MAX_RANK> steps;
  if (tensor.dtype > internal::kLastDtype || tensor.rank > NORMKILN_MAX_RANK) return nullptr;
  const int count = tensor.rank;
  int64_t step = 1;
  for (int place = count - 1; place >= 0; place--) {
    const int d = std::ssize(order) == count ? order[place] : place;
    steps[d] = step;
    step *= std::max<int64_t>(tensor.shape[d], 1);
  }
  const int32_t dtype = torch.dtypes[tensor.dtype - NORMKILN_F32];
  TensorHandle handle = nullptr;
  if (torch.empty_strided(count, tensor.shape, steps.data(), dtype, device.type, device.index, &handle) != 0)
    return nullptr;
  tensor.strides = nullptr;
  if (!is_contiguous(sizes_of(tensor), steps.data()))
    torch.get_strides(handle, const_cast<int64_t **>(&tensor.strides));
  torch.get_const_data_ptr(handle, &tensor.data);
  return handle;
}

}  // namespace normkiln::python

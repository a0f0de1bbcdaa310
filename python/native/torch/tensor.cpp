#include "python/native/torch/tensor.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <memory>
#include <numeric>
#include <string_view>

#include "runtime/abi/signature.h"

namespace normkiln::python {
namespace {

// In the order of normkiln_dtype.
std::array<int32_t, 6> torch_dtypes() {
  return {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.float8_e4m3fn};
}

bool is_contiguous(Shape sizes, const int64_t *strides) {
  int64_t dense = 1;
  for (size_t d = sizes.size(); d-- > 0; dense *= std::max<int64_t>(sizes[d], 1)) {
    if (sizes[d] > 1 && strides[d] != dense) return false;
  }
  return true;
}

bool is_malloc_of_glibc() {
  const auto library_of = [](const char *name) {
    Dl_info place{};
    dladdr(dlsym(RTLD_DEFAULT, name), &place);
    return place.dli_fbase;
  };
  return library_of("posix_memalign") == library_of("gnu_get_libc_version");
}

// Advice cannot be taken back, so it is only for a block with a mapping of its own, which ends when it is freed.
// glibc has nothing else outside its heaps. That of the main thread ends at the program break. Those of other threads
// cannot be found, but have a limited size.
bool is_own_mapping(const void *data, size_t bytes) {
  constexpr size_t kLargestHeapOfThread = 64 << 20, kTorchAlignment = 64;
  static const bool kIsGlibc = is_malloc_of_glibc();
  if (!kIsGlibc || reinterpret_cast<uintptr_t>(data) % 4096 != kTorchAlignment) return false;  // it starts no mapping
  return std::greater<const void *>()(data, sbrk(0)) &&
         (bytes >= kLargestHeapOfThread || syscall(SYS_gettid) == getpid());
}

}  // namespace

// A large result is fresh memory, and faulting that in by small pages takes several times as long as the kernel.
void advise_huge_pages(const normkiln_input &tensor) {
  constexpr size_t kHugePage = 2 << 20;
  size_t bytes = product(sizes_of(tensor)) * internal::size_of(tensor.dtype);
  void *data = const_cast<void *>(tensor.data);
  if (bytes < 2 * kHugePage || !is_own_mapping(data, bytes)) return;
  const char *setting = std::getenv("NORMKILN_HUGE_PAGES");
  if ((setting == nullptr || std::string_view(setting) != "0") &&
      std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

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
  const std::array known = torch_dtypes();
  const auto index = failed != 0 ? std::ssize(known) : std::ranges::find(known, type) - known.begin();
  dtype = static_cast<normkiln_dtype>(NORMKILN_F32 + index);
  rank = failed != 0 ? 0 : static_cast<int32_t>(dimensions);
  if (is_contiguous(sizes_of(*this), strides)) strides = nullptr;
}

TensorHandle allocate(normkiln_input &tensor, Device device, bool channels_first) {
  std::array<int64_t, NORMKILN_MAX_RANK> steps;
  if (tensor.dtype > NORMKILN_F8E4M3 || tensor.rank > NORMKILN_MAX_RANK) return nullptr;
  const int count = tensor.rank;
  int64_t step = 1;
  for (int place = count - 1; place >= 0; place--) {
    const int d = !channels_first || place == 0 ? place : place == 1 ? count - 1 : place - 1;
    steps[d] = step;
    step *= std::max<int64_t>(tensor.shape[d], 1);
  }
  const int32_t dtype = torch_dtypes()[tensor.dtype - NORMKILN_F32];
  TensorHandle handle = nullptr;
  if (torch.empty_strided(count, tensor.shape, steps.data(), dtype, device.type, device.index, &handle) != 0)
    return nullptr;
  tensor.strides = nullptr;
  if (channels_first) torch.get_strides(handle, const_cast<int64_t **>(&tensor.strides));
  torch.get_const_data_ptr(handle, &tensor.data);
  if (device.type == torch.cpu) advise_huge_pages(tensor);
  return handle;
}

}  // namespace normkiln::python

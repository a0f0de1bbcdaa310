// Stands in front of torch's C interface, and says that each of its CPU tensors is on CUDA device 1. During an operator
// each has a twin in the stand-in driver's memory. So the CUDA path of python/native runs without a GPU.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "tests/stand_in/driver.h"
#include "tests/stand_in/stand_in.h"

namespace {

using namespace stand_in;

constexpr int32_t kCpu = 0, kCuda = 1, kDevice = 1;

template <typename... Arguments>
int32_t real(const char *name, Arguments... arguments) {
  static void *const torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<int32_t (*)(Arguments...)>(dlsym(torch, name))(arguments...);
}

// Leaves no context current, as a thread of torch's may have none.
template <typename... Parameters, typename... Arguments>
void driver(CUresult (*function)(Parameters...), Arguments... arguments) {
  CUcontext context = nullptr;
  if (cuInit(0) != 0 || cuDevicePrimaryCtxRetain(&context, kDevice) != 0 || cuCtxPushCurrent_v2(context) != 0 ||
      function(arguments...) != 0 || cuCtxPopCurrent_v2(&context) != 0) {
    std::abort();
  }
}

struct Twin {
  CUdeviceptr address = 0;
  size_t bytes = 0;
};

std::map<char *, Twin> twins;  // by the start of the storage
CUstream current_stream = nullptr;

}  // namespace

extern "C" {

int32_t aoti_torch_get_device_type(void * /*tensor*/, int32_t *type) {
  *type = kCuda;
  return 0;
}

int32_t aoti_torch_get_device_index(void * /*tensor*/, int32_t *index) {
  *index = kDevice;
  return 0;
}

int32_t aoti_torch_get_current_cuda_stream(int32_t device, void **stream) {
  if (current_stream == nullptr) driver(cuStreamCreate, &current_stream, 0);
  *stream = current_stream;
  return device == kDevice ? 0 : 1;
}

int32_t aoti_torch_empty_strided(int64_t rank, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                                 int32_t type, int32_t device, void **tensor) {
  return type == kCuda && device == kDevice ? real(__func__, rank, sizes, strides, dtype, kCpu, -1, tensor) : 1;
}

// For tensors that start where their storage does.
int32_t torch_get_const_data_ptr(void *tensor, CUdeviceptr *address) {
  char *data = nullptr;
  int64_t bytes = 0;
  if (real(__func__, tensor, &data) != 0 || real("aoti_torch_get_storage_size", tensor, &bytes) != 0) return 1;
  Twin &twin = twins[data];
  if (twin.bytes == 0) {
    twin.bytes = bytes;
    driver(cuMemAlloc_v2, &twin.address, twin.bytes);
    driver(cuMemcpyHtoD_v2, twin.address, data, twin.bytes);
  }
  *address = twin.address;
  return 0;
}

// An operator lets go of no tensor before it has launched its kernels.
int32_t aoti_torch_delete_tensor_object(void *tensor) {
  for (const auto &[data, twin] : twins) {
    driver(cuMemcpyDtoH_v2, data, twin.address, twin.bytes);
    driver(cuMemFree_v2, twin.address);
  }
  twins.clear();
  return real(__func__, tensor);
}

int count_launches(bool on_current_stream) {
  return std::ranges::count_if(read_log().launches, [&](const Launch &launch) {
    return (launch.device == kDevice && launch.stream == current_stream) == on_current_stream;
  });
}

void fail_a_launch(int error) { fail_next_launch(error); }
}

#include "runtime/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

constexpr int kMostDevices = 256;

// These are written under the lock, and read without it once they are known. A failure is not remembered.
pthread_mutex_t first_use = PTHREAD_MUTEX_INITIALIZER;
CudaDriver the_driver;
std::array<CudaDevice, kMostDevices> devices;
std::array<std::atomic<bool>, kMostDevices> device_is_open;

template <typename Work>
normkiln_status locked(Work work) {
  pthread_mutex_lock(&first_use);
  const normkiln_status status = work();
  pthread_mutex_unlock(&first_use);
  return status;
}

template <typename Function>
normkiln_status find_function(void *library, const char *name, Function &function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function != nullptr) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "the CUDA driver lacks %s; expected one for CUDA 12.0 or later", name);
}

normkiln_status load_driver(const KernelTable &table) {
  if (the_driver.library != nullptr) return NORMKILN_OK;
  CudaDriver driver{};
  driver.library = table.open_library("libcuda.so.1", RTLD_NOW);
  if (driver.library == nullptr) return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "no CUDA driver: %s", dlerror());
#define NORMKILN_FIND(name, ...) NORMKILN_TRY(find_function(driver.library, #name, driver.name));
  NORMKILN_CUDA_FUNCTIONS(NORMKILN_FIND)
#undef NORMKILN_FIND
  if (driver.check(driver.cuInit(0), "starting the CUDA driver") != NORMKILN_OK) return NORMKILN_UNSUPPORTED;
  the_driver = driver;
  return NORMKILN_OK;
}

normkiln_status look_at_device(const KernelTable &table, int index) {
  NORMKILN_TRY(load_driver(table));
  const CudaDriver &driver = the_driver;
  int count = 0, major = 0, minor = 0;
  NORMKILN_TRY(driver.check(driver.cuDeviceGetCount(&count), "counting the CUDA devices"));
  count = std::min(count, kMostDevices);
  if (index < 0 || index >= count) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.device_index is %d; expected 0 to %d", index, count - 1);
  }
  if (device_is_open[index]) return NORMKILN_OK;
  CudaDevice &device = devices[index];
  device.driver = &driver;
  NORMKILN_TRY(driver.check(driver.cuDeviceGet(&device.handle, index), "finding the CUDA device"));
  for (const auto &[value, attribute] : {std::pair{&major, kMajorVersion},
                                         {&minor, kMinorVersion},
                                         {&device.multiprocessors, kMultiprocessors},
                                         {&device.most_blocks, kMaxGridX}}) {
    NORMKILN_TRY(driver.check(driver.cuDeviceGetAttribute(value, attribute, device.handle), "asking the CUDA device"));
  }
  if (major < 8) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "CUDA device %d is sm_%d%d; expected sm_80 or later", index, major,
                         minor);
  }
  NORMKILN_TRY(
      driver.check(driver.cuDevicePrimaryCtxRetain(&device.context, device.handle), "opening the CUDA device"));
  device_is_open[index] = true;
  return NORMKILN_OK;
}

}  // namespace

normkiln_status CudaDriver::check(int result, const char *action, const char *object) const {
  if (result == 0) return NORMKILN_OK;
  const char *reason = nullptr;
  cuGetErrorString(result, &reason);
  return NORMKILN_FAIL(result == kCudaOutOfMemory ? NORMKILN_OUT_OF_MEMORY : NORMKILN_DEVICE_ERROR,
                       "%s%s failed with CUDA error %d: %s", action, object, result,
                       reason != nullptr ? reason : "unknown");
}

// A library belongs to no context, so one serves every device and outlives cudaDeviceReset(). A function does not, and
// is asked for each time.
normkiln_status CudaDevice::load(const CudaKernel &kernel, CUfunc_st *&function) const {
  const std::atomic_ref loaded(*kernel.loaded);
  const auto check = [&](int result) { return driver->check(result, "loading ", kernel.entry); };
  const auto compile = [&] {
    if (loaded != nullptr) return NORMKILN_OK;
    CUlib_st *library = nullptr;
    CUkern_st *handle = nullptr;
    NORMKILN_TRY(check(driver->cuLibraryLoadData(&library, kernel.ptx, nullptr, nullptr, 0, nullptr, nullptr, 0)));
    NORMKILN_TRY(check(driver->cuLibraryGetKernel(&handle, library, kernel.entry)));
    loaded = handle;
    return NORMKILN_OK;
  };
  if (loaded == nullptr) NORMKILN_TRY(locked(compile));
  NORMKILN_TRY(check(driver->cuKernelGetFunction(&function, static_cast<CUkern_st *>(loaded.load()))));
  if (kernel.launch.shared_bytes == 0) return NORMKILN_OK;
  return check(driver->cuFuncSetAttribute(function, kMaxDynamicShared, kernel.launch.shared_bytes));
}

[[gnu::cold]] normkiln_status open_cuda_device(const KernelTable &table, int index, const CudaDevice *&device) {
  if (table.open_library == nullptr) return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "this library has no CUDA kernels");
  if (index < 0 || index >= kMostDevices || !device_is_open[index]) {
    NORMKILN_TRY(locked([&] { return look_at_device(table, index); }));
  }
  device = &devices[index];
  return NORMKILN_OK;
}

}  // namespace normkiln::internal

#include "runtime/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

constexpr int kFirstDriverToCaptureOverlap = 12030;

// These are written under the lock, and read without it once they are known. A failure is not remembered.
pthread_mutex_t first_use = PTHREAD_MUTEX_INITIALIZER;
CudaDriver the_driver;
std::array<CudaDevice, kMostDevices> devices;
std::array<std::atomic<bool>, kMostDevices> device_is_open;

// Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD stand for streams of whichever context is current.
bool is_default(CUstream_st *stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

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
  driver.cuStreamGetCtx_v2 =
      reinterpret_cast<decltype(driver.cuStreamGetCtx_v2)>(dlsym(driver.library, "cuStreamGetCtx_v2"));
  if (driver.check(driver.cuInit(0), "starting the CUDA driver") != NORMKILN_OK) return NORMKILN_UNSUPPORTED;
  the_driver = driver;
  return NORMKILN_OK;
}

normkiln_status look_at_device(const KernelTable &table, int index) {
  NORMKILN_TRY(load_driver(table));
  const CudaDriver &driver = the_driver;
  int count = 0, major = 0, minor = 0, version = 0;
  NORMKILN_TRY(driver.check(driver.cuDeviceGetCount(&count), "counting the CUDA devices"));
  count = std::min(count, kMostDevices);
  if (index < 0 || index >= count) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.device_index is %d; expected 0 to %d", index, count - 1);
  }
  if (device_is_open[index]) return NORMKILN_OK;
  CudaDevice &device = devices[index];
  device.driver = &driver;
  device.index = index;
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
  NORMKILN_TRY(driver.check(driver.cuDriverGetVersion(&version), "asking the CUDA driver"));
  device.capability = (10 * major) + minor;
  device.can_overlap = version >= kFirstDriverToCaptureOverlap;
  NORMKILN_TRY(
      driver.check(driver.cuDevicePrimaryCtxRetain(&device.context, device.handle), "opening the CUDA device"));
  device_is_open[index] = true;
  return NORMKILN_OK;
}

// These two give a CUresult. Asking for a kernel's function makes the driver compile it now.
int load_image(const CudaDriver &driver, const void *image, const char *entry, CUkern_st *&handle) {
  CUlib_st *library = nullptr;
  CUkern_st *kernel = nullptr;
  CUfunc_st *function = nullptr;
  int result = driver.cuLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (result == 0) result = driver.cuLibraryGetKernel(&kernel, library, entry);
  if (result == 0) result = driver.cuKernelGetFunction(&function, kernel);
  if (result == 0) handle = kernel;
  return result;
}

// Machine code comes first. A driver that is older than its assembler may refuse it, and then compiles the PTX.
int load_code(const CudaDevice &device, const CudaKernel &kernel, Target gpu, CUkern_st *&handle) {
  const void *best = nullptr;  // they come in rising order
  for (const CudaBinary *binary = kernel.binaries; binary->image != nullptr; binary++) {
    if (binary->source == gpu && binary->capability / 10 == device.capability / 10 &&
        binary->capability <= device.capability)
      best = binary->image;
  }
  if (best != nullptr && load_image(*device.driver, best, kernel.entry, handle) == 0) return 0;
  const Ptx &ptx = kernel.ptx[index_of(gpu)];
  auto *text = static_cast<char *>(std::malloc(ptx.size()));
  if (text == nullptr) return kCudaOutOfMemory;
  ptx.unpack_to(text);
  const int result = load_image(*device.driver, text, kernel.entry, handle);
  std::free(text);
  return result;
}

// That of this kind of device, or the first free one.
size_t place_in(const LoadedKernel &loaded, int capability) {
  size_t place = 0;
  while (place < kMostKindsOfDevice && loaded.capabilities[place] != capability && loaded.capabilities[place] != 0)
    place++;
  return place;
}

}  // namespace

normkiln_status CudaDriver::check(int result, const char *action, const char *object) const {
  if (result == 0) return NORMKILN_OK;
  const char *reason = nullptr;
  cuGetErrorString(result, &reason);
  const bool cannot_compile = kCudaLacksCompiler <= result && result <= kCudaMayNotCompile;  // or the PTX is too new
  const normkiln_status otherwise = cannot_compile ? NORMKILN_UNSUPPORTED : NORMKILN_DEVICE_ERROR;
  return NORMKILN_FAIL(result == kCudaOutOfMemory ? NORMKILN_OUT_OF_MEMORY : otherwise,
                       "%s%s failed with CUDA error %d: %s", action, object, result,
                       reason != nullptr ? reason : "unknown");
}

bool CudaDevice::is_current_default(CUstream_st *stream) const {
  CUctx_st *current = nullptr;
  int device = -1;
  return is_default(stream) && driver->cuCtxGetCurrent(&current) == 0 && current != nullptr &&
         (current == context || (driver->cuCtxGetDevice(&device) == 0 && device == handle));
}

// A launch goes to its stream's context, which may be a green one. That may be current in one thread only, so it is
// entered only if the driver is too old to tell its primary context.
normkiln_status CudaDevice::check_stream(CUstream_st *stream) const {
  const auto check = [&](int result) { return driver->check(result, "finding the device of context.stream"); };
  CUctx_st *its = context;
  CUgreenCtx_st *green = nullptr;
  if (is_default(stream)) return NORMKILN_OK;
  NORMKILN_TRY(check(driver->cuStreamGetCtx_v2 != nullptr ? driver->cuStreamGetCtx_v2(stream, &its, &green)
                                                          : driver->cuStreamGetCtx(stream, &its)));
  if (its == context) return NORMKILN_OK;
  int device = -1;
  NORMKILN_TRY(locked([&] {
    NORMKILN_TRY(check(driver->cuCtxPushCurrent_v2(its)));
    const int found = driver->cuCtxGetDevice(&device), left = driver->cuCtxPopCurrent_v2(&its);
    return check(found != 0 ? found : left);
  }));
  if (device == handle) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_DEVICE_ERROR, "context.stream is on CUDA device %d; expected it on device_index, %d",
                       device, index);
}

// A kernel's handle belongs to no context, so it serves green ones too and outlives cudaDeviceReset(). Whatever changes
// it happens once for each device, under the lock.
normkiln_status CudaDevice::load(const CudaKernel &kernel, Target gpu) const {
  const std::atomic_ref is_ready(kernel.loaded->is_ready_on[index / 64]);
  const uint64_t bit = uint64_t{1} << (index % 64);
  if ((is_ready & bit) != 0) return NORMKILN_OK;
  return locked([&] {
    if ((is_ready & bit) != 0) return NORMKILN_OK;
    const size_t place = place_in(*kernel.loaded, capability);
    if (place == kMostKindsOfDevice)
      return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "a process can use GPUs of %d architectures", kMostKindsOfDevice);
    kernel.loaded->capabilities[place] = static_cast<int16_t>(capability);
    CUkern_st *&loaded = kernel.loaded->handles[place];
    CUfunc_st *function = nullptr;
    int result =
        loaded == nullptr ? load_code(*this, kernel, gpu, loaded) : driver->cuKernelGetFunction(&function, loaded);
    if (result == 0 && kernel.launch.shared_bytes != 0)
      result = driver->cuKernelSetAttribute(kMaxDynamicShared, kernel.launch.shared_bytes, loaded, handle);
    if (result == 0) is_ready |= bit;
    return driver->check(result, "loading ", kernel.entry);
  });
}

normkiln_status CudaDevice::launch(const CudaKernel &kernel, Target gpu, std::array<unsigned, 3> grid,
                                   std::array<unsigned, 3> block, CUstream_st *stream, CudaArguments &arguments) const {
  const unsigned overlaps = can_overlap && row_of(gpu).overlaps ? 1 : 0, shared_bytes = kernel.launch.shared_bytes;
  LaunchAttribute overlap = {kMayOverlap, {1}};
  const LaunchConfig config = {grid, block, shared_bytes, stream, &overlap, overlaps};
  void *parameter = &arguments;
  const int result = driver->cuLaunchKernelEx(
      reinterpret_cast<const CUlaunchConfig_st *>(&config),
      reinterpret_cast<CUfunc_st *>(kernel.loaded->handles[place_in(*kernel.loaded, capability)]), &parameter, nullptr);
  return driver->check(result, "launching ", kernel.entry);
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

// The part of the CUDA driver API that the stand-in exports, with the names and numbers of cuda.h. Handles are plain
// pointers and enumerations plain integers, which is the same ABI.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#define STAND_IN_ERRORS(X)           \
  X(INVALID_VALUE, 1)                \
  X(OUT_OF_MEMORY, 2)                \
  X(NOT_INITIALIZED, 3)              \
  X(NO_DEVICE, 100)                  \
  X(INVALID_DEVICE, 101)             \
  X(INVALID_IMAGE, 200)              \
  X(INVALID_CONTEXT, 201)            \
  X(NO_BINARY_FOR_GPU, 209)          \
  X(INVALID_PTX, 218)                \
  X(UNSUPPORTED_PTX_VERSION, 222)    \
  X(JIT_COMPILATION_DISABLED, 223)   \
  X(INVALID_HANDLE, 400)             \
  X(ILLEGAL_STATE, 401)              \
  X(NOT_FOUND, 500)                  \
  X(ILLEGAL_ADDRESS, 700)            \
  X(LAUNCH_OUT_OF_RESOURCES, 701)    \
  X(MISALIGNED_ADDRESS, 716)         \
  X(LAUNCH_FAILED, 719)              \
  X(NOT_SUPPORTED, 801)              \
  X(STREAM_CAPTURE_UNSUPPORTED, 900) \
  X(STREAM_CAPTURE_INVALIDATED, 901) \
  X(STREAM_CAPTURE_IMPLICIT, 906)    \
  X(CAPTURED_EVENT, 907)             \
  X(STREAM_CAPTURE_WRONG_THREAD, 908)

namespace stand_in {

using CUresult = int;
using CUdevice = int;
using CUdeviceptr = uint64_t;
using CUcontext = void *;
using CUlibrary = void *;
using CUkernel = void *;
using CUfunction = void *;
using CUstream = void *;
using CUevent = void *;
using CUgraph = void *;
using CUgraphExec = void *;

constexpr CUresult CUDA_SUCCESS = 0;
#define STAND_IN_DEFINE(name, code) constexpr CUresult CUDA_ERROR_##name = code;
STAND_IN_ERRORS(STAND_IN_DEFINE)
#undef STAND_IN_DEFINE

constexpr int CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5;
constexpr int CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16;
constexpr int CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38;
constexpr int CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75;
constexpr int CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76;
constexpr int CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97;
constexpr int CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
constexpr int CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6;
constexpr int CU_JIT_ERROR_LOG_BUFFER = 5;
constexpr int CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6;
constexpr int CU_STREAM_CAPTURE_MODE_GLOBAL = 0;
constexpr int CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1;
constexpr int CU_STREAM_CAPTURE_MODE_RELAXED = 2;
constexpr unsigned CU_STREAM_DEFAULT = 0;
constexpr unsigned CU_STREAM_NON_BLOCKING = 1;
constexpr unsigned CU_EVENT_BLOCKING_SYNC = 1;
constexpr unsigned CU_EVENT_DISABLE_TIMING = 2;
constexpr uintptr_t CU_STREAM_LEGACY = 1;
constexpr uintptr_t CU_STREAM_PER_THREAD = 2;

struct CUlaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct CUlaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  CUstream stream;
  const CUlaunchAttribute *attributes;
  unsigned attribute_count;
};

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's
extern "C" {
CUresult cuInit(unsigned flags);
CUresult cuDriverGetVersion(int *version);
CUresult cuGetErrorName(CUresult error, const char **name);
// For the calling thread's latest failure, the whole story of it.
CUresult cuGetErrorString(CUresult error, const char **text);

CUresult cuDeviceGetCount(int *count);
CUresult cuDeviceGet(CUdevice *device, int ordinal);
CUresult cuDeviceGetName(char *name, int length, CUdevice device);
CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device);
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device);
CUresult cuCtxGetCurrent(CUcontext *context);
CUresult cuCtxGetDevice(CUdevice *device);
CUresult cuCtxSetCurrent(CUcontext context);
CUresult cuCtxPushCurrent_v2(CUcontext context);
CUresult cuCtxPopCurrent_v2(CUcontext *context);
CUresult cuCtxSynchronize();

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, int *jit_options, void **jit_values,
                           unsigned jit_count, int *library_options, void **library_values, unsigned library_count);
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name);
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel);
CUresult cuKernelSetAttribute(int attribute, int value, CUkernel kernel, CUdevice device);
// It takes a CUkernel in the place of a function too.
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra);

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes);
CUresult cuMemFree_v2(CUdeviceptr address);
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes);
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes);
CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream);
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream);

CUresult cuStreamCreate(CUstream *stream, unsigned flags);
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context);
CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *primary, void **green);
CUresult cuStreamDestroy_v2(CUstream stream);
CUresult cuStreamSynchronize(CUstream stream);
CUresult cuEventCreate(CUevent *event, unsigned flags);
CUresult cuEventRecord(CUevent event, CUstream stream);
CUresult cuEventSynchronize(CUevent event);
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);
CUresult cuEventDestroy_v2(CUevent event);

CUresult cuStreamBeginCapture_v2(CUstream stream, int mode);
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph);
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags);
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream);
CUresult cuGraphDestroy(CUgraph graph);
CUresult cuGraphExecDestroy(CUgraphExec executable);
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop

}  // namespace stand_in

// The CUDA driver, loaded on first use, so that neither the build nor a program without a GPU needs it.
#pragma once

#include "runtime/abi/cuda_kernel.h"

// cuda.h's handles, under its own names, so that a test can compare the declarations.
struct CUctx_st;
struct CUlib_st;
struct CUfunc_st;
struct CUstream_st;
struct CUgreenCtx_st;
struct CUlaunchConfig_st;

namespace normkiln::internal {

// Each function's name, and then its parameters, with `int` for an enum. Each returns a CUresult.
#define NORMKILN_CUDA_FUNCTIONS(X)                                                                    \
  X(cuInit, unsigned)                                                                                 \
  X(cuDriverGetVersion, int *)                                                                        \
  X(cuGetErrorString, int, const char **)                                                             \
  X(cuDeviceGetCount, int *)                                                                          \
  X(cuDeviceGet, int *, int)                                                                          \
  X(cuDeviceGetAttribute, int *, int, int)                                                            \
  X(cuDevicePrimaryCtxRetain, CUctx_st **, int)                                                       \
  X(cuCtxPushCurrent_v2, CUctx_st *)                                                                  \
  X(cuCtxPopCurrent_v2, CUctx_st **)                                                                  \
  X(cuCtxGetCurrent, CUctx_st **)                                                                     \
  X(cuCtxGetDevice, int *)                                                                            \
  X(cuStreamGetCtx, CUstream_st *, CUctx_st **)                                                       \
  X(cuLibraryLoadData, CUlib_st **, const void *, int *, void **, unsigned, int *, void **, unsigned) \
  X(cuLibraryGetKernel, CUkern_st **, CUlib_st *, const char *)                                       \
  X(cuKernelGetFunction, CUfunc_st **, CUkern_st *)                                                   \
  X(cuKernelSetAttribute, int, int, CUkern_st *, int)                                                 \
  X(cuLaunchKernelEx, const CUlaunchConfig_st *, CUfunc_st *, void **, void **)

// Each constant's name here and in cuda.h, and its value.
#define NORMKILN_CUDA_CONSTANTS(X)                                         \
  X(kCudaOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                         \
  X(kCudaLacksCompiler, CUDA_ERROR_JIT_COMPILER_NOT_FOUND, 221)            \
  X(kCudaMayNotCompile, CUDA_ERROR_JIT_COMPILATION_DISABLED, 223)          \
  X(kMaxGridX, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 5)                      \
  X(kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)        \
  X(kL2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                       \
  X(kMajorVersion, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)       \
  X(kMinorVersion, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)       \
  X(kMayOverlap, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6) \
  X(kMaxDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define NORMKILN_CUDA_CONSTANT(name, original, value) constexpr int name = value;
#define NORMKILN_CUDA_MEMBER(name, ...) int (*name)(__VA_ARGS__);
// NOLINTEND(bugprone-macro-parentheses)

NORMKILN_CUDA_CONSTANTS(NORMKILN_CUDA_CONSTANT)

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};
struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  CUstream_st *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
};

struct CudaDriver {
  void *library;
  int (*cuStreamGetCtx_v2)(CUstream_st *, CUctx_st **, CUgreenCtx_st **);  // null before CUDA 12.5
  NORMKILN_CUDA_FUNCTIONS(NORMKILN_CUDA_MEMBER)

  // Turns a CUresult into a status. The message says that `action` failed, and why.
  normkiln_status check(int result, const char *action, const char *object = "") const;
};

struct CudaDevice {
  const CudaDriver *driver;
  int handle;
  CUctx_st *context;  // the primary one, which is retained for good
  int index, capability, multiprocessors, most_blocks;
  bool can_overlap;  // its driver, in a graph too

  // Whether the stream is a default one of the thread's current context, and that context is on this device.
  bool is_current_default(CUstream_st *stream) const;

  // For these, a context of this device has to be current. A kernel is loaded before it is launched.
  normkiln_status check_stream(CUstream_st *stream) const;
  normkiln_status load(const CudaKernel &kernel, Target gpu) const;
  normkiln_status launch(const CudaKernel &kernel, Target gpu, std::array<unsigned, 3> grid,
                         std::array<unsigned, 3> block, CUstream_st *stream, CudaArguments &arguments) const;
};

normkiln_status open_cuda_device(const KernelTable &table, int index, const CudaDevice *&device);

}  // namespace normkiln::internal

// A CUDA device for checks and benchmarks. Like the library, it needs only the driver.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "runtime/cuda/driver.h"
#include "runtime/execute.h"
#include "tools/verify/arguments.h"

struct CUevent_st;
struct CUgraph_st;
struct CUgraphExec_st;

namespace normkiln::verify {

using namespace normkiln::internal;

// What is needed beside NORMKILN_CUDA_FUNCTIONS, in the same form.
#define NORMKILN_GPU_FUNCTIONS(X)                                                        \
  X(cuDeviceGetName, char *, int, int)                                                   \
  X(cuCtxSetCurrent, CUctx_st *)                                                         \
  X(cuMemAlloc_v2, unsigned long long *, size_t)                                         \
  X(cuMemFree_v2, unsigned long long)                                                    \
  X(cuMemcpyHtoD_v2, unsigned long long, const void *, size_t)                           \
  X(cuMemcpyDtoH_v2, void *, unsigned long long, size_t)                                 \
  X(cuMemcpyDtoDAsync_v2, unsigned long long, unsigned long long, size_t, CUstream_st *) \
  X(cuMemsetD8Async, unsigned long long, unsigned char, size_t, CUstream_st *)           \
  X(cuStreamCreate, CUstream_st **, unsigned)                                            \
  X(cuStreamDestroy_v2, CUstream_st *)                                                   \
  X(cuStreamBeginCapture_v2, CUstream_st *, int)                                         \
  X(cuStreamEndCapture, CUstream_st *, CUgraph_st **)                                    \
  X(cuGraphInstantiateWithFlags, CUgraphExec_st **, CUgraph_st *, unsigned long long)    \
  X(cuGraphLaunch, CUgraphExec_st *, CUstream_st *)                                      \
  X(cuGraphDestroy, CUgraph_st *)                                                        \
  X(cuGraphExecDestroy, CUgraphExec_st *)                                                \
  X(cuEventCreate, CUevent_st **, unsigned)                                              \
  X(cuEventRecord, CUevent_st *, CUstream_st *)                                          \
  X(cuEventSynchronize, CUevent_st *)                                                    \
  X(cuEventElapsedTime, float *, CUevent_st *, CUevent_st *)                             \
  X(cuEventDestroy_v2, CUevent_st *)

// Of the first GPU, such as 90; 0 without one.
int gpu_capability();

inline std::string ptx_of(const CudaKernel &kernel, Target gpu) {
  std::string text(kernel.ptx[index_of(gpu)].size(), '\0');
  kernel.ptx[index_of(gpu)].unpack_to(text.data());
  text.pop_back();
  return text;
}

// Making one makes its primary context current on this thread. Work goes on the null stream, unless it is timed.
struct Gpu {
  explicit Gpu(int index = 0);
  void check(int result, const char *action) const;

  NORMKILN_GPU_FUNCTIONS(NORMKILN_CUDA_MEMBER)
  int index;
  const CudaDevice *device = nullptr;
  std::string name;  // with its architecture
  int l2_bytes = 0;
};

// Every byte starts as 0xff, which is NaN in each dtype.
class DeviceMemory {
 public:
  DeviceMemory(const Gpu &gpu, size_t bytes);
  DeviceMemory(const DeviceMemory &) = delete;
  DeviceMemory &operator=(const DeviceMemory &) = delete;
  ~DeviceMemory();

  unsigned long long address() const { return address_; }
  size_t size() const { return size_; }
  void *pointer(size_t offset = 0) const;

 private:
  const Gpu &gpu_;
  unsigned long long address_ = 0;
  size_t size_;
};

// A valid call on host memory, copied to a device with its workspace. Tensors keep their strides, their overlaps and
// their alignment, and end where their allocation does. Several copies of them share the workspace.
class OnGpu {
 public:
  OnGpu(const Gpu &gpu, const Arguments &on_host, const Dispatch &dispatch, size_t copies = 1);

  void launch(size_t copy = 0, CUstream_st *stream = nullptr) const;
  // Waits, and copies the outputs back to the host.
  void download() const;

  Arguments args;
  normkiln_context context{};

 private:
  struct Region {
    std::byte *begin, *end;
    bool is_output;
    unsigned long long on_device;

    size_t stride() const { return (end - begin + 255) / 256 * 256; }  // from a copy to the next
  };

  const Gpu &gpu_;
  Dispatch dispatch_;
  std::vector<Region> regions_;
  std::array<size_t, kMostTensors> strides_{};
  std::deque<DeviceMemory> memory_;
};

}  // namespace normkiln::verify

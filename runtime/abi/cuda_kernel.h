// What the compiler and the runtime agree on about CUDA kernels.
//
// A block has the threads of a row in x, and its rows in y. The threads of a row take turns at
// its columns, one access each. A thread sums its columns in rising order, and then the threads' sums are added, so the
// order of a sum follows from the threads per row and the columns per access.
#pragma once

#include "runtime/abi/kernel.h"

namespace normkiln::internal {

constexpr int kWarp = 32;
constexpr int kVectorBytes = 16;
constexpr int kMostThreadsPerRow = 512;  // which leaves the general kernels 128 registers

constexpr int columns_per_access(const Conditions &kernel) {
  return kernel.access == Access::kVector ? kVectorBytes / size_of(kernel.dtype) : 1;
}

// A channels-first kernel has a thread in x for each of a warp's rows, and shares their columns among at most this many
// in y.
constexpr int kMostPixelSlices = 16;

// The kernel that adds up partial sums has a thread in x for each of a warp's columns, and this many in y.
constexpr int kTotalsSlices = 16;

// The rows or the columns of a tensor. Strides are in bytes.
struct CudaAxis {
  int64_t stride;  // of the outermost dimension
  int32_t first;   // the others are in CudaArguments::dimensions, innermost first
  int32_t count;
};

struct CudaDimension {
  int64_t size, stride;
};

struct CudaTensor {
  const void *data;
  normkiln_dtype dtype;    // 0: absent
  CudaAxis rows, columns;  // for the general kernels
  int64_t row_stride;      // for the others, a row is at row * row_stride + row / run * run_jump
  int64_t run_jump;
};

constexpr int kCudaDimensions = 240;

// A kernel's one parameter. Those that keep a row in registers end with their last tensor, which shortens their launch.
struct CudaArguments {
  void *sums;  // for each group, `parts` times a row of each summed tensor; null if none is wanted
  int64_t parts;
  int64_t first_group;      // the grid has one in each z
  int64_t first_row, rows;  // in a group
  uint64_t run_reciprocal;  // 2^64 / run, rounded up
  uint64_t inverse_width;   // in the compute dtype, at its start, as is each scalar
  std::array<uint64_t, kMostScalars> scalar;
  int32_t width;
  int32_t access_shift;  // a general kernel sums as if an access had 2 to this power columns
  int32_t accumulates;
  int32_t row_threads;  // and a channels-first one also as if a row had this many threads
  // A parameter has at most 4 KiB, so the dimensions take the room that the signature's tensors leave.
  union {
    std::array<CudaTensor, kMostTensors> tensors;
    std::array<CudaDimension, kCudaDimensions> dimensions;
  };
};
static_assert(sizeof(CudaArguments) <= 4096 && sizeof(CudaTensor) % sizeof(CudaDimension) == 0);

// The kernel that adds up partial sums has those as its first tensor, and in each y of its grid one of the next to
// write. A row of those is a row of the first, whose `parts` columns are where its partial sums start.

struct CudaLaunch {
  int32_t row_threads, rows;  // of a block; a general kernel takes any
  int32_t blocks_at_once;     // on a multiprocessor
  int32_t shared_bytes;       // the dynamic ones
};

struct CudaKernel {
  const char *entry;
  const char *ptx;
  void **loaded;  // where the runtime keeps the driver's handle
  CudaLaunch launch;
};

}  // namespace normkiln::internal

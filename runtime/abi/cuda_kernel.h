// What the compiler and the runtime agree on about CUDA kernels.
//
// A block has the threads of a row in x, and its rows in y. The threads of a row take turns at
// its columns, one access each. A thread sums its columns in rising order, and then the threads' sums are added, so the
// order of a sum follows from the threads per row and the columns per access.
#pragma once

#include "runtime/abi/kernel.h"

struct CUkern_st;

namespace normkiln::internal {

constexpr int kWarp = 32;
constexpr int kVectorBytes = 16;
constexpr int kMostThreadsPerRow = 512;  // which leaves the general kernels 128 registers

// More would not fit its registers, and would lose accuracy in one running sum.
constexpr int kMostColumnsPerThread = 64;

constexpr int columns_per_access(const Conditions &kernel) {
  return kernel.access == Access::kVector ? kVectorBytes / size_of(kernel.dtype) : 1;
}

// The fewest threads that hold a row: a power of two within a warp, or whole warps.
constexpr int64_t threads_for(int64_t width, int columns_per_thread) {
  const int64_t least = (width + columns_per_thread - 1) / columns_per_thread;
  return least < kWarp ? static_cast<int64_t>(std::bit_ceil<uint64_t>(least)) : (least + kWarp - 1) / kWarp * kWarp;
}

constexpr int64_t threads_for(int64_t width, const Conditions &kernel) {
  return std::max<int64_t>(threads_for(width, kernel.columns_per_thread), kernel.least_threads);
}

// Neighbours are reached by shuffles. So many threads hold a column's, if each has `adjacent` columns.
constexpr int threads_of_neighbours(Neighbours neighbours, int adjacent) {
  return std::max(neighbours.group_size / adjacent, 1) * (neighbours.halves ? 2 : 1);
}

// The columns that a thread has side by side in every kernel of an op with neighbours: a vector, if a warp then does.
constexpr int adjacent_columns(Neighbours neighbours, normkiln_dtype dtype) {
  return std::max(kVectorBytes / size_of(dtype), threads_of_neighbours(neighbours, 1) / kWarp);
}

// With halves on different threads, no pair or group may lie across the middle, unless it is the whole row.
constexpr bool fits_halves(Neighbours neighbours, int64_t width) {
  const int unit = neighbours.group_size != 0 ? neighbours.group_size : neighbours.pairs ? 2 : 1;
  return !neighbours.halves || width == neighbours.group_size || width / unit % 2 == 0;
}

// Otherwise the threads go over a row in tiles, once for each sweep.
constexpr bool holds_a_row(const Conditions &kernel, int row_threads) {
  return kernel.columns_per_thread == 0 || kernel.width.max <= int64_t{row_threads} * kernel.columns_per_thread;
}

// Of a tile, or of the widest row.
constexpr int columns_per_thread(const Conditions &kernel, int row_threads) {
  if (kernel.columns_per_thread != 0) return kernel.columns_per_thread;
  const int64_t per_access = columns_per_access(kernel);
  return static_cast<int>((kernel.width.max / per_access + row_threads - 1) / row_threads * per_access);
}

// The loss may be a plain sum, whose gradient is one value for all columns. Vector and scalar kernels take that too.
constexpr bool may_repeat_along_columns(const Signature &signature, int tensor) {
  return (signature.gradients & signature.elements).has(tensor);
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

// Rows may come in runs, and runs in longer runs, as they do with up to four leading dimensions in any order.
constexpr int kMostRuns = 3;

struct CudaTensor {
  const void *data;
  normkiln_dtype dtype;  // 0: absent
  union {
    int32_t repeats;       // along its columns
    int32_t group_stride;  // in bytes, of a tensor with a value for each group of columns
  };
  union {
    struct {
      CudaAxis rows, columns;
    } general;
    // A row is at row * stride, plus row / length * jump for each run. A column has its group in the place of the
    // first.
    struct {
      int64_t stride;
      std::array<int64_t, kMostRuns> jumps;
    } in_runs;
  };
};

constexpr int kCudaDimensions = 240;

// A kernel's one parameter. All but the general ones end with their last tensor, which shortens their launch.
struct CudaArguments {
  void *sums;  // for each group, `parts` times a row of each summed tensor; null if none is wanted
  int64_t parts;
  int64_t first_group;                              // the grid has one in each z
  int64_t first_row, rows;                          // in a group
  std::array<uint64_t, kMostRuns> run_reciprocals;  // 2^64 / length, rounded up; zeros come last
  uint64_t inverse_width;                           // in the compute dtype, at its start, as is each scalar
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

// The block for a width, of a kernel whose largest is `most`. A backward's rows share their partial sums, so it takes
// more of them at once.
constexpr CudaLaunch launch_for(const Conditions &kernel, const CudaLaunch &most, int64_t width) {
  if (kernel.columns_per_thread == 0 || !holds_a_row(kernel, most.row_threads)) return most;
  const auto threads = static_cast<int32_t>(threads_for(width, kernel));
  const int32_t block = most.row_threads * most.rows, at_once = block * most.blocks_at_once;
  const int32_t even_share = at_once / ((at_once + 255) / 256) / kWarp * kWarp;
  const int32_t wanted = kernel.pass == Pass::kBackward ? even_share : threads > kWarp ? threads : 128;
  const int32_t rows = std::max(std::min(wanted, block) / threads, 1);
  return {threads, rows, std::min(at_once / (threads * rows), 16), 0};
}

// From sm_90 on, a kernel may start before the one in front of it has ended, and then waits for it. The runtime turns
// that on in the PTX, by raising its target and uncommenting this line.
constexpr const char *kOverlapLine = "// griddepcontrol.wait; griddepcontrol.launch_dependents;";

constexpr int kMostDevices = 256;

// Where the runtime keeps what the driver has loaded. It starts as zeros.
struct LoadedKernel {
  std::array<CUkern_st *, 2> handles;  // without and with the overlap
  std::array<uint64_t, kMostDevices / 64> is_ready_on;
};

// PTX is kept packed, in a format so small that the runtime needs no library for it. A byte under 128 is itself.
// Any other repeats earlier text: its low bits count the bytes beyond the least, and the next two give their distance.
constexpr int kLeastRepeat = 4;

// `size` counts the zero at the end.
inline void unpack_ptx(const uint8_t *packed, char *text, size_t size) {
  for (const char *end = text + size; text < end; packed += *packed < 128 ? 1 : 3) {
    if (*packed < 128) *text++ = static_cast<char>(*packed);
    for (int i = *packed < 128 ? 0 : *packed - 128 + kLeastRepeat; i > 0; i--, text++)
      *text = text[-(packed[1] | packed[2] << 8)];
  }
}

struct CudaKernel {
  const char *entry;
  const uint8_t *packed_ptx;
  size_t ptx_size;
  LoadedKernel *loaded;
  CudaLaunch launch;
};

}  // namespace normkiln::internal

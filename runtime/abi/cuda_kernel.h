// What the compiler and the runtime agree on about CUDA kernels.
//
// A block has the threads of a row in x, and its rows in y. The threads of a row take turns at
// its columns, one access each. Each vector is summed by itself, a thread adds its accesses in rising order, and then
// the threads' sums are added. So the order of a sum follows from the threads per row and the columns per access of one
// kernel, the leader, which the width alone chooses. Any other kernel that takes a call adds in the leader's order.
#pragma once

#include "runtime/abi/kernel.h"
#include "runtime/abi/packed_text.h"

struct CUkern_st;

namespace normkiln::internal {

constexpr int kWarp = 32;
constexpr int kVectorBytes = 16;
constexpr int kMostThreadsPerRow = 512;  // which leaves the general kernels 128 registers

// A follower is a forward with a limit on its rows. It passes the sum of each vector through shared memory.
constexpr bool is_follower(const Conditions &kernel) { return kernel.rows.max != kAnyRows.max; }
constexpr int kMostThreadsOfFollower = 1024, kMostVectorsOfFollower = 2048;  // both in a block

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

// A tiled backward with sums over the rows is launched twice. Phase::kMeasure keeps Conditions::scratch_rows values for
// each row. In Phase::kWrite a block takes one tile of many rows, and so holds its sums in registers.
constexpr bool writes_apart(const Conditions &kernel) {
  return kernel.target == Target::kCuda && kernel.scratch_rows != 0;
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

// The kernel that adds up partial sums has so many threads in x, with a vector of columns each, and in y. So many of
// its blocks fit a multiprocessor, which leaves a thread 40 registers.
constexpr int kTotalsLanes = 8, kTotalsSlices = 32, kTotalsAtOnce = 6;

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
  void *kept;                                       // see writes_apart()
  int64_t first_group;                              // the grid has one in each z
  int64_t first_row, rows;                          // in a group
  std::array<uint64_t, kMostRuns> run_reciprocals;  // 2^64 / length, rounded up; zeros come last
  uint64_t inverse_width;                           // in the compute dtype, at its start, as is each scalar
  std::array<uint64_t, kMostScalars> scalar;
  int32_t width;
  int32_t access_shift;  // the leader's access has 2 to this power columns
  int32_t accumulates;
  int32_t row_threads;  // the leader's
  Phase phase;
  int32_t has_whole_vectors;  // each row of partial sums, for the kernel that adds them up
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

constexpr int kMostDevices = 256, kMostKindsOfDevice = 8;

// Where the runtime keeps what the driver has loaded. It starts as zeros.
struct LoadedKernel {
  std::array<CUkern_st *, kMostKindsOfDevice> handles;
  std::array<int16_t, kMostKindsOfDevice> capabilities;  // of the devices that each is for
  std::array<uint64_t, kMostDevices / 64> is_ready_on;
};

// The text is its start and then its end, with a zero. Most kernels differ between the GPUs only in their start.
struct Ptx {
  PackedText start, end;

  size_t size() const { return start.size + end.size; }
  void unpack_to(char *text) const { unpack(start, text), unpack(end, text + start.size); }
};

// Machine code from ptxas. It runs on devices of the same major version, from its own minor one on.
struct CudaBinary {
  const void *image;  // null ends a list
  int32_t capability;
  Target source;  // whose PTX it is
};

struct CudaKernel {
  const char *entry;
  std::array<Ptx, kGpus.size()> ptx;
  const CudaBinary *binaries;
  LoadedKernel *loaded;
  CudaLaunch launch;
};

}  // namespace normkiln::internal

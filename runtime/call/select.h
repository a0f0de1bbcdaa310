// Chooses kernels: the first of the family whose conditions hold takes as many rows as it can.
#pragma once

#include <span>

#include "runtime/abi/cuda_kernel.h"
#include "runtime/call/machine.h"

namespace normkiln::internal {

// About 10 microseconds of work, which is what waking a thread can cost.
constexpr int kLeastElementsPerTask = 1 << 16;

// Where kernels come from. The public functions use the library's table on this machine; checks can vary either.
struct Dispatch {
  const KernelTable *table;
  Machine machine;
  int least_elements_per_task = kLeastElementsPerTask;
  int most_backward_blocks = INT32_MAX;   // on CUDA
  const CudaKernel **launched = nullptr;  // likewise; is told which kernel took the rows

  // The best target that the machine runs and the table has this family for. The second says why there is none.
  bool find_target(Pass pass, normkiln_dtype dtype, const Form &form, Target &target) const {
    target = machine.best_target;
    if (!family(target, pass, dtype, form).empty()) [[likely]]
      return true;
    for (int i = static_cast<int>(machine.best_target) - 1; i >= 0; i--) {
      target = static_cast<Target>(i);
      if (machine.runs(target) && !family(target, pass, dtype, form).empty()) return true;
    }
    return false;
  }
  normkiln_status choose_target(const Signature &signature, normkiln_dtype dtype, const Form &form,
                                Target &target) const;

  std::span<const Kernel> family(Target target, Pass pass, normkiln_dtype dtype, const Form &form = {}) const {
    const int index = family_in_table(target, pass, dtype, form);
    return {table->kernels + table->family_start[index], table->kernels + table->family_start[index + 1]};
  }
};

// The bytes that a call moves for each element, which count against the size of the cache.
constexpr int64_t bytes_per_element(const Signature &signature, normkiln_dtype dtype, const Form &form) {
  int64_t bytes = 0;
  for (const int i : tensors_in_kernel(signature, dtype, form) & signature.elements)
    bytes += size_of(signature.tensors[i].dtype_in_kernel(dtype));
  return bytes;
}
constexpr bool exceeds_cache(const Machine &machine, const Signature &signature, normkiln_dtype dtype, const Form &form,
                             int64_t elements) {
  static_assert(kMostTensors * sizeof(double) <= 1 << 8);  // the first test spares a small call the loop
  return elements > machine.cache_bytes >> 8 &&
         elements * bytes_per_element(signature, dtype, form) > machine.cache_bytes;
}

constexpr int64_t kCannotStream = 1;

struct Request {
  int64_t width;
  int64_t rows;  // of the whole call
  bool exceeds_cache;
  Vendor vendor;
  int64_t address_bits;            // the addresses at which output rows start and end, or-ed together
  bool is_contiguous = false;      // each output's rows follow each other
  bool has_plain_columns = false;  // each lies in the op's dtype, or is absent and all zeros or ones
  bool splits_columns = false;
  bool has_columns_for_each_row = false;
};

// The request of a dense, aligned call. `pixels` is that of an image, if it is channels-first.
constexpr Request plain_request(const Machine &machine, const Signature &signature, normkiln_dtype dtype,
                                const Form &form, int64_t rows, int64_t width, int64_t pixels) {
  return {width,
          rows,
          exceeds_cache(machine, signature, dtype, form, rows * width),
          machine.vendor,
          (form.channels_first != 0 ? pixels : width) * size_of(dtype),
          form.channels_first == 0};
}

enum class Obstacle {
  kNone,
  kWidth,
  kRows,
  kFootprint,
  kVendor,
  kThreads,
  kAlignment,
  kGaps,
  kColumns,
  kStep,
  kVectors,
  kIdleLanes,
  kGpu,
  kOrder
};

inline Obstacle obstacle(const Conditions &kernel, const Request &request, int64_t rows_at_hand) {
  if (!kernel.width.contains(request.width)) return Obstacle::kWidth;
  if (kernel.row_multiple > rows_at_hand) return Obstacle::kStep;
  if (!kernel.rows.contains(request.rows)) return Obstacle::kRows;
  if (kernel.footprint == (request.exceeds_cache ? Footprint::kFitsCache : Footprint::kExceedsCache)) {
    return Obstacle::kFootprint;
  }
  if (kernel.vendor != Vendor::kAny && kernel.vendor != request.vendor) return Obstacle::kVendor;
  if (kernel.splits_columns != int16_t{request.splits_columns}) return Obstacle::kThreads;
  if (kernel.reads_in_place != 0 && !request.has_plain_columns) return Obstacle::kColumns;
  if (request.has_columns_for_each_row && !steps_through_columns(kernel)) return Obstacle::kStep;
  if (kernel.streams == kStaged && !request.is_contiguous) return Obstacle::kGaps;
  return kernel.streams != 0 && (request.address_bits & (kernel.streams - 1)) != 0 ? Obstacle::kAlignment
                                                                                   : Obstacle::kNone;
}

// The compiler ends every family in kernels that take any request that does not split columns. The exception is
// channels-first, where rows that find none are copied for a dense kernel.
inline const Kernel *select(std::span<const Kernel> family, const Request &request, int64_t rows_at_hand) {
  for (const Kernel &kernel : family) {
    if (obstacle(kernel.conditions, request, rows_at_hand) == Obstacle::kNone) return &kernel;
  }
  return nullptr;
}

// Columns are prepared once for a call, so its first kernel decides how. One that reads them in place takes any number
// of rows and any alignment, and so all of the call. Otherwise the request gives them up.
inline const Kernel *select_first(std::span<const Kernel> family, Request &request, int64_t rows) {
  const Kernel *first = select(family, request, rows);
  request.has_plain_columns = first != nullptr && first->conditions.reads_in_place != 0;
  return first;
}

inline Obstacle cuda_obstacle(const Conditions &kernel, int64_t width, Target gpu = Target::kCuda) {
  if (!has_gpu(kernel.gpus, gpu)) return Obstacle::kGpu;
  if (!kernel.width.contains(width)) return Obstacle::kWidth;
  if (width % (columns_per_access(kernel) << kernel.halves) != 0) return Obstacle::kVectors;
  if (kernel.max_idle_percent == 100) return Obstacle::kNone;
  const int64_t held = threads_for(width, kernel) * kernel.columns_per_thread;
  return 100 * (held - width) > kernel.max_idle_percent * held ? Obstacle::kIdleLanes : Obstacle::kNone;
}

// The leader, which fixes the order of a row's sums. The general kernel is the last, and also takes a width of 0.
inline const Kernel &select_cuda(std::span<const Kernel> family, int64_t width, Target gpu = kGpus.back()) {
  const Kernel *kernel = family.data();
  while (kernel != &family.back() &&
         (is_follower(kernel->conditions) || cuda_obstacle(kernel->conditions, width, gpu) != Obstacle::kNone))
    kernel++;
  return *kernel;
}

// The first threads of a follower act as those of the leader.
inline bool can_follow(const Kernel &follower, const Kernel &leader, int64_t width) {
  const auto threads = [&](const Kernel &k) { return launch_for(k.conditions, k.cuda->launch, width).row_threads; };
  return is_follower(follower.conditions) && leader.conditions.access == Access::kVector &&
         holds_a_row(leader.conditions, leader.cuda->launch.row_threads) && threads(follower) >= threads(leader);
}

inline Obstacle cuda_obstacle(const Kernel &kernel, const Kernel &leader, int64_t width, int64_t rows, Target gpu) {
  if (const Obstacle own = cuda_obstacle(kernel.conditions, width, gpu); own != Obstacle::kNone) return own;
  if (!kernel.conditions.rows.contains(rows)) return Obstacle::kRows;
  return &kernel == &leader || can_follow(kernel, leader, width) ? Obstacle::kNone : Obstacle::kOrder;
}

// The leader also takes the rows that no follower does.
inline const Kernel &select_for_rows(std::span<const Kernel> family, const Kernel &leader, int64_t width, int64_t rows,
                                     Target gpu) {
  for (const Kernel &kernel : family) {
    if (cuda_obstacle(kernel, leader, width, rows, gpu) == Obstacle::kNone) return kernel;
  }
  return family[&leader - family.data()];
}

inline int64_t rows_taken(const Kernel &kernel, int64_t rows) {
  return rows & -int64_t{kernel.conditions.row_multiple};
}

}  // namespace normkiln::internal

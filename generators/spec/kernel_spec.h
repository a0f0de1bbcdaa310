// One kernel to compile: the calls that it takes, and how its loops are arranged.
#pragma once

#include <algorithm>
#include <string>

#include "generators/spec/op.h"
#include "runtime/abi/cuda_kernel.h"

namespace normkiln::compiler {

using namespace normkiln::internal;

enum class Prefetch { kNone, kL1, kL2 };

// The CPU's knobs that Conditions does not hold. docs/schedules.md describes each. None changes a result's bits.
struct Schedule {
  int sum_rows = 1;
  int sum_sweeps = 1;
  int write_rows = 1;
  int unroll = 1;
  bool sums_ahead = false;
  Prefetch prefetch = Prefetch::kNone;
  int prefetch_rows = 0;
  int prefetch_bytes = 0;
  int prefetch_early = 0;
  bool prefetch_output = false;
  bool whole_steps = false;
};

// The knobs of a vector or scalar CUDA kernel.
struct CudaSchedule {
  int threads_per_row = 0;
  int rows_per_block = 0;
  int blocks_per_sm = 0;
  int shared_sums = 0;
  bool prefetch = false;
  bool releases_early = false;
};

constexpr int kMostResidentWidth = kMostThreadsPerRow * kMostColumnsPerThread;

struct KernelSpec {
  std::string name;
  std::string file;   // the schedule file, as the user named it
  std::string entry;  // the place in it
  Conditions conditions;
  Schedule schedule;
  CudaSchedule cuda;
};

// The file of a kernel's PTX for one of kGpus.
inline std::string ptx_path(const std::string &stem, Target gpu) {
  return stem + (gpu == kGpus.front() ? "" : std::string(".") + name_of(gpu)) + ".ptx";
}

// Whether its op takes any of its widths.
inline bool has_a_width(const Conditions &c) {
  return (c.width.max & -int64_t{signature_of(c).neighbours.width_multiple()}) >= c.width.min;
}

// Whether it takes only whole steps, whatever its schedule says.
inline bool needs_whole_steps(const Conditions &c) { return c.form.channels_first != 0 || c.splits_columns != 0; }

inline bool takes_shorter_step(const Conditions &c) { return c.row_multiple < c.step; }

inline int columns_per_thread(const KernelSpec &spec) {
  return internal::columns_per_thread(spec.conditions, spec.cuda.threads_per_row);
}

// Of each thread's sums over the rows, how many are in shared memory: those of dweight first, as far as they fit.
inline int shared_sums_per_thread(const KernelSpec &spec) {
  constexpr int kMostSharedBytes = 96 << 10;  // sm_86, sm_89 and sm_120 give a block 99 KiB
  if (spec.cuda.shared_sums == 0) return 0;
  return std::min(spec.cuda.shared_sums * columns_per_thread(spec),
                  kMostSharedBytes / spec.cuda.threads_per_row / 32 * 8);
}

// The registers that a thread's columns take: of the element inputs but the extras, and of the sums over the rows.
inline int registers_of_rows(const KernelSpec &spec) {
  const Conditions &c = spec.conditions;
  const Signature &signature = signature_of(c);
  int bytes = 4 * signature.summed.size();
  for (const int i : (signature.inputs & signature.elements & signature.used_in[c.dtype - 1]) - signature.extras)
    bytes += c.access == Access::kScalar ? 4 : size_of(signature.tensors[i].dtype_in_kernel(c.dtype));
  return bytes * columns_per_thread(spec) / 4;
}

inline CudaLaunch launch_of(const KernelSpec &spec) {
  const CudaSchedule &s = spec.cuda;
  return {s.threads_per_row, s.rows_per_block, s.blocks_per_sm, 4 * s.threads_per_row * shared_sums_per_thread(spec)};
}

}  // namespace normkiln::compiler

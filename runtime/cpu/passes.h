// The two passes over a call that has elements. Each plans its scratch memory, and then runs without failing.
#pragma once

#include "runtime/cpu/columns.h"
#include "runtime/cpu/row_runner.h"

namespace normkiln::internal {

class Forward {
 public:
  Forward(const Call &call, const RowRunner &rows);
  size_t scratch_bytes() const { return scratch_bytes_; }
  void run(std::byte *scratch) const;

 private:
  const Call &call_;
  const RowRunner &rows_;
  Columns columns_;
  int32_t tasks_;
  size_t weight_, bias_, task_scratch_, scratch_bytes_;
};

// dweight and dbias are summed over chunks of rows, which depend on the shape alone, and the chunks are added
// in order, in f64. Threads work on a wave of chunks at a time, so their number changes neither bits nor the bound on
// scratch memory.
class Backward {
 public:
  Backward(const Call &call, const RowRunner &rows);
  size_t scratch_bytes() const { return scratch_bytes_; }
  void run(std::byte *scratch) const;

 private:
  [[gnu::noinline]] void plan_chunks();
  [[gnu::noinline]] void run_chunks(std::byte *scratch) const;
  std::byte *sums_of(int64_t chunk_in_wave, int gradient, std::byte *scratch) const;
  void run_wave(const void *weight, int64_t first_chunk, int64_t chunks, std::byte *scratch) const;

  const Call &call_;
  const RowRunner &rows_;
  Columns columns_;
  size_t scratch_bytes_ = 0;
  bool sums_in_place_;  // one chunk that needs no scratch; the members below are not set

  int64_t chunk_rows_, chunks_, wave_chunks_;
  int32_t tasks_;
  size_t sums_stride_, weight_, sums_, totals_, finishing_, task_scratch_;
};

// For a call without elements: a sum over no rows is zero, and the statistics of no columns are NaN.
[[gnu::noinline]] void fill_empty_outputs(const Call &call);

}  // namespace normkiln::internal

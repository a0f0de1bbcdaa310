// A call on the CPU. It plans its scratch memory, and then runs without failing.
#pragma once

#include "runtime/call/scratch.h"
#include "runtime/cpu/columns.h"
#include "runtime/cpu/row_runner.h"

namespace normkiln::internal {

[[gnu::noinline]] int64_t rows_per_chunk(int64_t rows, int64_t width);

// Summed tensors are summed over chunks of rows, which depend on the shape alone, and the chunks are added in order, in
// f64. Threads work on a wave of chunks at a time, so their number changes neither bits nor the bound on scratch
// memory.
class CpuCall {
 public:
  explicit CpuCall(const Call &call) : call_(call) {}

  normkiln_status plan(const Dispatch &dispatch);
  size_t workspace_bytes() const { return workspace_for(scratch_bytes_); }
  void run(std::byte *scratch) const;

 private:
  void plan_chunks(ScratchLayout &layout);
  void fill_empty_outputs() const;
  void run_parts(const KernelArguments &shared, std::byte *scratch) const;
  void run_chunks(const KernelArguments &shared, std::byte *scratch) const;
  void run_rows(KernelArguments &arguments, int32_t task, int64_t begin, int64_t end, std::byte *scratch) const;
  std::byte *sums_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const;

  const Call &call_;
  RowRunner rows_;
  Columns columns_;
  int32_t tasks_;
  size_t task_scratch_, scratch_bytes_;
  std::array<size_t, kMostTensors> offsets_;  // in the scratch: of a column as kernels read it, or of a tensor's totals

  // These are set only if something is summed.
  int64_t chunks_, chunk_rows_, wave_chunks_;
  bool has_totals_;  // two chunks need none, since one addition rounds the same without them
  size_t sums_, sums_stride_, finishing_;
};

}  // namespace normkiln::internal

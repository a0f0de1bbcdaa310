// A call on the CPU. It plans its scratch memory, and then runs without failing.
#pragma once

#include "runtime/call/scratch.h"
#include "runtime/cpu/columns.h"
#include "runtime/cpu/row_runner.h"
#include "runtime/cpu/tasks.h"

namespace normkiln::internal {

// Each group's rows are cut into chunks, which threads share. Where tensors are summed, the chunks depend on the shape
// alone, and are added in order, in f64. Threads then work on a wave of chunks at a time, so their number changes
// neither bits nor the bound on scratch memory. Threads that would find no chunk share the columns of one.
class CpuCall {
 public:
  explicit CpuCall(const Call &call) : call_(call), signature_(*call.signature) {}

  normkiln_status plan(const Dispatch &dispatch);
  size_t scratch_bytes() const { return scratch_bytes_; }
  void run(std::byte *scratch) const;

 private:
  bool has_sums() const { return !(signature_.summed | call_.shared_row_outputs()).empty(); }
  void plan_sums(ScratchLayout &layout);
  void pass_column(int tensor, int64_t group, KernelArguments &arguments, std::byte *scratch) const;
  int64_t group_of(int64_t chunk) const;
  Range rows_of(int64_t chunk) const;
  Range columns_of(int64_t slice) const;
  void measure_rows(const KernelArguments &shared, std::byte *scratch) const;
  void run_chunk(KernelArguments &arguments, int32_t task, int64_t chunk, std::byte *scratch,
                 int64_t first_column = 0) const;
  void add_wave(int tensor, int64_t first, int64_t chunks, std::byte *scratch) const;
  void finish_sums(int tensor, std::byte *scratch) const;
  void run_and_sum(const KernelArguments &shared, std::byte *scratch) const;
  std::byte *sums_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const;
  std::byte *values_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const;
  [[gnu::noinline]] void add_values(int tensor, int64_t chunk, const std::byte *values, std::byte *scratch) const;
  double *totals_of(int tensor, int64_t distinct_row, std::byte *scratch) const;
  void fill_empty_outputs() const;

  const Call &call_;
  const Signature &signature_;
  RowRunner rows_;
  Columns columns_;
  bool rounds_bf16_;
  int32_t tasks_, kept_per_row_;
  Parts parts_;
  int64_t group_rows_;
  size_t kept_, first_task_, task_bytes_, scratch_bytes_;
  // In the scratch: of a column as kernels read it, or of a tensor's totals. For a column that broadcasts, in that of a
  // task.
  std::array<size_t, kMostTensors> offsets_;

  // These are set only if something is summed.
  int64_t wave_chunks_;
  bool has_totals_;         // two chunks need none, since one addition rounds the same without them
  TensorSet of_one_chunk_;  // each row of these is finished with its chunk, as a rotation's tables are
  size_t sums_, values_, sums_stride_, finishing_;
};

}  // namespace normkiln::internal

#include "runtime/cpu/passes.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/call/error.h"
#include "runtime/cpu/tasks.h"

namespace normkiln::internal {
namespace {

constexpr int64_t kPartsPerTask = 8;
constexpr int64_t kShortestChunk = 16;
constexpr int64_t kWaveBytesPerTask = 256 << 10;

int64_t divide_up(int64_t count, int64_t power_of_two) {
  return (count + power_of_two - 1) >> std::countr_zero(static_cast<uint64_t>(power_of_two));
}

}  // namespace

// Longer chunks would lose accuracy, and shorter ones time. Few wide rows get short ones, so that threads can share
// them.
int64_t rows_per_chunk(int64_t all, int64_t width) {
  int64_t rows = 128;
  while (rows > kMaxRowsPerStep && all < 4 * rows && rows * width > 2 * kLeastElementsPerTask) rows /= 2;
  const bool is_halved = all <= rows && all > kShortestChunk && all * width >= 2 * kLeastElementsPerTask;
  return is_halved ? static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(all - 1))) : rows;
}

normkiln_status CpuCall::plan(const Dispatch &dispatch) {
  const Signature &signature = *call_.signature;
  const Matrix &x = call_.first();
  scratch_bytes_ = 0;
  if (x.last == 0) return NORMKILN_OK;
  NORMKILN_TRY(rows_.plan(call_, dispatch));
  columns_ = Columns(x.dtype, x.width, rows_.support());
  ScratchLayout layout;
  for (const int i : signature.columns & signature.inputs)
    offsets_[i] = layout.add(columns_.scratch_to_prepare(call_.tensors[i]));
  tasks_ = count_tasks(call_, x.rows);
  if (!signature.summed.empty()) plan_chunks(layout);
  task_scratch_ = layout.size();
  scratch_bytes_ = task_scratch_ + (tasks_ * rows_.scratch_bytes());
  return NORMKILN_OK;
}

void CpuCall::plan_chunks(ScratchLayout &layout) {
  const TensorSet summed = call_.signature->summed;
  chunk_rows_ = rows_per_chunk(call_.first().rows, call_.first().width);
  chunks_ = divide_up(call_.first().rows, chunk_rows_);
  has_totals_ = chunks_ > 2;
  tasks_ = count_tasks(call_, chunks_);
  ScratchLayout one_sum;
  one_sum.add(columns_.bytes());
  sums_stride_ = one_sum.size();
  const auto chunk_bytes = static_cast<int64_t>(summed.size() * sums_stride_);
  wave_chunks_ = has_totals_ ? 1 : chunks_;
  if (tasks_ > 1) wave_chunks_ = std::min(chunks_, tasks_ * std::max<int64_t>(1, kWaveBytesPerTask / chunk_bytes));

  sums_ = layout.add(wave_chunks_ * chunk_bytes);
  int64_t finishing_bytes = 0;
  for (const int i : summed &call_.present) {
    offsets_[i] = layout.add(has_totals_ ? columns_.slots() * int64_t{sizeof(double)} : 0);
    finishing_bytes = std::max(finishing_bytes, Columns::scratch_to_finish(call_.tensors[i]));
  }
  finishing_ = layout.add(finishing_bytes);
}

void CpuCall::run(std::byte *scratch) const {
  const Signature &signature = *call_.signature;
  if (call_.first().last == 0) return fill_empty_outputs();
  KernelArguments arguments;
  arguments.width = static_cast<int32_t>(call_.first().width);
  for (size_t i = 0; i < signature.scalars.size(); i++) arguments.scalar[i] = call_.scalars[i];
  for (const int i : signature.columns & signature.inputs)
    arguments.data[i] = columns_.prepare(call_.tensors[i], signature.tensors[i].if_absent, scratch + offsets_[i]);
  if (!signature.summed.empty()) return run_chunks(arguments, scratch);
  tasks_ > 1 ? run_parts(arguments, scratch) : run_rows(arguments, 0, 0, call_.first().rows, scratch);
}

void CpuCall::run_rows(KernelArguments &arguments, int32_t task, int64_t begin, int64_t end, std::byte *scratch) const {
  rows_.run(arguments, begin, std::min(end, call_.first().rows),
            scratch + task_scratch_ + (task * rows_.scratch_bytes()));
}

void CpuCall::run_parts(const KernelArguments &shared, std::byte *scratch) const {
  // A power of two is whole steps for any kernel whose step it can hold.
  const int64_t rows = call_.first().rows, share = rows / tasks_,
                wanted = std::max(share / kPartsPerTask, std::min<int64_t>(share / 2, kMostPixelsPerStep));
  const auto part_rows = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(wanted, 1))));
  share_parts(call_.context, tasks_, divide_up(rows, part_rows), [&](int32_t task, int64_t part) {
    KernelArguments arguments = shared;
    run_rows(arguments, task, part * part_rows, (part + 1) * part_rows, scratch);
  });
}

std::byte *CpuCall::sums_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const {
  const TensorSet summed = call_.signature->summed;
  return scratch + sums_ + (((summed.size() * chunk_in_wave) + tensor - *summed) * sums_stride_);
}

void CpuCall::run_chunks(const KernelArguments &shared, std::byte *scratch) const {
  const TensorSet summed = call_.signature->summed, wanted = summed & call_.present;
  const auto totals_of = [&](int i) { return reinterpret_cast<double *>(scratch + offsets_[i]); };
  for (const int i : has_totals_ ? wanted : TensorSet()) std::fill_n(totals_of(i), columns_.slots(), 0.0);

  for (int64_t first = 0; first < chunks_; first += wave_chunks_) {
    const int64_t chunks = std::min(wave_chunks_, chunks_ - first);
    const auto tasks = static_cast<int32_t>(std::min<int64_t>(tasks_, chunks));
    share_parts(call_.context, tasks, chunks, [&](int32_t task, int64_t chunk) {
      KernelArguments arguments = shared;
      for (const int i : summed) arguments.data[i] = std::memset(sums_of(i, chunk, scratch), 0, columns_.bytes());
      run_rows(arguments, task, (first + chunk) * chunk_rows_, (first + chunk + 1) * chunk_rows_, scratch);
    });
    for (const int i : wanted) {
      for (int64_t chunk = 0; chunk < chunks; chunk++) {
        if (has_totals_) {
          columns_.add_to_totals(sums_of(i, chunk, scratch), totals_of(i));
        } else if (chunk > 0) {
          columns_.add(sums_of(i, chunk, scratch), sums_of(i, 0, scratch));
        }
      }
    }
  }
  for (const int i : wanted) {
    if (has_totals_) columns_.round_totals(totals_of(i), sums_of(i, 0, scratch));
    columns_.finish(sums_of(i, 0, scratch), call_.tensors[i], scratch + finishing_);
  }
}

// A sum over no rows is zero, and the values of a row of no columns are NaN.
void CpuCall::fill_empty_outputs() const {
  for (const int i : call_.signature->outputs() & call_.present) {
    const Matrix &m = call_.tensors[i];
    const uint64_t nan = m.dtype == NORMKILN_F64 ? std::bit_cast<uint64_t>(double{NAN}) : std::bit_cast<uint32_t>(NAN);
    const uint64_t bits = call_.signature->summed.has(i) ? 0 : nan;
    for (int64_t at = 0; at < m.rows * m.width; at++) {
      const int64_t offset = m.strides == nullptr ? at : m.offset(0, m.rank, at);
      std::memcpy(m.data + (offset * m.element_size), &bits, m.element_size);
    }
  }
}

}  // namespace normkiln::internal

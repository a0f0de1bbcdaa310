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

constexpr int64_t kInterleavedRows = 64;

int64_t divide_up(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

template <typename T>
void add_shared_rows(const T *values, const Matrix &m) {
  const int64_t distinct = m.distinct_rows();
  for (int64_t row = 0; row < distinct; row++) {
    double total = 0;
    for (int64_t nth = 0; nth < m.rows / distinct; nth++) total += values[m.repeat_of(row, nth)];
    *reinterpret_cast<T *>(m.row_address(m.repeat_of(row, 0))) = static_cast<T>(total);
  }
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
  const Matrix &x = call_.first();
  scratch_bytes_ = 0;
  if (x.last == 0) return NORMKILN_OK;
  NORMKILN_TRY(rows_.plan(call_, dispatch));
  columns_ = Columns(x.dtype, x.width, rows_.support());
  ScratchLayout layout, of_task;
  of_task.add(rows_.scratch_bytes());
  for (const int i : signature_.columns & signature_.inputs & call_.used())
    offsets_[i] = (call_.broadcast.has(i) ? of_task : layout).add(columns_.scratch_to_prepare(call_.tensors[i]));
  for (const int i : call_.shared_row_outputs()) offsets_[i] = layout.add(x.rows * call_.tensors[i].element_size);

  chunk_rows_ = signature_.summed.empty() ? rows_per_share() : rows_per_chunk(call_.group_rows(), x.width);
  chunks_in_group_ = divide_up(call_.group_rows(), chunk_rows_);
  chunks_ = call_.groups * chunks_in_group_;
  tasks_ = count_tasks(call_, chunks_);
  if (!signature_.summed.empty()) plan_sums(layout);
  first_task_ = layout.size();
  task_bytes_ = of_task.size();
  scratch_bytes_ = first_task_ + (tasks_ * task_bytes_);
  return NORMKILN_OK;
}

// Groups that share cache lines and pages take turns. A power of two is whole steps for any kernel whose step it holds.
int64_t CpuCall::rows_per_share() const {
  const int64_t rows = call_.first().rows, share = rows / count_tasks(call_, rows);
  if (call_.groups_interleave) return kInterleavedRows;
  if (share == rows) return rows;
  const int64_t wanted = std::max(share / kPartsPerTask, std::min<int64_t>(share / 2, kMostPixelsPerStep));
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(wanted, 1))));
}

void CpuCall::plan_sums(ScratchLayout &layout) {
  has_totals_ = chunks_ > 2 || call_.groups > 1 || call_.accumulates;
  ScratchLayout one_sum;
  one_sum.add(columns_.bytes());
  sums_stride_ = one_sum.size();
  const auto chunk_bytes = static_cast<int64_t>(signature_.summed.size() * sums_stride_);
  wave_chunks_ = has_totals_ ? 1 : chunks_;
  if (tasks_ > 1) wave_chunks_ = std::min(chunks_, tasks_ * std::max<int64_t>(1, kWaveBytesPerTask / chunk_bytes));

  sums_ = layout.add(wave_chunks_ * chunk_bytes);
  int64_t finishing_bytes = 0;
  for (const int i : signature_.summed & call_.present) {
    const Matrix &m = call_.tensors[i];
    offsets_[i] = layout.add(has_totals_ ? m.distinct_rows() * columns_.slots() * int64_t{sizeof(double)} : 0);
    finishing_bytes =
        std::max(finishing_bytes, Columns::scratch_to_finish(m) + (call_.accumulates ? columns_.bytes() : 0));
  }
  finishing_ = layout.add(finishing_bytes);
}

void CpuCall::run(std::byte *scratch) const {
  if (call_.first().last == 0) return fill_empty_outputs();
  KernelArguments arguments = {0, static_cast<int32_t>(call_.first().width), call_.scalars, {}, {}};
  for (const int i : (signature_.columns & signature_.inputs & call_.used()) - call_.broadcast)
    arguments.data[i] = columns_.prepare(call_.tensors[i], 0, signature_.tensors[i].if_absent, scratch + offsets_[i]);
  for (const int i : call_.shared_row_outputs()) arguments.data[i] = scratch + offsets_[i];
  if (signature_.summed.empty()) {
    share_parts(call_.context, tasks_, chunks_,
                [&](int32_t task, int64_t chunk) { run_chunk(arguments, task, chunk, scratch); });
  } else {
    run_and_sum(arguments, scratch);
  }
  for (const int i : call_.shared_row_outputs()) {
    const Matrix &m = call_.tensors[i];
    m.dtype == NORMKILN_F64 ? add_shared_rows(static_cast<double *>(arguments.data[i]), m)
                            : add_shared_rows(static_cast<float *>(arguments.data[i]), m);
  }
}

int64_t CpuCall::group_of(int64_t chunk) const {
  return call_.groups_interleave ? chunk % call_.groups : chunk / chunks_in_group_;
}

void CpuCall::run_chunk(KernelArguments arguments, int32_t task, int64_t chunk, std::byte *scratch) const {
  scratch += first_task_ + (task * task_bytes_);
  const int64_t group = group_of(chunk), rows = call_.group_rows();
  const int64_t begin = (call_.groups_interleave ? chunk / call_.groups : chunk % chunks_in_group_) * chunk_rows_;
  for (const int i : signature_.columns & signature_.inputs & call_.broadcast)
    arguments.data[i] = columns_.prepare(call_.tensors[i], group, 0, scratch + offsets_[i]);
  rows_.run(arguments, (group * rows) + begin, (group * rows) + std::min(begin + chunk_rows_, rows), scratch);
}

std::byte *CpuCall::sums_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const {
  return scratch + sums_ + (((signature_.summed.size() * chunk_in_wave) + tensor - *signature_.summed) * sums_stride_);
}

double *CpuCall::totals_of(int tensor, int64_t distinct_row, std::byte *scratch) const {
  return reinterpret_cast<double *>(scratch + offsets_[tensor]) + (distinct_row * columns_.slots());
}

void CpuCall::run_and_sum(const KernelArguments &shared, std::byte *scratch) const {
  const TensorSet wanted = signature_.summed & call_.present;
  for (const int i : has_totals_ ? wanted : TensorSet())
    std::fill_n(totals_of(i, 0, scratch), call_.tensors[i].distinct_rows() * columns_.slots(), 0.0);

  for (int64_t first = 0; first < chunks_; first += wave_chunks_) {
    const int64_t chunks = std::min(wave_chunks_, chunks_ - first);
    const auto tasks = static_cast<int32_t>(std::min<int64_t>(tasks_, chunks));
    share_parts(call_.context, tasks, chunks, [&](int32_t task, int64_t chunk) {
      KernelArguments arguments = shared;
      for (const int i : signature_.summed)
        arguments.data[i] = std::memset(sums_of(i, chunk, scratch), 0, columns_.bytes());
      run_chunk(arguments, task, first + chunk, scratch);
    });
    for (const int i : wanted) {
      for (int64_t chunk = 0; chunk < chunks; chunk++) {
        if (has_totals_) {
          columns_.add_to_totals(sums_of(i, chunk, scratch),
                                 totals_of(i, call_.tensors[i].distinct_row(group_of(first + chunk)), scratch));
        } else if (chunk > 0) {
          columns_.add(sums_of(i, chunk, scratch), sums_of(i, 0, scratch));
        }
      }
    }
  }
  for (const int i : wanted) {
    const Matrix &m = call_.tensors[i];
    for (int64_t row = 0; row < m.distinct_rows(); row++) {
      double *totals = totals_of(i, row, scratch);
      if (call_.accumulates) columns_.add_to_totals(columns_.resume(m, m.repeat_of(row, 0), scratch + finishing_), totals);
      if (has_totals_) columns_.round_totals(totals, sums_of(i, 0, scratch));
      columns_.finish(sums_of(i, 0, scratch), m, m.repeat_of(row, 0), scratch + finishing_);
    }
  }
}

// A gradient is a sum of nothing, and the values of a row of no columns are NaN.
void CpuCall::fill_empty_outputs() const {
  for (const int i : (call_.accumulates ? signature_.written : signature_.outputs()) & call_.present) {
    const Matrix &m = call_.tensors[i];
    const uint64_t nan = m.dtype == NORMKILN_F64 ? std::bit_cast<uint64_t>(double{NAN}) : std::bit_cast<uint32_t>(NAN);
    const uint64_t bits = signature_.pass == Pass::kBackward ? 0 : nan;
    for (int64_t at = 0; at < m.rows * m.width; at++) {
      const int64_t offset = m.strides == nullptr ? at : m.offset(0, m.rank, at);
      std::memcpy(m.data + (offset * m.element_size), &bits, m.element_size);
    }
  }
}

}  // namespace normkiln::internal

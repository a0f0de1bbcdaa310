#include "runtime/cpu/passes.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

constexpr int64_t kWaveBytesPerTask = 256 << 10;

}  // namespace

normkiln_status CpuCall::plan(const Dispatch &dispatch) {
  const Matrix &x = call_.first();
  scratch_bytes_ = 0;
  if (x.last == 0) return NORMKILN_OK;
  NORMKILN_TRY(rows_.plan(call_, dispatch));
  columns_ = Columns(x.dtype, x.width, rows_.support());
  ScratchLayout layout, of_task;
  of_task.add(rows_.scratch_bytes());
  for (const int i : rows_.reads_in_place() ? TensorSet() : signature_.columns & signature_.inputs & call_.used())
    offsets_[i] = (call_.broadcast.has(i) ? of_task : layout).add(columns_.scratch_to_prepare(call_.tensors[i]));

  parts_ = cut_into_parts({x.rows, x.width, call_.groups, call_.groups_interleave, has_sums(), call_.broadcast.empty()},
                          call_.context.threads, dispatch);
  kept_per_row_ = parts_.slices > 1 ? rows_.split_columns() : 0;
  kept_ = layout.add(x.rows * kept_per_row_ * size_of(compute_dtype(x.dtype)));
  if (kept_per_row_ == 0) parts_.slices = 1;
  tasks_ = parts_.tasks();
  group_rows_ = call_.groups == 1 ? x.rows : call_.group_rows();
  rounds_bf16_ = dispatch.machine.rounds_bf16;
  if (has_sums()) plan_sums(layout);
  first_task_ = layout.size();
  task_bytes_ = of_task.size();
  scratch_bytes_ = first_task_ + (tasks_ * task_bytes_);
  return NORMKILN_OK;
}

void CpuCall::plan_sums(ScratchLayout &layout) {
  has_totals_ = parts_.chunks > 2 || call_.groups > 1 || call_.accumulates;
  ScratchLayout one_sum;
  one_sum.add(columns_.bytes());
  sums_stride_ = one_sum.size();
  const int64_t values_bytes = call_.shared_row_outputs().size() * kLongestChunk * int64_t{sizeof(double)};
  const auto sums_bytes = static_cast<int64_t>(signature_.summed.size() * sums_stride_),
             chunk_bytes = sums_bytes + values_bytes;
  wave_chunks_ = has_totals_ ? 1 : parts_.chunks;
  if (tasks_ > 1)
    wave_chunks_ = std::min(parts_.chunks, tasks_ * std::max<int64_t>(1, kWaveBytesPerTask / chunk_bytes));

  sums_ = layout.add(wave_chunks_ * sums_bytes);
  values_ = layout.add(wave_chunks_ * values_bytes);
  for (const int i : call_.shared_row_outputs())
    offsets_[i] = layout.add(call_.tensors[i].distinct_rows() * int64_t{sizeof(double)});
  int64_t finishing_bytes = 0;
  of_one_chunk_ = {};
  for (const int i : signature_.summed & call_.present) {
    const Matrix &m = call_.tensors[i];
    of_one_chunk_.add(i, call_.groups > 1 && m.distinct_rows() == parts_.chunks && !call_.accumulates);
    const int64_t rows = !has_totals_ ? 0 : of_one_chunk_.has(i) ? 1 : m.distinct_rows();
    offsets_[i] = layout.add(rows * columns_.slots() * int64_t{sizeof(double)});
    finishing_bytes =
        std::max(finishing_bytes, Columns::scratch_to_finish(m) + (call_.accumulates ? columns_.bytes() : 0));
  }
  finishing_ = layout.add(finishing_bytes);
}

void CpuCall::run(std::byte *scratch) const {
  if (call_.first().last == 0 || call_.has_no_gradient()) return fill_empty_outputs();
  KernelArguments arguments = {0,
                               static_cast<int32_t>(call_.first().width),
                               call_.scalars,
                               {},
                               {},
                               rounds_bf16_,
                               Phase::kMeasure,
                               kept_per_row_,
                               scratch + kept_,
                               call_.present,
                               nullptr};
  for (const int i : (signature_.columns & signature_.inputs & call_.used()) - call_.broadcast)
    pass_column(i, 0, arguments, scratch);
  if (has_sums()) return run_and_sum(arguments, scratch);
  share_parts(call_.context, tasks_, parts_.chunks, [&](int32_t task, int64_t chunk) {
    KernelArguments own = arguments;
    run_chunk(own, task, chunk, scratch);
  });
}

void CpuCall::pass_column(int tensor, int64_t group, KernelArguments &arguments, std::byte *scratch) const {
  const Matrix &m = call_.tensors[tensor];
  const Operand &operand = signature_.tensors[tensor];
  arguments.stride[tensor] = m.present() ? kSharedColumn : kAbsentColumn;
  arguments.data[tensor] = !rows_.reads_in_place()
                               ? columns_.prepare(m, group, operand.if_absent, scratch + offsets_[tensor])
                           : m.present() ? m.row_address(group)
                                         : constant_group(operand, call_.first().dtype);
}

int64_t CpuCall::group_of(int64_t chunk) const {
  if (call_.groups == 1) return 0;  // a division takes as long as a narrow row
  if (parts_.chunks_in_group == 1) return chunk;
  return call_.groups_interleave ? chunk % call_.groups : chunk / parts_.chunks_in_group;
}

// The end is excluded.
Range CpuCall::rows_of(int64_t chunk) const {
  if (call_.groups == 1)
    return {chunk * parts_.chunk_rows, std::min((chunk + 1) * parts_.chunk_rows, call_.first().rows)};
  const int64_t rows = group_rows_, first = group_of(chunk) * rows;
  if (parts_.chunks_in_group == 1) return {first, first + rows};
  const int64_t begin =
      (call_.groups_interleave ? chunk / call_.groups : chunk % parts_.chunks_in_group) * parts_.chunk_rows;
  return {first + begin, first + std::min(begin + parts_.chunk_rows, rows)};
}

// Likewise. The last slice has all the slots that are left.
Range CpuCall::columns_of(int64_t slice) const {
  if (parts_.slices == 1) return {0, columns_.slots()};
  const auto start_of = [&](int64_t i) { return (call_.first().width * i / parts_.slices) & -kSliceMultiple; };
  return {start_of(slice), slice + 1 == parts_.slices ? columns_.slots() : start_of(slice + 1)};
}

void CpuCall::measure_rows(const KernelArguments &shared, std::byte *scratch) const {
  const int64_t rows = call_.first().rows, parts = std::min<int64_t>(rows, tasks_);
  share_parts(call_.context, static_cast<int32_t>(parts), parts, [&](int32_t task, int64_t part) {
    KernelArguments arguments = shared;
    rows_.run(arguments, part * rows / parts, (part + 1) * rows / parts, 0,
              scratch + first_task_ + (task * task_bytes_));
  });
}

void CpuCall::run_chunk(KernelArguments &arguments, int32_t task, int64_t chunk, std::byte *scratch,
                        int64_t first_column) const {
  scratch += first_task_ + (task * task_bytes_);
  for (const int i : signature_.columns & signature_.inputs & call_.broadcast)
    pass_column(i, group_of(chunk), arguments, scratch);
  const auto [begin, end] = rows_of(chunk);
  rows_.run(arguments, begin, end, first_column, scratch);
}

std::byte *CpuCall::values_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const {
  const TensorSet shared = call_.shared_row_outputs();
  return scratch + values_ +
         (((shared.size() * chunk_in_wave) + shared.before(tensor).size()) * kLongestChunk * sizeof(double));
}

// Adds the gradient of each row's value to the total of the rows that share it. After the last chunk, those are done.
void CpuCall::add_values(int tensor, int64_t chunk, const std::byte *values, std::byte *scratch) const {
  const Matrix &m = call_.tensors[tensor];
  const bool is_f64 = m.dtype == NORMKILN_F64;
  double *totals = totals_of(tensor, 0, scratch);
  if (chunk == 0) std::fill_n(totals, m.distinct_rows(), 0.0);
  const auto [begin, end] = rows_of(chunk);
  for (int64_t row = begin; row < end; row++, values += m.element_size)
    totals[m.distinct_row(row)] += is_f64 ? read_field<double>(values, 0) : read_field<float>(values, 0);
  for (int64_t row = 0; chunk == parts_.chunks - 1 && row < m.distinct_rows(); row++) {
    std::byte *place = m.row_address(m.repeat_of(row, 0));
    is_f64 ? write_field(place, 0, totals[row]) : write_field(place, 0, static_cast<float>(totals[row]));
  }
}

std::byte *CpuCall::sums_of(int tensor, int64_t chunk_in_wave, std::byte *scratch) const {
  return scratch + sums_ + (((signature_.summed.size() * chunk_in_wave) + tensor - *signature_.summed) * sums_stride_);
}

double *CpuCall::totals_of(int tensor, int64_t distinct_row, std::byte *scratch) const {
  return reinterpret_cast<double *>(scratch + offsets_[tensor]) + (distinct_row * columns_.slots());
}

void CpuCall::run_and_sum(const KernelArguments &shared, std::byte *scratch) const {
  const TensorSet wanted = signature_.summed & call_.present;
  for (const int i : has_totals_ ? wanted : TensorSet()) {
    const int64_t rows = of_one_chunk_.has(i) ? 1 : call_.tensors[i].distinct_rows();
    std::fill_n(totals_of(i, 0, scratch), rows * columns_.slots(), 0.0);
  }

  if (parts_.slices > 1) measure_rows(shared, scratch);
  for (int64_t first = 0; first < parts_.chunks; first += wave_chunks_) {
    const int64_t chunks = std::min(wave_chunks_, parts_.chunks - first), parts = chunks * parts_.slices;
    const auto tasks = static_cast<int32_t>(std::min<int64_t>(tasks_, parts));
    share_parts(call_.context, tasks, parts, [&](int32_t task, int64_t part) {
      const int64_t chunk = parts_.slices == 1 ? part : part / parts_.slices,
                    size = size_of(compute_dtype(call_.first().dtype));
      const auto [begin, end] = columns_of(part - (chunk * parts_.slices));
      KernelArguments arguments = shared;
      arguments.phase = Phase::kWrite;
      arguments.width = static_cast<int32_t>(std::min<int64_t>(end, shared.width) - begin);
      for (const int i : (signature_.columns & signature_.inputs & call_.used()) - call_.broadcast)
        arguments.data[i] = static_cast<std::byte *>(shared.data[i]) + (begin * size);
      for (const int i : signature_.summed)
        arguments.data[i] = std::memset(sums_of(i, chunk, scratch) + (begin * size), 0, (end - begin) * size);
      for (const int i : call_.shared_row_outputs()) arguments.data[i] = values_of(i, chunk, scratch);
      run_chunk(arguments, task, first + chunk, scratch, begin);
    });
    for (const int i : call_.shared_row_outputs()) {
      for (int64_t chunk = 0; chunk < chunks; chunk++)
        add_values(i, first + chunk, values_of(i, chunk, scratch), scratch);
    }
    for (const int i : wanted) add_wave(i, first, chunks, scratch);
  }
  for (const int i : wanted - of_one_chunk_) finish_sums(i, scratch);
}

void CpuCall::add_wave(int tensor, int64_t first, int64_t chunks, std::byte *scratch) const {
  for (int64_t chunk = 0; chunk < chunks; chunk++) {
    if (of_one_chunk_.has(tensor)) {
      std::byte *sums = sums_of(tensor, chunk, scratch);
      columns_.add(scratch + offsets_[tensor], sums);  // zeros, which turn -0 into +0 as totals do
      columns_.finish(sums, call_.tensors[tensor], first + chunk, scratch + finishing_);
    } else if (has_totals_) {
      const int64_t row = call_.broadcast.has(tensor) ? call_.tensors[tensor].distinct_row(group_of(first + chunk)) : 0;
      columns_.add_to_totals(sums_of(tensor, chunk, scratch), totals_of(tensor, row, scratch));
    } else if (chunk > 0) {
      columns_.add(sums_of(tensor, chunk, scratch), sums_of(tensor, 0, scratch));
    }
  }
}

void CpuCall::finish_sums(int tensor, std::byte *scratch) const {
  const Matrix &m = call_.tensors[tensor];
  for (int64_t row = 0; row < m.distinct_rows(); row++) {
    double *totals = totals_of(tensor, row, scratch);
    if (call_.accumulates)
      columns_.add_to_totals(columns_.resume(m, m.repeat_of(row, 0), scratch + finishing_), totals);
    if (has_totals_) columns_.round_totals(totals, sums_of(tensor, 0, scratch));
    columns_.finish(sums_of(tensor, 0, scratch), m, m.repeat_of(row, 0), scratch + finishing_);
  }
}

// Without elements, or without a gradient that arrives, a gradient is a sum of nothing. The values of a row of no
// columns are NaN.
[[gnu::cold]] void CpuCall::fill_empty_outputs() const {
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

#include "runtime/cpu/passes.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/call/scratch.h"
#include "runtime/cpu/tasks.h"

namespace normkiln::internal {
namespace {

constexpr int64_t kPartsPerTask = 8;
constexpr int64_t kShortestChunk = 16;
constexpr int64_t kWaveBytesPerTask = 256 << 10;

// Longer chunks would lose accuracy, and shorter ones time. Few wide rows get short ones, so that threads can share
// them.
int64_t rows_per_chunk(const Matrix &x) {
  int64_t rows = 128;
  while (rows > kMaxRowsPerStep && x.rows < 4 * rows && rows * x.width > 2 * kLeastElementsPerTask) rows /= 2;
  const bool is_halved = x.rows <= rows && x.rows > kShortestChunk && x.rows * x.width >= 2 * kLeastElementsPerTask;
  return is_halved ? static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(x.rows - 1))) : rows;
}

int64_t divide_up(int64_t count, int64_t power_of_two) {
  return (count + power_of_two - 1) >> std::countr_zero(static_cast<uint64_t>(power_of_two));
}

void fill(const Matrix &matrix, const void *value) {
  if (!matrix.present()) return;
  for (int64_t i = 0; i < matrix.rows * matrix.width; i++) {
    const int64_t offset = matrix.strides == nullptr ? i : matrix.offset(0, matrix.rank, i);
    std::memcpy(matrix.data + (offset * matrix.element_size), value, matrix.element_size);
  }
}

}  // namespace

Forward::Forward(const Call &call, const RowRunner &rows)
    : call_(call), rows_(rows), columns_(call.x, rows.support()), tasks_(count_tasks(call, call.x.rows)) {
  ScratchLayout layout;
  weight_ = layout.add(columns_.scratch_to_prepare(call.weight));
  bias_ = layout.add(centres(call.op) ? columns_.scratch_to_prepare(call.bias) : 0);
  task_scratch_ = layout.size();
  scratch_bytes_ = task_scratch_ + (tasks_ * rows.scratch_bytes());
}

void Forward::run(std::byte *scratch) const {
  const void *weight = columns_.prepare(call_.weight, 1, scratch + weight_);
  const void *bias = centres(call_.op) ? columns_.prepare(call_.bias, 0, scratch + bias_) : nullptr;
  const auto run_rows = [&](int32_t task, int64_t begin, int64_t end) {
    KernelArguments arguments;
    arguments.weight = weight;
    arguments.bias = bias;
    rows_.run(arguments, begin, end, scratch + task_scratch_ + (task * rows_.scratch_bytes()));
  };
  const int64_t rows = call_.x.rows;
  if (tasks_ == 1) return run_rows(0, 0, rows);
  // A power of two is whole steps for any kernel whose step it can hold.
  const int64_t share = rows / tasks_,
                wanted = std::max(share / kPartsPerTask, std::min<int64_t>(share / 2, kMostPixelsPerStep));
  const auto part_rows = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(wanted, 1))));
  share_parts(call_.context, tasks_, divide_up(rows, part_rows), [&](int32_t task, int64_t part) {
    run_rows(task, part * part_rows, std::min((part + 1) * part_rows, rows));
  });
}

Backward::Backward(const Call &call, const RowRunner &rows)
    : call_(call),
      rows_(rows),
      columns_(call.x, rows.support()),
      sums_in_place_(call.x.rows <= std::min<int64_t>(rows_per_chunk(call.x), kMaxRowsPerStep) &&
                     rows.scratch_bytes() == 0 && columns_.scratch_to_prepare(call.weight) == 0 &&
                     columns_.can_sum_in_place(call.dweight) &&
                     (!centres(call.op) || columns_.can_sum_in_place(call.dbias))) {
  if (!sums_in_place_) plan_chunks();
}

void Backward::run(std::byte *scratch) const {
  if (!sums_in_place_) return run_chunks(scratch);
  KernelArguments arguments;
  arguments.weight = call_.weight.data;
  arguments.dweight = std::memset(call_.dweight.data, 0, call_.dweight.last);
  arguments.dbias = centres(call_.op) ? std::memset(call_.dbias.data, 0, call_.dbias.last) : nullptr;
  rows_.run(arguments, 0, call_.x.rows, scratch);
}

void Backward::plan_chunks() {
  chunk_rows_ = rows_per_chunk(call_.x);
  chunks_ = divide_up(call_.x.rows, chunk_rows_);
  tasks_ = count_tasks(call_, chunks_);
  wave_chunks_ = 1;
  ScratchLayout one_sum;
  one_sum.add(columns_.bytes());
  sums_stride_ = one_sum.size();
  const auto chunk_bytes = static_cast<int64_t>(2 * sums_stride_);
  if (tasks_ > 1) wave_chunks_ = std::min(chunks_, tasks_ * std::max<int64_t>(1, kWaveBytesPerTask / chunk_bytes));
  if (chunks_ == 2) wave_chunks_ = 2;

  ScratchLayout layout;
  weight_ = layout.add(columns_.scratch_to_prepare(call_.weight));
  sums_ = layout.add(wave_chunks_ * chunk_bytes);
  totals_ = layout.add(chunks_ > 2 ? 2 * columns_.slots() * int64_t{sizeof(double)} : 0);
  finishing_ = layout.add(std::max(Columns::scratch_to_finish(call_.dweight), Columns::scratch_to_finish(call_.dbias)));
  task_scratch_ = layout.size();
  scratch_bytes_ = task_scratch_ + (tasks_ * rows_.scratch_bytes());
}

std::byte *Backward::sums_of(int64_t chunk_in_wave, int gradient, std::byte *scratch) const {
  return scratch + sums_ + (((2 * chunk_in_wave) + gradient) * sums_stride_);
}

void Backward::run_wave(const void *weight, int64_t first_chunk, int64_t chunks, std::byte *scratch) const {
  const auto tasks = static_cast<int32_t>(std::min<int64_t>(tasks_, chunks));
  share_parts(call_.context, tasks, chunks, [&](int32_t task, int64_t chunk) {
    KernelArguments arguments;
    arguments.weight = weight;
    arguments.dweight = sums_of(chunk, 0, scratch);
    arguments.dbias = sums_of(chunk, 1, scratch);
    std::memset(arguments.dweight, 0, (centres(call_.op) ? sums_stride_ : 0) + columns_.bytes());
    const int64_t row = (first_chunk + chunk) * chunk_rows_;
    rows_.run(arguments, row, std::min(row + chunk_rows_, call_.x.rows),
              scratch + task_scratch_ + (task * rows_.scratch_bytes()));
  });
}

void Backward::run_chunks(std::byte *scratch) const {
  const void *weight = columns_.prepare(call_.weight, 1, scratch + weight_);
  const std::array gradients = {&call_.dweight, &call_.dbias};
  const auto totals_of = [&](int i) { return reinterpret_cast<double *>(scratch + totals_) + (i * columns_.slots()); };
  const bool has_totals = chunks_ > 2;  // one addition rounds the same without them
  if (has_totals) std::fill_n(totals_of(0), gradients_of(call_.op) * columns_.slots(), 0.0);

  for (int64_t first = 0; first < chunks_; first += wave_chunks_) {
    const int64_t chunks = std::min(wave_chunks_, chunks_ - first);
    run_wave(weight, first, chunks, scratch);
    for (int i = 0; i < 2 && has_totals; i++) {
      if (!gradients[i]->present()) continue;
      for (int64_t chunk = 0; chunk < chunks; chunk++) columns_.add_to_totals(sums_of(chunk, i, scratch), totals_of(i));
    }
  }
  for (int i = 0; i < 2; i++) {
    if (!gradients[i]->present()) continue;
    if (has_totals) columns_.round_totals(totals_of(i), sums_of(0, i, scratch));
    if (chunks_ == 2) columns_.add(sums_of(1, i, scratch), sums_of(0, i, scratch));
    columns_.finish(sums_of(0, i, scratch), *gradients[i], scratch + finishing_);
  }
}

void fill_empty_outputs(const Call &call) {
  if (call.pass == Pass::kBackward) {
    const uint64_t zero = 0;
    for (const Matrix *gradient : {&call.dweight, &call.dbias}) fill(*gradient, &zero);
  } else {
    const float single = NAN;
    const double twice = NAN;
    const void *nan = call.x.dtype == NORMKILN_F64 ? static_cast<const void *>(&twice) : &single;
    for (const Matrix *statistic : {&call.mean, &call.rstd}) fill(*statistic, nan);
  }
}

}  // namespace normkiln::internal

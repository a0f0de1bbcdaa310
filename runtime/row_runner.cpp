#include "runtime/row_runner.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "runtime/error.h"
#include "runtime/scratch.h"

namespace normkiln::internal {
namespace {

// Kernels count rows, and the elements between two steps, in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;
constexpr int64_t kLongestStride = INT32_MAX / kMaxRowsPerStep;

// A block that is copied, or read twice, should stay in the cache.
constexpr int64_t kBlockBytes = 64 << 10;

template <typename T>
void advance(T *&pointer, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  if (pointer != nullptr) pointer = static_cast<Byte *>(pointer) + bytes;
}

}  // namespace

normkiln_status RowRunner::plan(const Call &call, const Dispatch &dispatch) {
  const Matrix &x = call.x;
  call_ = &call;
  Target target{};
  NORMKILN_TRY(dispatch.choose_target(call.pass, x.dtype, target));
  family_ = dispatch.family(target, call.pass, x.dtype);
  support_ = dispatch.table->support[static_cast<int>(target)].data();
  exceeds_cache_ = exceeds_cache(dispatch.machine, call.pass, x.rows * x.width * x.element_size);

  const auto usable = [](const Matrix &m) {
    return !m.present() || (m.dense_rows && m.run == m.rows && std::abs(m.row_stride) <= kLongestStride);
  };
  const auto adjacent = [&](const Matrix &m) { return m.present() ? m.contiguous() : call.pass == Pass::kForward; };
  in_one_piece_ = usable(x) && usable(call.dy) && usable(call.out) && call.out.present() && adjacent(call.mean) &&
                  adjacent(call.rstd) && x.rows <= kMostRows;
  scratch_bytes_ = 0;
  return in_one_piece_ ? NORMKILN_OK : plan_blocks(dispatch.family(target, Pass::kForward, x.dtype));
}

normkiln_status RowRunner::plan_blocks(std::span<const Kernel> forward_family) {
  const Call &call = *call_;
  const Matrix &x = call.x;
  if (call.pass == Pass::kBackward && !(call.mean.present() && call.rstd.present())) {
    forward_family_ = forward_family;
    if (forward_family_.empty()) {
      return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                           "mean and rstd are needed, since this library was built without forward kernels");
    }
  }
  const auto operand = [](const Matrix &m) { return Operand{&m, m.present() && !m.dense_rows, 0}; };
  const auto statistic = [](const Matrix &m) { return Operand{&m, m.present() && m.row_stride != 1, 0}; };
  x_ = operand(x);
  dy_ = operand(call.dy);
  out_ = operand(call.out);
  mean_ = statistic(call.mean);
  rstd_ = statistic(call.rstd);
  block_rows_ = kMostRows;
  discarded_row_ = 0;
  const bool discards = !forward_family_.empty() || !call.out.present();
  if (!(x_.copied || dy_.copied || out_.copied || mean_.copied || rstd_.copied || discards)) return NORMKILN_OK;

  const int64_t row_bytes = x.width * x.element_size;
  const auto rows_that_fit = static_cast<uint64_t>(std::max<int64_t>(kBlockBytes / row_bytes, 1));
  block_rows_ = std::min(static_cast<int64_t>(std::bit_floor(rows_that_fit)), x.rows);
  ScratchLayout layout;
  for (Operand *operand : {&x_, &dy_, &out_})
    operand->offset = layout.add(operand->copied ? block_rows_ * row_bytes : 0);
  for (Operand *operand : {&mean_, &rstd_}) operand->offset = layout.add(block_rows_ * size_of(compute_dtype(x.dtype)));
  if (discards) discarded_row_ = layout.add(row_bytes);
  scratch_bytes_ = layout.size();
  return NORMKILN_OK;
}

RowRunner::Block RowRunner::Operand::open(int64_t row, int64_t count, std::byte *scratch, bool read) const {
  if (!matrix->present()) return {nullptr, 0};
  if (!copied) return {matrix->row_address(row), count > 1 ? static_cast<int32_t>(matrix->row_stride) : 0};
  if (read) matrix->gather(row, count, scratch + offset);
  return {scratch + offset, count > 1 ? static_cast<int32_t>(matrix->width) : 0};
}

void RowRunner::Operand::close(int64_t row, int64_t count, std::byte *scratch) const {
  if (copied) matrix->scatter(row, count, scratch + offset);
}

void RowRunner::run(KernelArguments &arguments, int64_t begin, int64_t end, std::byte *scratch) const {
  arguments.eps = call_->eps;
  arguments.width = static_cast<int32_t>(call_->x.width);
  if (!in_one_piece_) return run_blocks(arguments, begin, end, scratch);
  const auto stride = [](const Matrix &m) { return m.present() ? static_cast<int32_t>(m.row_stride) : 0; };
  const auto start = [&](const Matrix &m) {
    return m.present() ? m.data + (begin * m.row_stride * m.element_size) : nullptr;
  };
  arguments.x = start(call_->x);
  arguments.dy = start(call_->dy);
  arguments.out = start(call_->out);
  arguments.mean = start(call_->mean);
  arguments.rstd = start(call_->rstd);
  arguments.x_stride = stride(call_->x);
  arguments.dy_stride = stride(call_->dy);
  arguments.out_stride = stride(call_->out);
  run_kernels(family_, arguments, end - begin, true);
}

void RowRunner::run_blocks(KernelArguments &arguments, int64_t begin, int64_t end, std::byte *scratch) const {
  for (int64_t row = begin; row < end;) {
    int64_t count = std::min(end - row, block_rows_);
    for (const Matrix *m : {&call_->x, &call_->dy, &call_->out, &call_->mean, &call_->rstd}) {
      if (count == 1) break;
      if (m->present())
        count = std::abs(m->row_stride) > kLongestStride ? 1 : std::min(count, m->rows_left_in_run(row));
    }
    run_block(arguments, row, count, scratch);
    row += count;
  }
}

void RowRunner::run_block(KernelArguments &arguments, int64_t row, int64_t count, std::byte *scratch) const {
  const bool backward = call_->pass == Pass::kBackward;
  const Block x = x_.open(row, count, scratch, true), dy = dy_.open(row, count, scratch, true);
  const Block out = out_.open(row, count, scratch, false);
  arguments.x = x.data;
  arguments.x_stride = x.stride;
  arguments.dy = dy.data;
  arguments.dy_stride = dy.stride;
  arguments.out = out.data != nullptr ? out.data : scratch + discarded_row_;
  arguments.out_stride = out.stride;
  arguments.mean = mean_.open(row, count, scratch, backward).data;
  arguments.rstd = rstd_.open(row, count, scratch, backward).data;
  if (!forward_family_.empty()) compute_statistics(arguments, count, scratch);
  run_kernels(family_, arguments, count, out.data != nullptr && !out_.copied);
  out_.close(row, count, scratch);
  if (backward) return;
  mean_.close(row, count, scratch);
  rstd_.close(row, count, scratch);
}

// Runs the forward for the statistics that a backward lacks. The block is still in the cache when the backward reads
// it.
void RowRunner::compute_statistics(KernelArguments &arguments, int64_t count, std::byte *scratch) const {
  KernelArguments forward = arguments;
  forward.bias = forward.weight;
  forward.out = scratch + discarded_row_;
  forward.out_stride = 0;
  forward.mean = forward.rstd = nullptr;
  if (arguments.mean == nullptr) arguments.mean = forward.mean = scratch + mean_.offset;
  if (arguments.rstd == nullptr) arguments.rstd = forward.rstd = scratch + rstd_.offset;
  run_kernels(forward_family_, forward, count, false);
}

void RowRunner::run_kernels(std::span<const Kernel> family, KernelArguments &arguments, int64_t rows,
                            bool writes_output) const {
  const Matrix &x = call_->x;
  const int64_t low_bits =
      reinterpret_cast<intptr_t>(arguments.out) | ((arguments.out_stride | x.width) * x.element_size);
  const Request request = {x.width, x.rows, exceeds_cache_,
                           writes_output && (low_bits & (kStreamingAlignment - 1)) == 0};
  for (;;) {
    const Kernel &kernel = select(family, request, rows);
    const int64_t taken = whole_steps(kernel, rows);
    arguments.rows = static_cast<int32_t>(taken);
    kernel.run(&arguments);
    rows -= taken;
    if (rows == 0) return;
    advance(arguments.x, taken * arguments.x_stride * x.element_size);
    advance(arguments.dy, taken * arguments.dy_stride * x.element_size);
    advance(arguments.out, taken * arguments.out_stride * x.element_size);
    advance(arguments.mean, taken * size_of(compute_dtype(x.dtype)));
    advance(arguments.rstd, taken * size_of(compute_dtype(x.dtype)));
  }
}

}  // namespace normkiln::internal

#include "runtime/cpu/row_runner.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "runtime/call/error.h"
#include "runtime/call/scratch.h"

namespace normkiln::internal {
namespace {

// Kernels count rows, and the elements between two steps, in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;
constexpr int64_t kLongestStride = INT32_MAX / kMaxRowsPerStep;

// A block that is copied, or read twice, should stay in the cache.
constexpr int64_t kBlockBytes = 64 << 10;

// Kernels that run across pixels take no copy of x, so their blocks bound only what stands in for mean and rstd.
constexpr int64_t kBlockPixels = 1024;

template <typename T>
void advance(T *&pointer, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  if (pointer != nullptr) pointer = static_cast<Byte *>(pointer) + bytes;
}

}  // namespace

normkiln_status RowRunner::plan(const Call &call, const Dispatch &dispatch) {
  const Matrix &x = call.x;
  call_ = &call;
  const Form form = {call.op, call.addend.present()};
  Target target{};
  NORMKILN_TRY(dispatch.choose_target(call.pass, x.dtype, form, target));
  along_.family = dispatch.family(target, call.pass, x.dtype, form);
  support_ = dispatch.table->support[static_cast<int>(target)].data();
  exceeds_cache_ = exceeds_cache(dispatch.machine, call.pass, form, x.rows * x.width * x.element_size);

  const auto usable = [](const Matrix &m) {
    return !m.present() || (m.dense_rows && m.run == m.rows && std::abs(m.row_stride) <= kLongestStride);
  };
  const auto adjacent = [](const Matrix &m) { return !m.present() || m.contiguous(); };
  in_one_piece_ = usable(x) && usable(call.dy) && usable(call.addend) && usable(call.out) && usable(call.sum) &&
                  call.out.present() && adjacent(call.mean) && adjacent(call.rstd) && !lacks_statistics(call) &&
                  x.rows <= kMostRows;
  scratch_bytes_ = 0;
  return in_one_piece_ ? NORMKILN_OK : plan_blocks(dispatch, target, form);
}

normkiln_status RowRunner::plan_blocks(const Dispatch &dispatch, Target target, Form form) {
  const Call &call = *call_;
  const Matrix &x = call.x;
  const auto route = [&](bool across, int64_t block_rows) {
    const Family forward = dispatch.family(target, Pass::kForward, x.dtype, {form.op, 0, across});
    return Route{dispatch.family(target, call.pass, x.dtype, {form.op, form.extras, across}),
                 lacks_statistics(call) ? forward : Family(), across, block_rows};
  };
  along_ = route(false, kMostRows);
  across_ = is_channels_first(call) ? route(true, std::min(kBlockPixels, x.rows)) : Route{};
  if (lacks_statistics(call) && along_.statistics.empty()) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                         "mean and rstd are needed, since this library was built without forward kernels");
  }
  const auto operand = [](const Matrix &m) { return Operand{&m, m.present() && !m.dense_rows, 0}; };
  const auto statistic = [](const Matrix &m) { return Operand{&m, m.present() && m.row_stride != 1, 0}; };
  operands_ = {operand(x),           operand(call.dy),  operand(call.addend), statistic(call.mean),
               statistic(call.rstd), operand(call.out), operand(call.sum)};
  discarded_ = 0;
  const bool discards = lacks_statistics(call) || !call.out.present();
  if (!discards && std::ranges::none_of(operands_, &Operand::copied)) return NORMKILN_OK;

  const int64_t row_bytes = x.width * x.element_size;
  const auto rows_that_fit = static_cast<uint64_t>(std::max<int64_t>(kBlockBytes / row_bytes, 1));
  along_.block_rows = std::min(static_cast<int64_t>(std::bit_floor(rows_that_fit)), x.rows);
  const int64_t statistic_bytes = std::max(along_.block_rows, across_.block_rows) * size_of(compute_dtype(x.dtype));
  ScratchLayout layout;
  for (int i = 0; i < kOperands; i++) {
    const int64_t copy_bytes = operands_[i].copied ? along_.block_rows * row_bytes : 0;
    operands_[i].offset = layout.add(i == kMean || i == kRstd ? statistic_bytes : copy_bytes);
  }
  if (discards) discarded_ = layout.add(std::max(x.width, across_.block_rows) * x.element_size);
  scratch_bytes_ = layout.size();
  return NORMKILN_OK;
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
  arguments.addend = start(call_->addend);
  arguments.out = start(call_->out);
  arguments.sum = start(call_->sum);
  arguments.mean = start(call_->mean);
  arguments.rstd = start(call_->rstd);
  arguments.x_stride = stride(call_->x);
  arguments.dy_stride = stride(call_->dy);
  arguments.addend_stride = stride(call_->addend);
  arguments.out_stride = stride(call_->out);
  arguments.sum_stride = stride(call_->sum);
  run_kernels(along_.family, false, arguments, end - begin, true);
}

void RowRunner::run_blocks(KernelArguments &arguments, int64_t begin, int64_t end, std::byte *scratch) const {
  for (int64_t row = begin; row < end;) {
    int64_t count = end - row;
    for (const Operand &operand : operands_) {
      const Matrix &m = *operand.matrix;
      if (count > 1 && m.present())
        count = std::abs(m.row_stride) > kLongestStride ? 1 : std::min(count, m.rows_left_in_run(row));
    }
    const int64_t done = across_.family.empty() ? 0 : run_block(across_, arguments, row, count, scratch);
    row += done > 0 ? done : run_block(along_, arguments, row, count, scratch);
  }
}

int64_t RowRunner::run_block(const Route &route, KernelArguments &arguments, int64_t row, int64_t count,
                             std::byte *scratch) const {
  count = std::min(count, route.block_rows);
  const int first_output = call_->pass == Pass::kForward ? kMean : kOut;
  const auto is_copied = [&](int i) { return operands_[i].copied && (!route.across || i == kMean || i == kRstd); };
  std::array<std::byte *, kOperands> data{};
  std::array<int32_t, kOperands> strides{};
  for (int i = 0; i < kOperands; i++) {
    const Matrix &m = *operands_[i].matrix;
    if (!m.present()) continue;
    data[i] = is_copied(i) ? scratch + operands_[i].offset : m.row_address(row);
    const int64_t distinct = m.row_stride == 0 && i < kMean ? 1 : count;  // the gradient of a sum is broadcast
    if (is_copied(i) && i < first_output) m.gather(row, distinct, data[i]);
    if (distinct > 1)
      strides[i] = static_cast<int32_t>(is_copied(i) ? m.width : route.across ? m.column_stride : m.row_stride);
  }
  arguments.x = data[kX];
  arguments.dy = data[kDy];
  arguments.addend = data[kAddend];
  arguments.out = data[kOut] != nullptr ? data[kOut] : scratch + discarded_;
  arguments.sum = data[kSum];
  arguments.mean = data[kMean];
  arguments.rstd = data[kRstd];
  arguments.x_stride = strides[kX];
  arguments.dy_stride = strides[kDy];
  arguments.addend_stride = strides[kAddend];
  arguments.out_stride = strides[kOut];
  arguments.sum_stride = strides[kSum];
  if (lacks_statistics(*call_)) count = compute_statistics(route, arguments, count, scratch);
  count = run_kernels(route.family, route.across, arguments, count,
                      data[kOut] != nullptr && !is_copied(kOut) && !is_copied(kSum));
  for (int i = first_output; i < kOperands; i++) {
    if (is_copied(i)) operands_[i].matrix->scatter(row, count, data[i]);
  }
  return count;
}

// The block is still in the cache when the backward reads it.
int64_t RowRunner::compute_statistics(const Route &route, KernelArguments &arguments, int64_t count,
                                      std::byte *scratch) const {
  KernelArguments forward = arguments;
  forward.bias = forward.weight;
  forward.out = scratch + discarded_;
  forward.out_stride = 0;
  forward.mean = forward.rstd = nullptr;
  if (arguments.mean == nullptr) arguments.mean = forward.mean = scratch + operands_[kMean].offset;
  if (arguments.rstd == nullptr) arguments.rstd = forward.rstd = scratch + operands_[kRstd].offset;
  return run_kernels(route.statistics, route.across, forward, count, false);
}

int64_t RowRunner::run_kernels(Family family, bool across, KernelArguments &arguments, int64_t rows,
                               bool may_stream) const {
  const Matrix &x = call_->x;
  const int64_t low_bits = reinterpret_cast<intptr_t>(arguments.out) | reinterpret_cast<intptr_t>(arguments.sum) |
                           ((arguments.out_stride | arguments.sum_stride | (across ? 0 : x.width)) * x.element_size);
  Request request = {x.width, x.rows, exceeds_cache_, may_stream ? low_bits : kCannotStream};
  for (int64_t done = 0;;) {
    const Kernel *kernel = select(family, request, rows - done);
    if (kernel == nullptr) return done;
    const int64_t taken = whole_steps(*kernel, rows - done);
    arguments.rows = static_cast<int32_t>(taken);
    kernel->run(&arguments);
    done += taken;
    if (done == rows) return done;
    const auto bytes = [&](int32_t stride) { return taken * (across ? 1 : stride) * x.element_size; };
    advance(arguments.x, bytes(arguments.x_stride));
    advance(arguments.dy, bytes(arguments.dy_stride));
    advance(arguments.addend, bytes(arguments.addend_stride));
    advance(arguments.out, bytes(arguments.out_stride));
    advance(arguments.sum, bytes(arguments.sum_stride));
    advance(arguments.mean, taken * size_of(compute_dtype(x.dtype)));
    advance(arguments.rstd, taken * size_of(compute_dtype(x.dtype)));
    if (across) request.address_bits |= bytes(1);
  }
}

}  // namespace normkiln::internal

#include "runtime/cpu/row_runner.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "runtime/call/error.h"
#include "runtime/call/scratch.h"
#include "runtime/cpu/columns.h"

namespace normkiln::internal {
namespace {

// A block that is copied, or read twice, should stay in the cache.
constexpr int64_t kBlockBytes = 64 << 10;

// Kernels that run across pixels copy no element tensor, so their blocks bound only the copies of row tensors.
constexpr int64_t kBlockPixels = 1024;

// A block of a transposed tensor should have this much of each column, as long as all copies fit in the second size.
constexpr int64_t kTransposedBytes = 8 * int64_t{kCacheLine}, kMostCopiedBytes = 1 << 20;

}  // namespace

normkiln_status RowRunner::plan(const Call &call, const Dispatch &dispatch) {
  const Signature &signature = *call.signature;
  const Matrix &x = call.first();
  call_ = &call;
  by_row_ = call.present - signature.columns - call.shared_row_outputs();
  zeros_ = (signature.inputs & call.used()) - signature.columns - call.present - call.lacking;
  Target target{};
  NORMKILN_TRY(dispatch.choose_target(signature, x.dtype, call.form(), target));
  support_ = dispatch.table->support[static_cast<int>(target)].data();
  request_ = {x.width, x.rows, exceeds_cache(dispatch.machine, signature, x.dtype, call.form(), x.rows * x.width),
              dispatch.machine.vendor, kCannotStream};
  scratch_bytes_ = 0;
  const TensorSet lacking = call.lacking;
  TensorSet copied, transposed;
  short_runs_ = {};
  for (const int i : by_row_) {
    const Matrix &m = call.tensors[i];
    short_runs_.add(i, m.has_short_runs() && m.run < call.group_rows());
    copied.add(i, signature.rows.has(i) ? m.row_stride != 1 : !m.dense_rows || short_runs_.has(i));
    transposed.add(i, m.channels_first());
  }
  const auto route = [&](bool across, int64_t block_rows) {
    return Route{dispatch.family(target, signature.pass, x.dtype, call.form(across)),
                 dispatch.family(target, Pass::kForward, x.dtype, {signature.op, 0, across}), across,
                 across ? copied & signature.rows : copied, block_rows};
  };
  along_ = route(false, kMostRows);
  across_ = call.is_channels_first() ? route(true, std::min(kBlockPixels, x.rows)) : Route{};
  if (!lacking.empty() && along_.forward.empty()) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%s is needed, since this library was built without forward kernels",
                         signature.tensors[*lacking].name);
  }
  const bool discards = !lacking.empty() || !by_row_.has(signature.main_output());

  plan_request(discards);

  const int64_t row_bytes = x.width * x.element_size;
  int64_t rows_that_fit = std::max<int64_t>(kBlockBytes / row_bytes, 1);
  if (!transposed.empty())
    rows_that_fit = std::max(
        rows_that_fit, std::min(kTransposedBytes / x.element_size, kMostCopiedBytes / (copied.size() * row_bytes)));
  if (!(copied | lacking).empty())
    along_.block_rows = std::min(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows_that_fit))), x.rows);
  if (!(zeros_ & signature.rows).empty()) along_.block_rows = std::min(along_.block_rows, kBlockPixels);
  ScratchLayout layout;
  for (const int i : copied | lacking) {
    const int64_t count =
        signature.rows.has(i) ? std::max(along_.block_rows, across_.block_rows) : along_.block_rows * x.width;
    offsets_[i] = layout.add(count * size_of(signature.tensors[i].dtype_in_kernel(x.dtype)));
  }
  for (const int i : zeros_) offsets_[i] = layout.add(stand_in_bytes(i, kBlockPixels));
  discarded_ = layout.add(discards ? stand_in_bytes(signature.main_output(), 0) : 0);
  of_kernels_ = layout.add(is_norm(signature.op) ? 0 : most_scratch_bytes(along_.family, x.width));
  scratch_bytes_ = layout.size();
  return NORMKILN_OK;
}

void RowRunner::plan_request(bool discards) {
  const Signature &signature = *call_->signature;
  request_.is_contiguous = !discards;
  for (const int i : by_row_ &signature.written & signature.elements)
    request_.is_contiguous = request_.is_contiguous && call_->tensors[i].contiguous();
  request_.has_plain_columns = across_.family.empty();
  for (const int i : signature.columns & signature.inputs & call_->used()) {
    const Matrix &m = call_->tensors[i];
    if (!is_plain_column(signature.tensors[i], m.dtype, call_->first().dtype) || (m.present() && !m.dense_rows))
      request_.has_plain_columns = false;
  }
  request_.address_bits = 0;
  select_first(along_.family, request_, call_->group_rows());
  request_.address_bits = kCannotStream;
}

int32_t RowRunner::split_columns() {
  request_.splits_columns = along_.copied.empty() && across_.family.empty();
  const Kernel *kernel = request_.splits_columns ? select(along_.family, request_, 1) : nullptr;
  request_.splits_columns = kernel != nullptr;
  const KernelArguments no_rows = {};
  return kernel != nullptr ? kernel->run(&no_rows) : 0;
}

// Between a block of a tensor and its dense copy.
void RowRunner::copy(const Matrix &m, int64_t row, int64_t count, std::byte *dense, bool gathers) const {
  const KernelFunction transpose =
      support_[static_cast<int>(m.element_size == 2 ? Support::kTranspose16 : Support::kTranspose32)];
  if (!m.channels_first() || std::min(count, m.width) * m.element_size < kCacheLine ||
      (m.element_size != 2 && m.element_size != 4) || transpose == nullptr)
    return m.copy(row, count, dense, gathers);
  KernelArguments arguments;
  const int own = gathers ? 0 : 1;
  arguments.rows = static_cast<int32_t>(gathers ? m.width : count);
  arguments.width = static_cast<int32_t>(gathers ? count : m.width);
  arguments.data[own] = m.row_address(row);
  arguments.stride[own] = static_cast<int32_t>(m.column_stride);
  arguments.data[1 - own] = dense;
  arguments.stride[1 - own] = static_cast<int32_t>(m.width);
  transpose(&arguments);
}

// Of an element, one row with a stride of 0, or one column of a block of pixels. Of a row's value, a block of `rows`.
int64_t RowRunner::stand_in_bytes(int tensor, int64_t rows) const {
  const Matrix &x = call_->first();
  const Operand &operand = call_->signature->tensors[tensor];
  return (operand.kind == Kind::kRow ? std::min(rows, kBlockPixels) : std::max(x.width, across_.block_rows)) *
         size_of(operand.dtype_in_kernel(x.dtype));
}

void RowRunner::run(KernelArguments &arguments, int64_t begin, int64_t end, int64_t first_column,
                    std::byte *scratch) const {
  for (const int i : zeros_) std::memset(scratch + offsets_[i], 0, stand_in_bytes(i, end - begin));
  arguments.scratch = scratch + of_kernels_;
  for (int64_t row = begin; row < end;) {
    int64_t count = end - row;
    for (const int i : by_row_ - short_runs_) {
      const Matrix &m = call_->tensors[i];
      count = std::abs(m.row_stride) > kLongestStride ? 1 : std::min(count, m.rows_left_in_run(row));
    }
    int64_t done = across_.family.empty() ? 0 : run_block(across_, arguments, row, count, 0, scratch);
    if (done == 0) done = run_block(along_, arguments, row, count, first_column, scratch);
    row += done;
    for (const int i : call_->shared_row_outputs())
      arguments.data[i] = static_cast<std::byte *>(arguments.data[i]) + (done * call_->tensors[i].element_size);
  }
}

int64_t RowRunner::run_block(const Route &route, KernelArguments arguments, int64_t row, int64_t count,
                             int64_t first_column, std::byte *scratch) const {
  const Signature &signature = *call_->signature;
  count = std::min(count, route.block_rows);
  for (const int i : zeros_) arguments.data[i] = scratch + offsets_[i];
  for (const int i : by_row_) {
    const Matrix &m = call_->tensors[i];
    const bool copied = route.copied.has(i);
    std::byte *data = copied ? scratch + offsets_[i] : m.row_address(row);
    const int64_t distinct = m.row_stride == 0 && signature.elements.has(i) ? 1 : count;  // as in the gradient of a sum
    if (copied && signature.inputs.has(i)) copy(m, row, distinct, data, /*gathers=*/true);
    arguments.data[i] = data + (signature.elements.has(i) ? first_column * m.element_size : 0);
    if (distinct > 1)
      arguments.stride[i] = static_cast<int32_t>(copied ? m.width : route.across ? m.column_stride : m.row_stride);
  }
  const bool discards = !by_row_.has(signature.main_output());
  if (discards) arguments.data[signature.main_output()] = scratch + discarded_;
  arguments.kept += row * arguments.kept_stride * size_of(compute_dtype(call_->first().dtype));
  const bool is_measured = request_.splits_columns && arguments.phase == Phase::kWrite;
  if (!call_->lacking.empty() && !is_measured) count = run_forward(route, arguments, count, scratch);
  const TensorSet scattered = route.copied & signature.written;
  Request request = request_;
  if (!discards && (scattered & signature.elements).empty()) request.address_bits = 0;
  count = run_kernels(route.family, signature, request, arguments, count);
  for (const int i : scattered) copy(call_->tensors[i], row, count, scratch + offsets_[i], /*gathers=*/false);
  return count;
}

// Computes the row inputs that a backward lacks. The block is still in the cache when the backward reads it.
int64_t RowRunner::run_forward(const Route &route, KernelArguments &arguments, int64_t count,
                               std::byte *scratch) const {
  const Signature &signature = *call_->signature;
  KernelArguments forward = {};
  forward.width = arguments.width;
  forward.scalar = arguments.scalar;
  forward.rounds_bf16 = arguments.rounds_bf16;
  // A column that the backward does not know reaches only the main output, so any will do.
  for (const int i : signature.forward->columns) forward.data[i] = arguments.data[*signature.columns];
  forward.data[signature.forward->main_output()] = scratch + discarded_;
  for (const int i : call_->lacking) arguments.data[i] = scratch + offsets_[i];
  for (const int i : signature.inputs - (signature.rows & by_row_)) {
    if (const int8_t same = signature.in_forward[i]; same >= 0) {
      forward.data[same] = arguments.data[i];
      if (signature.elements.has(i)) forward.stride[same] = arguments.stride[i];
    }
  }
  return run_kernels(route.forward, *signature.forward,
                     {request_.width, request_.rows, request_.exceeds_cache, request_.vendor, kCannotStream}, forward,
                     count);
}

int64_t most_scratch_bytes(std::span<const Kernel> family, int64_t width) {
  int64_t bytes = 0;
  for (const Kernel &kernel : family) {
    if (kernel.conditions.width.contains(width)) bytes = std::max(bytes, scratch_bytes(kernel.conditions, width));
  }
  return bytes;
}

int64_t run_kernels(std::span<const Kernel> family, const Signature &signature, Request request,
                    KernelArguments &arguments, int64_t rows) {
  if (family.empty()) return 0;
  const bool across = family[0].conditions.form.channels_first != 0;
  const auto size_of_tensor = [&](int i) {
    return size_of(signature.tensors[i].dtype_in_kernel(family[0].conditions.dtype));
  };
  for (const int i : signature.written & signature.elements) {
    request.address_bits |= reinterpret_cast<intptr_t>(arguments.data[i]) |
                            ((arguments.stride[i] | (across ? 0 : request.width)) * size_of_tensor(i));
  }
  for (int64_t done = 0;;) {
    const Kernel *kernel = select(family, request, rows - done);
    if (kernel == nullptr) return done;
    const int64_t taken = rows_taken(*kernel, rows - done);
    arguments.rows = static_cast<int32_t>(taken);
    kernel->run(&arguments);
    done += taken;
    if (done == rows) return done;
    if (request.splits_columns)
      arguments.kept += taken * arguments.kept_stride * size_of(compute_dtype(kernel->conditions.dtype));
    for (const int i : signature.all() - signature.columns) {
      const int64_t bytes = taken * (across || signature.rows.has(i) ? 1 : arguments.stride[i]) * size_of_tensor(i);
      if (arguments.data[i] != nullptr) arguments.data[i] = static_cast<std::byte *>(arguments.data[i]) + bytes;
    }
    for (const int i : signature.written & signature.elements)
      request.address_bits |= across ? taken * size_of_tensor(i) : 0;
  }
}

}  // namespace normkiln::internal

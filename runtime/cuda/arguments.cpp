#include "runtime/cuda/arguments.h"

#include <bit>

#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

class AxisWriter {
 public:
  AxisWriter(CudaArguments &arguments, size_t tensors)
      : arguments_(arguments), first_(static_cast<int32_t>(tensors * sizeof(CudaTensor) / sizeof(CudaDimension))) {}

  // Merges the dimensions from `begin` to `end` wherever their strides allow. One position gets a stride of 0.
  CudaAxis describe(const Matrix &m, int begin, int end, int64_t dense_stride, int64_t positions) {
    CudaAxis axis = {positions > 1 ? dense_stride * m.element_size : 0, used_, 0};
    if (m.strides == nullptr || m.last == 0) return axis;
    int64_t size = 1;
    for (int d = end - 1; d >= begin; d--) {
      if (m.shape[d] == 1) continue;
      const int64_t stride = m.strides[d] * m.element_size;
      if (size > 1 && stride != axis.stride * size) {
        if (used_ < kCudaDimensions) arguments_.dimensions[used_] = {size, axis.stride};
        used_++;
        axis.count++;
        size = 1;
      }
      if (size == 1) axis.stride = stride;
      size *= m.shape[d];
    }
    return axis;
  }

  CudaTensor describe(const Matrix &m) {
    if (!m.present()) return {};
    const CudaAxis rows = describe(m, 0, m.row_rank, m.width, m.rows);
    return {m.data, m.dtype, {}, {{rows, describe(m, m.row_rank, m.rank, 1, m.width)}}};
  }

  normkiln_status finish() const {
    if (used_ <= kCudaDimensions) return NORMKILN_OK;
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                         "the tensors have %d dimensions that their strides keep apart; the limit on CUDA is %d",
                         used_ - first_, kCudaDimensions - first_);
  }

 private:
  CudaArguments &arguments_;
  int32_t first_, used_ = first_;
};

uint64_t bits_in_compute_dtype(double value, normkiln_dtype dtype) {
  return dtype == NORMKILN_F64 ? std::bit_cast<uint64_t>(value) : std::bit_cast<uint32_t>(static_cast<float>(value));
}

// The lengths of the runs in which the tensors' rows come.
using Runs = std::array<int64_t, kMostRuns>;

// One position of the tensor's leading dimensions is `rows_each` rows.
bool place_rows(CudaTensor &tensor, const CudaArguments &arguments, int64_t rows_each, Runs &runs) {
  const CudaAxis axis = tensor.general.rows;
  const CudaDimension *inner = &arguments.dimensions[axis.first];
  tensor.in_runs = {axis.count > 0 ? inner->stride : axis.stride, {}};
  for (int d = 0; d < axis.count; d++) {
    rows_each *= inner[d].size;
    const auto run = std::ranges::find_if(runs, [&](int64_t length) { return length == rows_each || length == 0; });
    if (run == runs.end()) return false;
    *run = rows_each;
    const int64_t outer = d + 1 < axis.count ? inner[d + 1].stride : axis.stride;
    tensor.in_runs.jumps[run - runs.begin()] = outer - (inner[d].size * inner[d].stride);
  }
  return true;
}

bool has_aligned_rows(const CudaTensor &t, const Conditions &kernel) {
  int64_t low_bits = reinterpret_cast<intptr_t>(t.data) | t.in_runs.stride;
  for (const int64_t jump : t.in_runs.jumps) low_bits |= jump;
  return low_bits % std::min(columns_per_access(kernel) * size_of(t.dtype), kVectorBytes) == 0;
}

// False if the kernel cannot reach the tensor's columns or groups.
bool place_columns(const Signature &signature, int tensor, const CudaAxis &columns, int64_t width,
                   const Conditions &kernel, CudaTensor &t) {
  if (signature.grouped.has(tensor)) {
    t.group_stride = static_cast<int32_t>(columns.stride);
    return t.group_stride == columns.stride;
  }
  t.repeats = may_repeat_along_columns(signature, tensor) && columns.count == 0 && columns.stride == 0 ? 1 : 0;
  const bool is_dense = width == 1 || (columns.count == 0 && columns.stride == size_of(t.dtype));
  return t.repeats != 0 || (is_dense && has_aligned_rows(t, kernel));
}

}  // namespace

normkiln_status fill_cuda_arguments(const Call &call, CudaArguments &arguments) {
  const Signature &signature = *call.signature;
  const Matrix &x = call.first();
  AxisWriter axes(arguments, signature.tensors.size());
  for (const int i : signature.all())
    arguments.tensors[i] = call.present.has(i) ? axes.describe(call.tensors[i]) : CudaTensor();
  for (size_t i = 0; i < signature.scalars.size(); i++)
    arguments.scalar[i] = bits_in_compute_dtype(call.scalars[i], x.dtype);
  arguments.rows = call.group_rows();
  arguments.width = static_cast<int32_t>(x.width);
  arguments.inverse_width = bits_in_compute_dtype(1 / static_cast<double>(x.width), x.dtype);
  return axes.finish();
}

int64_t fill_totals_arguments(const Call &call, TensorSet targets, const void *sums, int64_t parts, int64_t part_stride,
                              CudaArguments &arguments) {
  // The targets' leading dimensions twice: those that they keep, and then those that they add up, with the parts.
  const Matrix &like = call.tensors[*targets];
  const int rank = like.row_rank;
  std::array<int64_t, (2 * NORMKILN_MAX_RANK) + 1> shape, strides, target_shape;
  int64_t stride = parts * part_stride, distinct = 1;
  shape[2 * rank] = arguments.parts = parts;
  strides[2 * rank] = part_stride;
  for (int d = rank - 1; d >= 0; stride *= like.shape[d--]) {
    const bool is_added = like.repeats_along(d);
    shape[d] = is_added ? 1 : like.shape[d];
    shape[rank + d] = is_added ? like.shape[d] : 1;
    strides[d] = strides[rank + d] = stride;
    (is_added ? arguments.parts : distinct) *= like.shape[d];
  }
  Matrix partial = like;
  partial.data = static_cast<std::byte *>(const_cast<void *>(sums));
  partial.element_size = size_of(partial.dtype = compute_dtype(call.first().dtype));
  partial.rank = (2 * rank) + 1;
  partial.shape = shape.data();
  partial.strides = strides.data();

  AxisWriter axes(arguments, 1 + targets.size());
  int next = 0;
  arguments.tensors[next++] = axes.describe(partial);
  for (const int i : targets) {
    Matrix target = call.tensors[i];
    if (!call.broadcast.empty()) {
      std::copy(target.shape + rank, target.shape + target.rank,
                std::copy_n(shape.begin(), rank, target_shape.begin()));
      target.shape = target_shape.data();
    }
    arguments.tensors[next++] = axes.describe(target);
  }
  arguments.width = static_cast<int32_t>(like.width);
  return distinct;
}

bool fit_to_chunks(const Signature &signature, const Conditions &kernel, int64_t rows, CudaArguments &arguments) {
  if (rows > INT32_MAX) return false;
  Runs runs = {};
  normkiln_dtype of_columns{};
  std::array<CudaTensor, kMostTensors> fitted;
  const TensorSet reached = signature.all() - signature.summed;
  for (const int i : reached) {
    CudaTensor &t = fitted[i] = arguments.tensors[i];
    if (t.dtype == 0) continue;
    const bool is_column = signature.columns.has(i);
    if (is_column && of_columns != 0 && of_columns != t.dtype) return false;
    if (is_column) of_columns = t.dtype;
    const CudaAxis columns = t.general.columns;
    if (!place_rows(t, arguments, is_column ? arguments.rows : 1, runs)) return false;
    if (!signature.rows.has(i) && !place_columns(signature, i, columns, arguments.width, kernel, t)) return false;
  }
  for (const int i : reached) arguments.tensors[i] = fitted[i];
  for (int i = 0; i < kMostRuns; i++) arguments.run_reciprocals[i] = runs[i] == 0 ? 0 : (UINT64_MAX / runs[i]) + 1;
  return true;
}

CudaTensor dense_row_values(const void *data, normkiln_dtype dtype) {
  return {data, compute_dtype(dtype), {}, {{{size_of(compute_dtype(dtype)), 0, 0}, {}}}};
}

}  // namespace normkiln::internal

#include "runtime/cuda/arguments.h"

#include <bit>

#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

class AxisWriter {
 public:
  explicit AxisWriter(CudaArguments &arguments) : dimensions_(arguments.dimensions) {}

  // Merges the dimensions from `begin` to `end` wherever their strides allow. One position gets a stride of 0.
  CudaAxis describe(const Matrix &m, int begin, int end, int64_t dense_stride, int64_t positions) {
    CudaAxis axis = {positions > 1 ? dense_stride * m.element_size : 0, used_, 0};
    if (m.strides == nullptr || m.last == 0) return axis;
    int64_t size = 1;
    for (int d = end - 1; d >= begin; d--) {
      if (m.shape[d] == 1) continue;
      const int64_t stride = m.strides[d] * m.element_size;
      if (size > 1 && stride != axis.stride * size) {
        if (fits(used_ + 1)) dimensions_[used_] = {size, axis.stride};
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
    return {m.data, m.dtype, rows, describe(m, m.row_rank, m.rank, 1, m.width), 0, 0};
  }

  normkiln_status finish() const {
    if (fits(used_)) return NORMKILN_OK;
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                         "the tensors have %d dimensions that their strides keep apart; the limit on CUDA is %zu",
                         used_, dimensions_.size());
  }

 private:
  bool fits(size_t count) const { return count <= dimensions_.size(); }

  decltype(CudaArguments::dimensions) &dimensions_;
  int32_t used_ = 0;
};

uint64_t bits_in_compute_dtype(double value, normkiln_dtype dtype) {
  return dtype == NORMKILN_F64 ? std::bit_cast<uint64_t>(value) : std::bit_cast<uint32_t>(static_cast<float>(value));
}

// Rows may come in runs, as the heads of a token do in a packed QKV, if all tensors agree on the length of a run.
bool place_rows(CudaTensor &tensor, const CudaArguments &arguments, int64_t &run) {
  tensor.row_stride = tensor.rows.stride;
  if (tensor.rows.count == 0) return true;
  const CudaDimension inner = arguments.dimensions[tensor.rows.first];
  if (tensor.rows.count > 1 || (run != 0 && run != inner.size) || arguments.rows > UINT32_MAX) return false;
  run = inner.size;
  tensor.row_stride = inner.stride;
  tensor.run_jump = tensor.rows.stride - (run * inner.stride);
  return true;
}

}  // namespace

normkiln_status fill_cuda_arguments(const Call &call, CudaArguments &arguments) {
  AxisWriter axes(arguments);
  arguments.x = axes.describe(call.x);
  arguments.dy = axes.describe(call.dy);
  arguments.addend = axes.describe(call.addend);
  arguments.out = axes.describe(call.out);
  arguments.sum = axes.describe(call.sum);
  arguments.weight = axes.describe(call.weight);
  arguments.bias = axes.describe(call.bias);
  arguments.mean = axes.describe(call.mean);
  arguments.rstd = axes.describe(call.rstd);
  arguments.dweight = axes.describe(call.dweight);
  arguments.dbias = axes.describe(call.dbias);
  arguments.rows = call.x.rows;
  arguments.width = static_cast<int32_t>(call.x.width);
  arguments.eps = bits_in_compute_dtype(call.eps, call.x.dtype);
  arguments.inverse_width = bits_in_compute_dtype(1 / static_cast<double>(call.x.width), call.x.dtype);
  return axes.finish();
}

bool fit_to_registers(Access access, CudaArguments &arguments) {
  int64_t run = 0;
  for (CudaTensor *statistic : {&arguments.mean, &arguments.rstd}) {
    if (!place_rows(*statistic, arguments, run)) return false;
  }
  for (CudaTensor *t : {&arguments.x, &arguments.dy, &arguments.addend, &arguments.out, &arguments.sum,
                        &arguments.weight, &arguments.bias}) {
    if (t->dtype == 0) continue;
    const bool adjacent = t->columns.count == 0 && t->columns.stride == size_of(t->dtype);
    if (!(adjacent || arguments.width == 1) || !place_rows(*t, arguments, run)) return false;
    const int64_t low_bits = reinterpret_cast<intptr_t>(t->data) | t->row_stride | t->run_jump;
    if (access == Access::kVector && low_bits % kVectorBytes != 0) return false;
  }
  arguments.run_reciprocal = run == 0 ? 0 : (UINT64_MAX / run) + 1;
  return true;
}

CudaTensor dense_statistic(const void *data, normkiln_dtype dtype) {
  return {data, compute_dtype(dtype), {size_of(compute_dtype(dtype)), 0, 0}, {}, 0, 0};
}

}  // namespace normkiln::internal

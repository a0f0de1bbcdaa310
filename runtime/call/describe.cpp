// Checks what a caller's structs say, apart from their data pointers.
#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "runtime/call/call.h"
#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

constexpr size_t kLargestStruct = 4096;
constexpr int64_t kMostElements = int64_t{1} << 56;
constexpr normkiln_dtype kAbsent{};

// Reads a struct of another release.
[[gnu::cold, gnu::noinline]] normkiln_status resize_struct(const char *name, const void *given, size_t given_size,
                                                           void *known, size_t known_size) {
  if (given_size > kLargestStruct) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s.struct_size is %zu; expected about %zu", name, given_size,
                         known_size);
  }
  for (size_t i = known_size; i < given_size; i++) {
    if (static_cast<const char *>(given)[i] == 0) continue;
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%s sets byte %zu, but this release knows only the first %zu", name, i,
                         known_size);
  }
  std::memset(known, 0, known_size);
  std::memcpy(known, given, std::min(given_size, known_size));
  return NORMKILN_OK;
}

template <typename Args>
normkiln_status read_args(const Args *&args, Args &resized) {
  if (args == nullptr) return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "args is null");
  if (args->struct_size != sizeof(Args)) [[unlikely]] {
    if (args->struct_size == 0)
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "args.struct_size is 0; expected sizeof(args)");
    NORMKILN_TRY(resize_struct("args", args, args->struct_size, &resized, sizeof(Args)));
    args = &resized;
  }
  if (args->op == NORMKILN_LAYER_NORM || args->op == NORMKILN_RMS_NORM) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "op is %d; expected NORMKILN_LAYER_NORM or NORMKILN_RMS_NORM", args->op);
}

normkiln_status read_context(const normkiln_context *given, normkiln_context &context) {
  context = {};
  if (given == nullptr) return NORMKILN_OK;
  if (given->struct_size == sizeof(context)) [[likely]] {
    context = *given;
  } else if (given->struct_size == 0) {
    // A context that is all zero means what a null one does. Any other has had its size forgotten.
    if (given->device == NORMKILN_CPU && given->parallel_for == nullptr && given->threads == 0 &&
        given->workspace == nullptr)
      return NORMKILN_OK;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.struct_size is 0; expected sizeof(context)");
  } else {
    NORMKILN_TRY(resize_struct("context", given, given->struct_size, &context, sizeof(context)));
  }
  if (context.device == NORMKILN_CUDA) return NORMKILN_OK;
  if (context.device != NORMKILN_CPU) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.device is %d; expected NORMKILN_CPU or NORMKILN_CUDA",
                         context.device);
  }
  if (context.threads < 0) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.threads is %" PRId64 "; expected 0 or more",
                         context.threads);
  }
  if (context.threads > 1 && context.parallel_for == nullptr) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.threads is %" PRId64 ", but parallel_for is null",
                         context.threads);
  }
  return NORMKILN_OK;
}

// Takes over a tensor's own fields, and checks those that need no other tensor.
template <typename Tensor>
normkiln_status read(const char *name, const Tensor &tensor, Matrix &matrix) {
  matrix.name = name;
  matrix.dtype = tensor.dtype;
  if (tensor.dtype == kAbsent && tensor.data == nullptr) return NORMKILN_OK;
  if (tensor.dtype < NORMKILN_F32 || tensor.dtype > NORMKILN_F64) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has the unknown dtype %d; expected f32, f16, bf16 or f64", name,
                         tensor.dtype);
  }
  if (tensor.rank < 0 || tensor.rank > NORMKILN_MAX_RANK) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has rank %d; expected 0 to %d", name, tensor.rank,
                         NORMKILN_MAX_RANK);
  }
  if (tensor.rank > 0 && tensor.shape == nullptr) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has rank %d, but its shape is null", name, tensor.rank);
  }
  matrix.data = static_cast<std::byte *>(const_cast<void *>(static_cast<const void *>(tensor.data)));
  matrix.rank = tensor.rank;
  matrix.shape = tensor.shape;
  matrix.strides = tensor.strides;
  matrix.element_size = size_of(tensor.dtype);
  return NORMKILN_OK;
}

normkiln_status require(const Matrix &matrix) {
  return matrix.present() ? NORMKILN_OK
                          : NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is absent; it needs a dtype", matrix.name);
}

ShapeText shape_of(const Matrix &matrix) { return {matrix.shape, matrix.rank}; }

normkiln_status lay_out(Matrix &matrix, int row_rank, int64_t rows, int64_t width) {
  matrix.row_rank = row_rank;
  matrix.run = matrix.rows = rows;
  matrix.row_stride = matrix.width = width;
  matrix.dense_rows = true;
  matrix.column_stride = 1;
  matrix.first = 0;
  matrix.last = rows * width * matrix.element_size;
  if (matrix.strides == nullptr || matrix.last == 0 || matrix.follow_strides()) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has strides %s, which overflow with shape %s", matrix.name,
                       ShapeText(matrix.strides, matrix.rank).c_str(), shape_of(matrix).c_str());
}

normkiln_status describe_x(Matrix &x, int normalized_rank) {
  NORMKILN_TRY(require(x));
  if (normalized_rank < 0) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "normalized_rank is %d; expected 0 or more", normalized_rank);
  }
  const int row_rank = x.rank - std::max(normalized_rank, 1);
  if (row_rank < 0) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                         "x has shape %s, but the last %d of its dimensions are to be normalised", shape_of(x).c_str(),
                         std::max(normalized_rank, 1));
  }
  int64_t rows = 1, width = 1, product = 1;  // the product leaves out zeros, so that it bounds the other two
  for (int d = 0; d < x.rank; d++) {
    if (x.shape[d] < 0) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "x has shape %s; expected no negative size", shape_of(x).c_str());
    }
    if (__builtin_mul_overflow(product, std::max<int64_t>(x.shape[d], 1), &product) || product > kMostElements) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT,
                           "x has shape %s, whose product overflows the limit of 2^56 elements", shape_of(x).c_str());
    }
    (d < row_rank ? rows : width) *= x.shape[d];
  }
  if (width > NORMKILN_MAX_WIDTH) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "x of shape %s has a width of %" PRId64 "; the limit is %d",
                         shape_of(x).c_str(), width, NORMKILN_MAX_WIDTH);
  }
  return lay_out(x, row_rank, rows, width);
}

// A plain loop, since std::equal calls memcmp, which costs more than these few sizes do.
bool same_sizes(const int64_t *a, const int64_t *b, int count) {
  for (int d = 0; d < count; d++) {
    if (a[d] != b[d]) return false;
  }
  return true;
}

normkiln_status expect_dtype(const Matrix &matrix, const Matrix &x, normkiln_dtype one, normkiln_dtype other) {
  if (matrix.dtype == one || matrix.dtype == other) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected %s%s%s, since x is %s", matrix.name,
                       name_of(matrix.dtype), name_of(one), one == other ? "" : " or ",
                       one == other ? "" : name_of(other), name_of(x.dtype));
}

template <typename Tensor>
normkiln_status describe_like_x(const char *name, const Tensor &tensor, const Matrix &x, Matrix &matrix) {
  NORMKILN_TRY(read(name, tensor, matrix));
  if (!matrix.present()) return NORMKILN_OK;
  NORMKILN_TRY(expect_dtype(matrix, x, x.dtype, x.dtype));
  if (matrix.rank == x.rank && same_sizes(matrix.shape, x.shape, x.rank)) {
    return lay_out(matrix, x.row_rank, x.rows, x.width);
  }
  return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but x has shape %s", name, shape_of(matrix).c_str(),
                       shape_of(x).c_str());
}

// Out of line, since most calls go without.
[[gnu::noinline]] normkiln_status describe_rare(const char *name, const normkiln_input &tensor, const Matrix &x,
                                                Matrix &matrix) {
  return describe_like_x(name, tensor, x, matrix);
}

template <typename Tensor>
normkiln_status describe_optional(const char *name, const Tensor &tensor, const Matrix &x, Matrix &matrix) {
  matrix.dtype = kAbsent;
  if (tensor.dtype == kAbsent && tensor.data == nullptr) return NORMKILN_OK;
  return describe_rare(name, {tensor.data, tensor.dtype, tensor.rank, tensor.shape, tensor.strides}, x, matrix);
}

template <typename Tensor>
normkiln_status describe_parameter(const char *name, const Tensor &tensor, const Matrix &x, Matrix &matrix) {
  NORMKILN_TRY(read(name, tensor, matrix));
  if (!matrix.present()) return NORMKILN_OK;
  NORMKILN_TRY(expect_dtype(matrix, x, x.dtype, compute_dtype(x.dtype)));
  const int rank = x.rank - x.row_rank;
  if (matrix.rank == rank && same_sizes(matrix.shape, x.shape + x.row_rank, rank))
    return lay_out(matrix, 0, 1, x.width);
  return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but the last %d dimension%s of x %s %s %s", name,
                       shape_of(matrix).c_str(), rank, rank == 1 ? "" : "s", shape_of(x).c_str(),
                       rank == 1 ? "is" : "are", ShapeText(x.shape + x.row_rank, rank).c_str());
}

bool has_one_value_per_row(const Matrix &matrix, const Matrix &x) {
  if (matrix.rank == 1 && matrix.shape[0] == x.rows) return true;
  return matrix.rank >= x.row_rank && matrix.rank <= x.rank && same_sizes(matrix.shape, x.shape, x.row_rank) &&
         std::all_of(matrix.shape + x.row_rank, matrix.shape + matrix.rank, [](int64_t size) { return size == 1; });
}

template <typename Tensor>
normkiln_status describe_statistic(const char *name, const Tensor &tensor, const Matrix &x, Matrix &matrix) {
  NORMKILN_TRY(read(name, tensor, matrix));
  if (!matrix.present()) return NORMKILN_OK;
  NORMKILN_TRY(expect_dtype(matrix, x, compute_dtype(x.dtype), compute_dtype(x.dtype)));
  if (has_one_value_per_row(matrix, x)) return lay_out(matrix, matrix.rank, x.rows, 1);
  return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                       "%s has shape %s; expected (%" PRId64
                       "), or x's leading dimensions %s with or without trailing ones",
                       name, shape_of(matrix).c_str(), x.rows, ShapeText(x.shape, x.row_rank).c_str());
}

template <typename Args>
normkiln_status describe_shared(const Args &args, const normkiln_context *context, Call &call) {
  call.op = args.op;
  call.eps = args.eps;
  NORMKILN_TRY(read_context(context, call.context));
  NORMKILN_TRY(read("x", args.x, call.x));
  NORMKILN_TRY(describe_x(call.x, args.normalized_rank));
  NORMKILN_TRY(describe_parameter("weight", args.weight, call.x, call.weight));
  NORMKILN_TRY(describe_statistic("mean", args.mean, call.x, call.mean));
  return describe_statistic("rstd", args.rstd, call.x, call.rstd);
}

normkiln_status refuse_what_op_lacks(const Call &call, const Matrix &bias) {
  if (call.op == NORMKILN_LAYER_NORM || !(bias.present() || call.mean.present())) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is given, but RMSNorm has none; expected it to be absent",
                       bias.present() ? bias.name : call.mean.name);
}

}  // namespace

normkiln_status describe(const normkiln_forward_args *args, const normkiln_context *context, Call &call) {
  normkiln_forward_args resized;
  NORMKILN_TRY(read_args(args, resized));
  call.pass = Pass::kForward;
  call.dy.dtype = call.dweight.dtype = call.dbias.dtype = kAbsent;
  NORMKILN_TRY(describe_shared(*args, context, call));
  NORMKILN_TRY(describe_parameter("bias", args->bias, call.x, call.bias));
  NORMKILN_TRY(refuse_what_op_lacks(call, call.bias));
  if (call.weight.present() && call.bias.present() && call.weight.dtype != call.bias.dtype) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "bias has dtype %s; expected the weight's, %s",
                         name_of(call.bias.dtype), name_of(call.weight.dtype));
  }
  NORMKILN_TRY(describe_like_x("y", args->y, call.x, call.out));
  NORMKILN_TRY(describe_optional("residual", args->residual, call.x, call.addend));
  NORMKILN_TRY(describe_optional("sum", args->sum, call.x, call.sum));
  if (call.sum.present() && !call.addend.present()) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "sum is given, but residual is absent; expected a residual to add");
  }
  return require(call.out);
}

normkiln_status describe(const normkiln_backward_args *args, const normkiln_context *context, Call &call) {
  normkiln_backward_args resized;
  NORMKILN_TRY(read_args(args, resized));
  call.pass = Pass::kBackward;
  call.bias.dtype = call.sum.dtype = kAbsent;
  NORMKILN_TRY(describe_shared(*args, context, call));
  NORMKILN_TRY(describe_like_x("dy", args->dy, call.x, call.dy));
  NORMKILN_TRY(require(call.dy));
  NORMKILN_TRY(describe_like_x("dx", args->dx, call.x, call.out));
  NORMKILN_TRY(describe_parameter("dweight", args->dweight, call.x, call.dweight));
  NORMKILN_TRY(describe_parameter("dbias", args->dbias, call.x, call.dbias));
  NORMKILN_TRY(describe_optional("dsum", args->dsum, call.x, call.addend));
  return refuse_what_op_lacks(call, call.dbias);
}

}  // namespace normkiln::internal

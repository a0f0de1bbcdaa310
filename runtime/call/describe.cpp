// Checks what a caller's structs say, apart from their data pointers.
#include <algorithm>
#include <cinttypes>
#include <numeric>

#include "runtime/call/call.h"
#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 56;

[[gnu::cold, gnu::noinline]] normkiln_status refuse_size(const char *name, size_t given, size_t size) {
  if (given == 0)
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s.struct_size is 0; expected sizeof(%s)", name, name);
  return NORMKILN_FAIL(
      NORMKILN_INVALID_ARGUMENT,
      "%s.struct_size is %zu; expected %zu. Set it to sizeof(%s), and recompile with this library's header", name,
      given, size, name);
}

normkiln_status read_context(const normkiln_context *given, normkiln_context &context) {
  context = {};
  if (given == nullptr) return NORMKILN_OK;
  if (given->struct_size != sizeof(context)) [[unlikely]] {
    // A context that is all zero means what a null one does.
    const bool is_zero = given->struct_size == 0 && given->device == NORMKILN_CPU && given->parallel_for == nullptr &&
                         given->threads == 0 && given->workspace == nullptr;
    return is_zero ? NORMKILN_OK : refuse_size("context", given->struct_size, sizeof(context));
  }
  context = *given;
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
normkiln_status read(const char *name, const normkiln_input &tensor, Matrix &matrix) {
  if (tensor.dtype < NORMKILN_F32 || tensor.dtype > kLastDtype) {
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
  matrix.name = name;
  matrix.data = static_cast<std::byte *>(const_cast<void *>(tensor.data));
  matrix.dtype = tensor.dtype;
  matrix.rank = tensor.rank;
  matrix.shape = tensor.shape;
  matrix.strides = tensor.strides;
  matrix.element_size = size_of(tensor.dtype);
  return NORMKILN_OK;
}

ShapeText shape_of(const Matrix &matrix) { return {matrix.shape, matrix.rank}; }

void lay_out(Matrix &matrix, int row_rank, int64_t rows, int64_t width) {
  matrix.row_rank = row_rank;
  matrix.run = matrix.rows = rows;
  matrix.row_stride = matrix.width = width;
  matrix.dense_rows = true;
  matrix.column_stride = 1;
  matrix.first = 0;
  matrix.last = rows * width * matrix.element_size;
}

normkiln_status describe_first(Matrix &x, int normalized_rank) {
  if (x.dtype > NORMKILN_F64) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected f32, f16, bf16 or f64", x.name,
                         name_of(x.dtype));
  }
  if (normalized_rank < 0) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "normalized_rank is %d; expected 0 or more", normalized_rank);
  }
  const int row_rank = x.rank - std::max(normalized_rank, 1);
  if (row_rank < 0) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                         "%s has shape %s, but the last %d of its dimensions are to be normalised", x.name,
                         shape_of(x).c_str(), std::max(normalized_rank, 1));
  }
  int64_t rows = 1, width = 1, product = 1;  // the product leaves out zeros, so that it bounds the other two
  for (int d = 0; d < x.rank; d++) {
    if (x.shape[d] < 0) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has shape %s; expected no negative size", x.name,
                           shape_of(x).c_str());
    }
    if (__builtin_mul_overflow(product, std::max<int64_t>(x.shape[d], 1), &product) || product > kMostElements) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT,
                           "%s has shape %s, whose product overflows the limit of 2^56 elements", x.name,
                           shape_of(x).c_str());
    }
    if (d < row_rank) {
      rows *= x.shape[d];
    } else {
      width *= x.shape[d];
    }
  }
  if (width > NORMKILN_MAX_WIDTH) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s of shape %s has a width of %" PRId64 "; the limit is %d",
                         x.name, shape_of(x).c_str(), width, NORMKILN_MAX_WIDTH);
  }
  lay_out(x, row_rank, rows, width);
  return NORMKILN_OK;
}

[[gnu::cold, gnu::noinline]] normkiln_status refuse_shape(const Operand &operand, const Matrix &m, const Matrix &x,
                                                          int64_t width) {
  const Kind kind = operand.kind;
  if (kind == Kind::kGroup) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                         "%s has shape %s; expected %s's leading dimensions %s, and then %" PRId64, m.name,
                         shape_of(m).c_str(), x.name, ShapeText(x.shape, x.row_rank).c_str(), width);
  }
  if (kind == Kind::kElement) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but %s has shape %s", m.name, shape_of(m).c_str(),
                         x.name, shape_of(x).c_str());
  }
  if (kind == Kind::kRow) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                         "%s has shape %s; expected (%" PRId64
                         "), or %s's leading dimensions %s with or without trailing ones%s",
                         m.name, shape_of(m).c_str(), x.rows, x.name, ShapeText(x.shape, x.row_rank).c_str(),
                         operand.broadcasts ? ", and with 1 for any that it shares" : "");
  }
  const int rank = x.rank - x.row_rank;
  return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but the last %d dimension%s of %s %s %s %s%s", m.name,
                       shape_of(m).c_str(), rank, rank == 1 ? "" : "s", x.name, shape_of(x).c_str(),
                       rank == 1 ? "is" : "are", ShapeText(x.shape + x.row_rank, rank).c_str(),
                       operand.broadcasts ? ", and any before them have to be 1 or the same" : "");
}

[[gnu::cold, gnu::noinline]] normkiln_status refuse_dtype(const Operand &operand, const Matrix &m, const Matrix &x) {
  const normkiln_dtype usual = operand.dtype_in_kernel(x.dtype);
  const bool either = usual != x.dtype && operand.allows(x.dtype, x.dtype);
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected %s%s%s, since %s is %s", m.name,
                       name_of(m.dtype), either ? name_of(x.dtype) : "", either ? " or " : "", name_of(usual), x.name,
                       name_of(x.dtype));
}

// A column's dimensions align with the lead's from the right, and a row's from the left. False if they do not fit.
bool find_differing(Kind kind, const Matrix &m, const Matrix &x, uint64_t &differs) {
  differs = 0;
  const bool is_column = kind == Kind::kColumn;
  const bool is_flat = !is_column && fits(kind, m, x, x.row_rank, x.rows);
  if (m.rank > x.rank && !is_flat) return false;
  for (int d = 0; d < x.rank; d++) {
    const int own = is_column ? d - x.rank + m.rank : d;
    const int64_t size = is_flat ? (d < x.row_rank ? x.shape[d] : 1) : own >= 0 && own < m.rank ? m.shape[own] : 1;
    if (d >= x.row_rank ? own < 0 || size != (is_column ? x.shape[d] : 1) : size != 1 && size != x.shape[d])
      return false;
    if (d < x.row_rank && size != 1) differs |= uint64_t{1} << d;
  }
  return is_column || is_flat || m.rank >= x.row_rank || differs == 0;
}

normkiln_status describe_other(int index, Call &call) {
  const Operand &operand = call.signature->tensors[index];
  Matrix &m = call.tensors[index];
  const Matrix &x = call.first();
  if (!operand.allows(m.dtype, x.dtype)) return refuse_dtype(operand, m, x);
  const int64_t width = call.signature->width_of(index, x.width);
  const bool is_group = operand.kind == Kind::kGroup;
  if (is_group             ? m.rank != x.row_rank + 1 || m.shape[x.row_rank] != width ||
                                 !std::equal(m.shape, m.shape + x.row_rank, x.shape)
      : operand.broadcasts ? !find_differing(operand.kind, m, x, call.differs[index])
                           : !fits(operand.kind, m, x, x.row_rank, x.rows))
    return refuse_shape(operand, m, x, width);
  if (operand.needs_columns && x.width == 0 && x.rows != 0) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%s has shape %s, but %s needs rows that have columns", x.name,
                         shape_of(x).c_str(), m.name);
  }
  const int row_rank = m.rank - (operand.kind == Kind::kRow ? 0 : is_group ? 1 : x.rank - x.row_rank);
  const int64_t rows = std::accumulate(m.shape, m.shape + row_rank, int64_t{1}, std::multiplies());
  lay_out(m, row_rank, rows, width);
  call.broadcast.add(index, rows != (operand.kind == Kind::kColumn ? 1 : x.rows));

  if (const int8_t like = operand.shape_like;
      like >= 0 && call.tensors[like].present() && operand.broadcasts && call.differs[like] != call.differs[index]) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but %s has shape %s", m.name, shape_of(m).c_str(),
                         call.tensors[like].name, shape_of(call.tensors[like]).c_str());
  }
  if (operand.dtype_like >= 0) {
    const Matrix &like = call.tensors[operand.dtype_like];
    if (like.present() && like.dtype != m.dtype) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected the %s's, %s", m.name,
                           name_of(m.dtype), like.name, name_of(like.dtype));
    }
  }
  if (operand.needs < 0 || call.tensors[operand.needs].present()) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is given, but %s is absent; expected both", m.name,
                       call.signature->tensors[operand.needs].name);
}

// Those that a backward does not read, because no row output has a gradient.
TensorSet spared_tensors(const Signature &signature, const void *args, normkiln_dtype dtype) {
  TensorSet spared;
  for (const int i : signature.gradients & signature.rows) {
    if (is_given(signature.tensors[i], args)) return {};
  }
  for (const int i : signature.spared) spared.add(i, (signature.tensors[i].spared_in & bit_of(dtype)) != 0);
  return spared;
}

}  // namespace

normkiln_status check_struct_size(const void *args, size_t size) {
  if (args == nullptr) return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "args is null");
  const auto given = read_field<size_t>(args, 0);
  if (given == size) [[likely]]
    return NORMKILN_OK;
  return refuse_size("args", given, size);
}

normkiln_status describe(const Signature &signature, const void *args, const normkiln_context *context, Call &call) {
  NORMKILN_TRY(read_context(context, call.context));
  call.signature = &signature;
  for (size_t i = 0; i < signature.scalars.size(); i++)
    call.scalars[i] = read_field<double>(args, signature.scalars[i].offset);
  call.accumulates = signature.layout.accumulate != 0 && read_field<int32_t>(args, signature.layout.accumulate) != 0;
  call.lead = find_lead(signature, args);
  call.present = call.broadcast = {};
  Matrix &x = call.tensors[call.lead];
  const Operand &lead = signature.tensors[call.lead];
  if (!is_given(lead, args))
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is absent; it needs a dtype", lead.name);
  NORMKILN_TRY(read(lead.name, read_field(args, lead.offset), x));
  NORMKILN_TRY(describe_first(x, read_field<int32_t>(args, signature.layout.normalized_rank)));
  if (const int multiple = signature.neighbours.width_multiple(); (x.width & (multiple - 1)) != 0) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                         "%s has a width of %" PRId64 "; expected a multiple of %d, for the op's %s", x.name, x.width,
                         multiple, multiple == 2 ? "rotation" : "groups");
  }
  const TensorSet spared = spared_tensors(signature, args, x.dtype), used = signature.used_in[x.dtype - 1] - spared;
  for (const int i : signature.all()) {
    const Operand &operand = signature.tensors[i];
    Matrix &m = call.tensors[i];
    if (!is_given(operand, args)) {
      m.dtype = {};
      if (operand.optional || !used.has(i)) continue;
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is absent; it needs a dtype", operand.name);
    }
    call.present.add(i, used.has(i));
    if (i != call.lead) {
      NORMKILN_TRY(read(operand.name, read_field(args, operand.offset), m));
      NORMKILN_TRY(describe_other(i, call));
    }
    if (m.strides == nullptr || m.last == 0) continue;
    if (!m.follow_strides()) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has strides %s, which overflow with shape %s", m.name,
                           ShapeText(m.strides, m.rank).c_str(), shape_of(m).c_str());
    }
  }
  call.broadcast = call.broadcast & call.present;
  for (const int i : spared &signature.columns) call.tensors[i].dtype = {};
  call.lacking = is_norm(signature.op) ? (signature.rows & signature.inputs) - call.present : TensorSet();
  return NORMKILN_OK;
}

}  // namespace normkiln::internal

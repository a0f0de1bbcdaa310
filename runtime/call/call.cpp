#include "runtime/call/call.h"

#include "runtime/call/error.h"

namespace normkiln::internal {

normkiln_status Call::lay_out() {
  context = given_context != nullptr ? *given_context : normkiln_context{};
  for (size_t i = 0; i < signature->scalars.size(); i++)
    scalars[i] = read_field<double>(args, signature->scalars[i].offset);
  lacking = is_norm(signature->op) ? (signature->rows & signature->inputs) - present : TensorSet();
  groups = 1, groups_interleave = false;
  const int column_rank = field(lead).rank - row_rank;
  for (const int i : signature->all()) {
    const Kind kind = signature->tensors[i].kind;
    Matrix &m = tensors[i];
    m.dtype = {};
    if (!(kind == Kind::kColumn ? present : given).has(i)) continue;
    const GivenTensor &t = field(i);
    m.name = signature->tensors[i].name;
    m.data = static_cast<std::byte *>(const_cast<void *>(t.data));
    m.dtype = t.dtype, m.rank = t.rank, m.shape = t.shape, m.strides = t.strides;
    m.element_size = size_of(t.dtype);
    m.row_rank = t.rank - (kind == Kind::kRow ? 0 : kind == Kind::kGroup ? 1 : column_rank);
    m.rows = 1;
    for (int d = 0; d < m.row_rank; d++) m.rows *= t.shape[d];
    m.run = m.rows;
    m.row_stride = m.width = signature->width_of(i, width);
    m.dense_rows = true;
    m.column_stride = 1;
    m.first = 0, m.last = bytes[i];
    if (m.strides == nullptr || m.last == 0 || m.follow_strides()) continue;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has strides %s, which overflow with shape %s", m.name,
                         ShapeText(m.strides, m.rank).c_str(), ShapeText(m.shape, m.rank).c_str());
  }
  return NORMKILN_OK;
}

}  // namespace normkiln::internal

#include "runtime/call/description.h"

#include <numeric>

namespace normkiln::internal {
namespace {

// A column's dimensions align with the lead's from the right, and a row's from the left. False if they do not fit.
bool find_differing(Kind kind, const GivenTensor &t, const Description &call, uint64_t &differs) {
  const GivenTensor &x = call.field(call.lead);
  const bool is_column = kind == Kind::kColumn;
  differs = 0;
  if (t.rank > x.rank) return false;
  for (int d = 0; d < x.rank; d++) {
    const int own = is_column ? d - x.rank + t.rank : d;
    const int64_t size = own >= 0 && own < t.rank ? t.shape[own] : 1;
    if (d >= call.row_rank ? own < 0 || size != (is_column ? x.shape[d] : 1) : size != 1 && size != x.shape[d])
      return false;
    if (d < call.row_rank && size != 1) differs |= uint64_t{1} << d;
  }
  return is_column || t.rank >= call.row_rank || differs == 0;
}

}  // namespace

bool is_contiguous(const GivenTensor &tensor) {
  int64_t stride = 1;
  for (int d = tensor.rank - 1; d >= 0; stride *= tensor.shape[d--]) {
    if (tensor.strides[d] != stride && tensor.shape[d] != 1) return false;
  }
  return true;
}

// A backward does not read them if no row output has a gradient.
TensorSet spared_tensors(const Description &call) {
  const Signature &signature = *call.signature;
  TensorSet spared;
  for (const int i : signature.gradients & signature.rows) {
    if (is_given(signature.tensors[i], call.args)) return {};
  }
  for (const int i : signature.spared) spared.add(i, (signature.tensors[i].spared_in & bit_of(call.dtype)) != 0);
  return spared;
}

bool has_other_shape(int tensor, Description &call) {
  const Kind kind = call.signature->tensors[tensor].kind;
  const GivenTensor &t = call.field(tensor), &x = call.field(call.lead);
  if (t.rank < 0 || (t.rank > 0 && t.shape == nullptr)) return false;
  if (kind == Kind::kGroup) {
    const int64_t width = call.signature->width_of(tensor, call.width);
    call.bytes[tensor] = call.rows * width * size_of(t.dtype);
    return t.rank == call.row_rank + 1 && t.shape[call.row_rank] == width &&
           std::equal(t.shape, t.shape + call.row_rank, x.shape);
  }
  if (!find_differing(kind, t, call, call.differs[tensor])) return false;
  const int row_rank = t.rank - (kind == Kind::kRow ? 0 : x.rank - call.row_rank);
  const int64_t rows = std::accumulate(t.shape, t.shape + row_rank, int64_t{1}, std::multiplies());
  call.bytes[tensor] = rows * (kind == Kind::kRow ? 1 : call.width) * size_of(t.dtype);
  call.broadcast.add(tensor, rows != (kind == Kind::kColumn ? 1 : call.rows));
  if (kind == Kind::kRow && rows == call.rows) call.differs[tensor] = kEveryDimension;
  return true;
}

}  // namespace normkiln::internal

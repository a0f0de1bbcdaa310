#include "runtime/call/regroup.h"

#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

constexpr int64_t kLeastRuns = 16;  // that repay regrouping

// The stride of a tensor along each dimension of x.
void align_strides(const Matrix &m, Kind kind, const Matrix &x, int64_t *strides) {
  const bool is_flat = kind == Kind::kRow && m.rank == 1 && m.rows == x.rows;
  int64_t dense = 1;
  for (int d = x.rank - 1; d >= 0; d--) {
    const int own = kind == Kind::kColumn ? d - x.rank + m.rank : d;
    const int64_t size = is_flat ? (d < x.row_rank ? x.shape[d] : 1) : own >= 0 && own < m.rank ? m.shape[own] : 1;
    strides[d] = size == 1 ? 0 : m.strides == nullptr ? dense : is_flat ? dense * m.strides[0] : m.strides[own];
    dense *= size;
  }
}

int rank_of(Kind kind, const Matrix &x) {
  return kind == Kind::kRow ? x.row_rank : kind == Kind::kGroup ? x.row_rank + 1 : x.rank;
}

}  // namespace

uint64_t dimensions_of_short_runs(const Call &call) {
  const Signature &signature = *call.signature;
  if (call.context.device != NORMKILN_CPU || signature.pass != Pass::kForward || call.first().rank > kMostBroadcastRank)
    return 0;
  for (const int i : call.present & signature.elements) {
    const Matrix &m = call.tensors[i];
    if (!m.has_short_runs() || m.rows < kLeastRuns * m.run) continue;
    uint64_t dimensions = 0;
    for (int64_t d = m.row_rank - 1, run = 1; run < m.run; run *= m.shape[d--]) dimensions |= uint64_t{1} << d;
    return dimensions;
  }
  return 0;
}

normkiln_status Regrouped::regroup(const Call &given, uint64_t differs) {
  const Signature &signature = *given.signature;
  const Matrix &x = given.first();
  if (x.rank > kMostBroadcastRank) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%s broadcasts, and %s has %d dimensions; the limit for that is %d",
                         given.tensors[*given.broadcast].name, x.name, x.rank, kMostBroadcastRank);
  }
  call_ = given;
  for (const int i : given.broadcast & signature.columns) differs |= given.differs[i];

  std::array<int, kMostBroadcastRank> order;
  int group_rank = 0, placed = 0;
  for (const bool is_of_groups : {true, false}) {
    for (int d = 0; d < x.rank; d++) {
      if (((differs >> d & 1) != 0) == is_of_groups) order[placed++] = d;
    }
    if (is_of_groups) group_rank = placed;
  }
  for (int d = 0; d < x.rank; d++) {
    shape_[d] = x.shape[order[d]];
    column_shape_[d] = d >= group_rank && d < x.row_rank ? 1 : shape_[d];
    grouped_shape_[d] = d < x.row_rank ? shape_[d] : x.width / signature.neighbours.width_multiple();
    if (d < group_rank) call_.groups *= shape_[d];
    if (d >= group_rank && shape_[d] > 1 && differs >> order[d] != 0) call_.groups_interleave = true;
  }

  TensorSet described = given.present;
  described.add(given.lead);
  for (const int i : described) {
    const Kind kind = signature.tensors[i].kind;
    Sizes aligned;
    align_strides(given.tensors[i], kind, x, aligned.data());
    for (int d = 0; d < x.rank; d++) strides_[i][d] = aligned[order[d]];
    Matrix &m = call_.tensors[i];
    m.shape = shape_of(kind).data();
    m.strides = strides_[i].data();
    m.rank = rank_of(kind, x);
    m.row_rank = x.row_rank;
    m.rows = kind == Kind::kColumn ? call_.groups : x.rows;
    m.follow_strides();
  }
  return NORMKILN_OK;
}

}  // namespace normkiln::internal

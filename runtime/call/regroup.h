// A call that broadcasts, with its rows in another order: those that have the same columns come together. So kernels
// know nothing of broadcasting, and each group's sums are those of a plain call.
#pragma once

#include "runtime/call/call.h"

namespace normkiln::internal {

constexpr int kMostBroadcastRank = 16;

// A forward may take its rows in any order. Where runs are short, as with heads that are sliced out of a fused QKV
// tensor, it is faster to make each place in a run a group. These are the dimensions of such runs, or none.
uint64_t dimensions_of_short_runs(const Call &call);

// A column has a row for each group, and every other tensor one for each row. Where they are shared, the stride is 0.
class Regrouped {
 public:
  // For a call that has elements. Groups also differ along the given dimensions, a bit for each.
  [[gnu::cold]] normkiln_status regroup(const Call &given, uint64_t differs);
  const Call &call() const { return call_; }

 private:
  using Sizes = std::array<int64_t, kMostBroadcastRank>;

  const Sizes &shape_of(Kind kind) const {
    return kind == Kind::kColumn ? column_shape_ : kind == Kind::kGroup ? grouped_shape_ : shape_;
  }

  Call call_;
  Sizes shape_, column_shape_, grouped_shape_;
  std::array<Sizes, kMostTensors> strides_;
};

}  // namespace normkiln::internal

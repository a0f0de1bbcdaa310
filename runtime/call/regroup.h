// A call that broadcasts, with its rows in another order: those that have the same columns come together. So kernels
// know nothing of broadcasting, and each group's sums are those of a plain call.
#pragma once

#include "runtime/call/call.h"

namespace normkiln::internal {

constexpr int kMostBroadcastRank = 16;

// A column has a row for each group, and every other tensor one for each row. Where they are shared, the stride is 0.
class Regrouped {
 public:
  // For a call that has elements.
  [[gnu::cold]] normkiln_status regroup(const Call &given);
  const Call &call() const { return call_; }

 private:
  using Sizes = std::array<int64_t, kMostBroadcastRank>;

  Call call_;
  Sizes shape_, column_shape_;
  std::array<Sizes, kMostTensors> strides_;
};

}  // namespace normkiln::internal

// Tensors in any layout.
#pragma once

#include <cstring>
#include <numeric>

#include "tools/verify/problem.h"

namespace normkiln::tests {

using namespace normkiln::verify;
using Sizes = std::vector<int64_t>;

// A copy of a dense tensor under other strides, in a buffer whose gaps hold a pattern.
class Strided {
 public:
  template <typename Tensor>
  Strided(Tensor &tensor, const Array &dense, Sizes shape, Sizes strides)
      : dense_(&dense), shape_(std::move(shape)), strides_(std::move(strides)) {
    int64_t span = 1;
    for (size_t d = 0; d < shape_.size(); d++) {
      span += std::abs(strides_[d]) * (shape_[d] - 1);
      origin_ -= std::min<int64_t>(strides_[d], 0) * (shape_[d] - 1);
    }
    buffer_ = Array(dense.dtype(), span);
    std::memset(buffer_.data(), kGap, buffer_.bytes().size());
    each_element([](std::byte *here, const std::byte *in_dense, size_t bytes) { std::memcpy(here, in_dense, bytes); });
    tensor = {buffer_.data(origin_), dense.dtype(), static_cast<int32_t>(shape_.size()), shape_.data(),
              strides_.data()};
  }

  // Moves the elements back to the dense tensor, and tells whether the gaps are as they were.
  bool move_back() const {
    each_element([](std::byte *here, std::byte *in_dense, size_t bytes) {
      std::memcpy(in_dense, here, bytes);
      std::memset(here, kGap, bytes);
    });
    const std::string gaps(buffer_.bytes().size(), kGap);
    return std::memcmp(buffer_.data(), gaps.data(), gaps.size()) == 0;
  }

 private:
  static constexpr char kGap = 0x7f;

  // Tests are not optimised, so the loop over the last dimension calls nothing else.
  template <typename Visit>
  void each_element(Visit visit) const {
    const int64_t bytes = size_of(dense_->dtype()), run = shape_.empty() ? 1 : shape_.back(),
                  step = shape_.empty() ? 0 : strides_.back() * bytes;
    for (int64_t first = 0; first < dense_->size(); first += run) {
      std::byte *const here = at(first), *const in_dense = dense_->data(first);
      for (int64_t i = 0; i < run; i++) visit(here + (i * step), in_dense + (i * bytes), bytes);
    }
  }

  std::byte *at(int64_t index) const {
    int64_t offset = origin_;
    for (size_t d = shape_.size(); d-- > 0; index /= shape_[d]) offset += index % shape_[d] * strides_[d];
    return buffer_.data(offset);
  }

  const Array *dense_;
  Sizes shape_, strides_;
  int64_t origin_ = 0;
  Array buffer_;
};

// The dimensions in any order, with or without gaps, forwards or backwards.
inline Sizes random_strides(const Sizes &shape, Random &random) {
  std::vector<size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  for (size_t i = 1; i < order.size(); i++) {
    if (random.below(4) == 0) std::swap(order[i], order[random.below(static_cast<int64_t>(i))]);
  }
  Sizes strides(shape.size());
  int64_t step = 1;
  for (const size_t d : order) {
    if (random.below(5) == 0) step += 1 + random.below(3);
    strides[d] = random.below(6) == 0 ? -step : step;
    step *= shape[d];
  }
  return strides;
}

}  // namespace normkiln::tests

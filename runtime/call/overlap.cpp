// Two elements meet if some multiples of the strides add up to the distance between the tensors. That equation is hard
// in general, but the strides of real views nest, which leaves each multiple only a value or two to try.
#include "runtime/call/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace normkiln::internal {
namespace {

constexpr int64_t kMostSteps = 1 << 24;

// A sum of terms, each a stride times any count from 0 to `most`.
class Equation {
 public:
  // Keeps the terms in rising order.
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    int place = count_++;
    for (; place > 0 && terms_[place - 1].stride > stride; place--) terms_[place] = terms_[place - 1];
    terms_[place] = {stride, most, 0, 0};
  }

  void add(const Matrix &m) {
    add(1, m.contiguous() ? m.last - 1 : m.element_size - 1);
    for (int d = 0; d < m.rank && !m.contiguous(); d++) {
      if (m.shape[d] > 1) add(std::abs(m.strides[d]) * m.element_size, m.shape[d] - 1);
    }
  }

  Overlap solve(int64_t sum) {
    merge();
    int64_t reach = 0, divisor = 0;
    for (int i = 0; i < count_; i++) {
      terms_[i].reach_below = reach;
      terms_[i].divisor = divisor = std::gcd(divisor, terms_[i].stride);
      reach += terms_[i].stride * terms_[i].most;
    }
    return reaches(count_, sum) ? Overlap::kSome : steps_ > kMostSteps ? Overlap::kUndecided : Overlap::kNone;
  }

 private:
  struct Term {
    int64_t stride, most;
    int64_t reach_below;  // the largest sum of the smaller terms
    int64_t divisor;      // of this stride and the smaller ones
  };

  // A term joins a smaller one whose multiples fill the gaps between its own.
  void merge() {
    int kept = 0;
    for (int i = 0; i < count_; i++) {
      const Term term = terms_[i];
      Term *into = terms_.data(), *end = into + kept;
      while (into != end && (term.stride % into->stride != 0 || term.stride / into->stride > into->most + 1)) into++;
      if (into == end) {
        terms_[kept++] = term;
      } else {
        into->most += term.stride / into->stride * term.most;
      }
    }
    count_ = kept;
  }

  [[gnu::noinline]] bool reaches(int terms, int64_t sum) {
    if (terms == 0 || sum < 0) return sum == 0;
    const Term &term = terms_[terms - 1];
    if (sum % term.divisor != 0) return false;
    for (int64_t count = std::min(sum / term.stride, term.most); count >= 0 && ++steps_ <= kMostSteps; count--) {
      const int64_t left = sum - (count * term.stride);
      if (left > term.reach_below) break;
      if (reaches(terms - 1, left)) return true;
    }
    return false;
  }

  // At most 2^56 elements leave a tensor 56 dimensions that are longer than 1.
  std::array<Term, 2 * NORMKILN_MAX_RANK> terms_;
  int count_ = 0;
  int64_t steps_ = 0;
};

}  // namespace

// Counts up from the lowest byte of a, and down from the highest of b.
Overlap overlap_of(const Matrix &a, const Matrix &b) {
  Equation equation;
  equation.add(a);
  equation.add(b);
  return equation.solve(static_cast<int64_t>(b.span().end - 1 - a.span().begin));
}

// Of two elements at one address, take the dimension with the longest stride in which they differ. They are 1 or more
// apart in it, and any distance either way in those with shorter strides.
Overlap overlap_within(const Matrix &m) {
  for (int longest = 0; longest < m.rank; longest++) {
    if (m.shape[longest] == 1) continue;
    const int64_t stride = std::abs(m.strides[longest]);
    Equation equation;
    equation.add(stride, m.shape[longest] - 2);
    int64_t sum = -stride;
    for (int d = 0; d < m.rank; d++) {
      if (m.shape[d] == 1 || std::pair(std::abs(m.strides[d]), d) >= std::pair(stride, longest)) continue;
      equation.add(std::abs(m.strides[d]), 2 * (m.shape[d] - 1));
      sum += std::abs(m.strides[d]) * (m.shape[d] - 1);
    }
    if (const Overlap found = sum < 0 ? Overlap::kNone : equation.solve(sum); found != Overlap::kNone) return found;
  }
  return Overlap::kNone;
}

}  // namespace normkiln::internal

// The functions and norms of a formula, computed in wider arithmetic and given the errors that the docs allow.
#pragma once

#include <array>
#include <numbers>
#include <span>
#include <vector>

#include "generators/spec/formula.h"
#include "tools/verify/bounds.h"

namespace normkiln::verify {

using compiler::Fn;

constexpr double kFunctionTolerance = 1e-6, kSlopeTolerance = 4e-6;
constexpr double kForwardTolerance = 4e-6, kBackwardTolerance = 1e-5;

template <typename Real>
Real logistic(Real x) {
  return 1 / (1 + std::exp(-x));
}

// silu and the gelus are x times a gate. This gives the gate, or with `slope` the derivative of the product.
template <typename Real>
Real gate_of(Fn fn, Real x, bool slope) {
  using namespace std::numbers;
  constexpr Real kCubic = 0.044715L, kScale = sqrt2_v<Real> * inv_sqrtpi_v<Real>;
  if (std::abs(x) > 1e4) return x > 0 ? 1 : 0;
  if (fn == Fn::kGelu) return (std::erfc(-x / sqrt2_v<Real>) / 2) + (slope ? x * std::exp(-x * x / 2) * kScale / 2 : 0);
  const Real inner = fn == Fn::kSilu ? x : 2 * kScale * (x + (kCubic * x * x * x)), gate = logistic(inner);
  if (!slope) return gate;
  return gate + (x * gate * logistic(-inner) * (fn == Fn::kSilu ? 1 : 2 * kScale * (1 + (3 * kCubic * x * x))));
}

template <typename Real>
Real function_at(Fn fn, Real x, bool slope) {
  if (fn == Fn::kExp) return std::exp(x);
  if (fn == Fn::kTanh) return std::tanh(x);
  if (fn == Fn::kSigmoid) return logistic(x);
  const Real gate = gate_of(fn, x, slope);
  return slope || gate == 0 ? gate : x * gate;
}

// exp, tanh, sigmoid, silu, gelu or gelu_tanh; with `slope`, the derivative of one of the last three.
template <typename T>
Bounds<T> function_of(Fn fn, const Bounds<T> &a, bool slope = false) {
  if (!a.has_numbers()) return a;
  // A gated function and its slope dip by less than 0.3, and bend by less than 2. Where PyTorch multiplies an infinity
  // by a closed gate, both its NaN and the limit are right.
  const bool gated = fn == Fn::kSilu || fn == Fn::kGelu || fn == Fn::kGeluTanh;
  const Wide<T> dip = gated && a.low != a.high ? std::min<Wide<T>>(a.radius() * a.radius(), 0.3) : 0;
  const auto at = [&](T x) {
    const Wide<T> value = function_at<Wide<T>>(fn, x, slope);
    const double tolerance = (slope ? kSlopeTolerance : kFunctionTolerance) * kToleranceScale<T>;
    return Bounds<T>::around(value, (tolerance * (1 + std::abs(value))) + dip);
  };
  Bounds<T> result = at(a.low);
  if (a.high != a.low) result.include(at(a.high));
  return result.or_nan(a.nan || (gated && (slope ? a.may_be_infinite() : a.low == -Bounds<T>::kInfinity)));
}

template <typename T>
Bounds<T> logarithm_of(const Bounds<T> &a) {
  if (!a.has_numbers() || a.high < 0) return Bounds<T>::only_nan();
  Bounds<T> result;
  for (const T end : {std::max(a.low, T(0)), a.high}) {
    const Wide<T> value = std::log(Wide<T>(end));
    result.include(Bounds<T>::around(value, kFunctionTolerance * kToleranceScale<T> * (1 + std::abs(value))));
  }
  return result.or_nan(a.nan || a.low < 0);
}

template <typename T>
Bounds<T> power_of_two_from(const Bounds<T> &a) {
  if (!a.has_numbers() || a.high < 0) return Bounds<T>::only_nan();
  const auto up = [](T x) {
    int exponent = 0;
    return x == 0 || std::isinf(x) || std::frexp(x, &exponent) == T(0.5) ? x : std::ldexp(T(1), exponent);
  };
  return {a.low < 0 ? -T(0) : up(a.low), up(a.high), a.nan || a.low < 0};
}

// Whether the comparison of a choice may hold, and whether it may fail.
template <typename T>
std::array<bool, 2> outcomes_of(Fn fn, const Bounds<T> &a, const Bounds<T> &b) {
  if (!a.has_numbers() || !b.has_numbers()) return {false, true};
  const bool nan = a.nan || b.nan, may_be_less = a.low<b.high, may_be_more = a.high> b.low;
  if (fn == Fn::kIfLess) return {may_be_less, nan || a.high >= b.low};
  if (fn == Fn::kIfAtMost) return {a.low <= b.high, nan || may_be_more};
  return {a.low <= b.high && b.low <= a.high, nan || may_be_less || may_be_more};
}

template <typename T>
Bounds<T> chosen(Fn fn, const Bounds<T> &a, const Bounds<T> &b, const Bounds<T> &then, const Bounds<T> &otherwise) {
  const auto [may_hold, may_fail] = outcomes_of(fn, a, b);
  Bounds<T> result = may_hold ? then : Bounds<T>();
  if (may_fail) result.include(otherwise);
  return result;
}

// layer_norm or rms_norm of one row, whose own bounds widen those of docs/numerics.md.
template <typename T>
class NormOfRow {
 public:
  using B = Bounds<T>;
  using Real = Wide<T>;

  NormOfRow(bool centres, std::span<const B> x, const B &eps) : centres_(centres), xhat_(x.size()), doubt_(x.size()) {
    const auto any = [&](auto test) { return std::ranges::any_of(x, test); };
    may_be_nan_ = eps.nan || any([](const B &v) { return v.nan; });
    if (!eps.has_numbers() || any([&](const B &v) { return !v.has_numbers() || (centres && v.is_infinite()); })) {
      state_ = State::kNan;
    } else if (!eps.is_finite() || any([](const B &v) { return !v.is_finite() && !v.is_infinite(); })) {
      state_ = State::kUnknown;
    } else if (any([](const B &v) { return v.is_infinite(); })) {
      state_ = State::kInfinite;
      std::ranges::transform(x, xhat_.begin(), [](const B &v) { return v.is_infinite() ? NAN : 0; });
    } else {
      measure(x, eps);
    }
  }

  B operator[](size_t i) const {
    if (state_ == State::kUnknown) return B::anything();
    if (state_ == State::kNan || std::isnan(xhat_[i])) return B::only_nan();
    const Real size = std::abs(xhat_[i]) + doubt_[i] + (centres_ && !is_constant_ ? 1 : 0);
    return B::around(xhat_[i], doubt_[i] + (kForwardTolerance * tolerance_scale_ * size) + B::kLeast)
        .or_nan(may_be_nan_);
  }

  // From the gradient of the result to that of x.
  void differentiate(std::span<B> g) const {
    const auto any = [&](auto test) { return std::ranges::any_of(g, test); };
    if (state_ == State::kNan || state_ == State::kInfinite || any([](const B &v) { return !v.has_numbers(); }))
      return std::fill(g.begin(), g.end(), B::only_nan());
    Real largest = 0;
    for (const B &value : g) largest = std::max(largest, value.magnitude());
    const auto width = static_cast<Real>(g.size());
    if (state_ == State::kUnknown || 4 * largest * width > std::numeric_limits<T>::max())
      return std::fill(g.begin(), g.end(), B::anything());
    const bool nan = may_be_nan_ || any([](const B &v) { return v.nan; });
    const Real offset = centres_ ? average([&](size_t i) { return g[i].middle(); }) : 0;
    const Real offset_doubt = centres_ ? average([&](size_t i) { return g[i].radius(); }) : 0;
    const Real slope = average([&](size_t i) { return g[i].middle() * xhat_[i]; });
    const Real slope_doubt =
        average([&](size_t i) { return (g[i].radius() * std::abs(xhat_[i])) + (g[i].magnitude() * doubt_[i]); });
    for (size_t i = 0; i < g.size(); i++) {
      const Real size = std::abs(xhat_[i]) + doubt_[i], inner = g[i].middle() - offset - (xhat_[i] * slope);
      const Real doubt = g[i].radius() + offset_doubt + (size * slope_doubt) + (doubt_[i] * std::abs(slope)) +
                         (((kBackwardTolerance * tolerance_scale_ * largest) + (Real(4) * B::kLeast)) * (1 + size));
      const Real error = (doubt * (rstd_ + rstd_doubt_)) + (std::abs(inner) * rstd_doubt_) + B::kLeast;
      g[i] = B::around(inner * rstd_, error).or_nan(nan);
    }
  }

 private:
  enum class State { kFinite, kInfinite, kNan, kUnknown };

  template <typename Term>
  Real average(Term term) const {
    Real sum = 0;
    for (size_t i = 0; i < xhat_.size(); i++) sum += term(i);
    return sum / static_cast<Real>(xhat_.size());
  }

  void measure(std::span<const B> x, const B &eps) {
    // The range in which docs/numerics.md promises accuracy.
    constexpr Real kLargest = std::is_same_v<T, float> ? 1e15 : 1e150, kLeastSquare = 1 / (kLargest * kLargest);
    std::ranges::transform(x, xhat_.begin(), &B::middle);
    for (int pass = 0; pass < 2 && centres_; pass++) {  // the second takes off what rounding left of the mean
      const Real shift = average([&](size_t i) { return xhat_[i]; });
      for (Real &value : xhat_) value -= shift;
    }
    // Moving the row moves its deviation by no more than the root mean square of the moves.
    const Real deviation = std::sqrt(average([&](size_t i) { return xhat_[i] * xhat_[i]; }));
    const Real moved = std::sqrt(average([&](size_t i) { return x[i].radius() * x[i].radius(); }));
    const Real variance = (deviation + moved) * (deviation + moved), near = std::max<Real>(deviation - moved, 0);
    const Real least = (near * near) + eps.low, most = variance + eps.high;
    if (least < kLeastSquare) {
      state_ = most < -(1e-3 * variance) - kLeastSquare ? State::kNan : State::kUnknown;
      return;
    }
    rstd_ = ((1 / std::sqrt(least)) + (1 / std::sqrt(most))) / 2;
    rstd_doubt_ = (1 / std::sqrt(least)) - rstd_;
    if (eps.low < 0) tolerance_scale_ *= variance / least;
    is_constant_ = variance == 0;
    for (size_t i = 0; i < x.size(); i++) {
      doubt_[i] =
          ((x[i].radius() + (centres_ ? moved : 0)) * (rstd_ + rstd_doubt_)) + (std::abs(xhat_[i]) * rstd_doubt_);
      xhat_[i] *= rstd_;
      may_be_nan_ |= centres_ && x[i].magnitude() > kLargest;
    }
  }

  bool centres_, may_be_nan_ = false, is_constant_ = false;
  State state_ = State::kFinite;
  std::vector<Real> xhat_, doubt_;  // a doubt is how far the bounds of x leave a value open
  Real rstd_ = 0, rstd_doubt_ = 0, tolerance_scale_ = kToleranceScale<T>;
};

}  // namespace normkiln::verify

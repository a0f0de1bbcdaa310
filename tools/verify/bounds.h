// What a kernel may compute for a value: the numbers between two ends, and perhaps NaN.
//
// T is the arithmetic's type. Rounding keeps the order of numbers, so an operation on the ends, in T, gives the ends of
// its result. That carries overflow and signed zeros too, and leaves what is exact with a single value.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <type_traits>

namespace normkiln::verify {

// The type of the reference.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, float>, double, long double>;

// f64 is held to the same number of its own roundings as f32 is.
template <typename T>
constexpr double kToleranceScale = std::is_same_v<T, float> ? 1 : 0x1p-29;

template <typename T>
struct Bounds {
  static constexpr T kInfinity = std::numeric_limits<T>::infinity(), kLeast = std::numeric_limits<T>::denorm_min();

  T low = kInfinity, high = -kInfinity;  // -0 lies below 0
  bool nan = false;

  static Bounds exactly(T value) { return std::isnan(value) ? only_nan() : Bounds{value, value}; }
  static Bounds only_nan() { return {kInfinity, -kInfinity, true}; }
  static Bounds anything() { return {-kInfinity, kInfinity, true}; }
  static Bounds around(Wide<T> value, Wide<T> error) {
    if (std::isinf(value)) return exactly(static_cast<T>(value));
    if (std::isnan(value + error)) return anything();
    return {static_cast<T>(value - error), static_cast<T>(value + error)};
  }

  bool has_numbers() const { return low <= high; }
  bool is_finite() const { return std::isfinite(low) && std::isfinite(high); }
  bool is_infinite() const { return low == high && std::isinf(low); }
  bool may_be_infinite() const { return low == -kInfinity || high == kInfinity; }
  bool may_be_zero() const { return low <= 0 && high >= 0; }

  // Of finite ends.
  Wide<T> middle() const { return (Wide<T>(low) + high) / 2; }
  Wide<T> radius() const { return (Wide<T>(high) - low) / 2; }
  Wide<T> magnitude() const { return std::max(std::abs(low), std::abs(high)); }

  void include(T value) {
    nan |= std::isnan(value);
    if (value < low || (value == low && std::signbit(value))) low = value;
    if (value > high || (value == high && !std::signbit(value))) high = value;
  }
  void include(const Bounds &other) {
    nan |= other.nan;
    if (other.has_numbers()) include(other.low), include(other.high);
  }
  Bounds or_nan(bool may) const { return {low, high, nan || may}; }
};

// For an operation that rises or falls with each argument while the others stay.
template <typename T, typename Operation>
Bounds<T> at_corners(const Bounds<T> &a, const Bounds<T> &b, Operation operation) {
  Bounds<T> result;
  result.nan = a.nan || b.nan;
  if (!a.has_numbers() || !b.has_numbers()) return result;
  const T p = operation(a.low, b.low), q = operation(a.low, b.high);
  const T r = operation(a.high, b.low), s = operation(a.high, b.high);
  const T low = std::min(std::min(p, q), std::min(r, s)), high = std::max(std::max(p, q), std::max(r, s));
  if (low != 0 && high != 0 && !std::isnan(p + q + r + s)) return {low, high, result.nan};
  for (const T value : {p, q, r, s}) result.include(value);
  // A corner that is NaN hides the values beside it.
  const bool hides = std::isnan(p) || std::isnan(q) || std::isnan(r) || std::isnan(s);
  return hides && (a.low != a.high || b.low != b.high) ? Bounds<T>::anything() : result;
}

template <typename T>
Bounds<T> operator-(const Bounds<T> &a) {
  return {-a.high, -a.low, a.nan};
}
template <typename T>
Bounds<T> operator+(const Bounds<T> &a, const Bounds<T> &b) {
  return at_corners(a, b, [](T x, T y) { return x + y; });
}
template <typename T>
Bounds<T> operator-(const Bounds<T> &a, const Bounds<T> &b) {
  return a + -b;
}

template <typename T>
bool may_multiply_to_nan(const Bounds<T> &a, const Bounds<T> &b) {
  return (a.may_be_infinite() && b.may_be_zero()) || (b.may_be_infinite() && a.may_be_zero());
}
template <typename T>
Bounds<T> operator*(const Bounds<T> &a, const Bounds<T> &b) {
  return at_corners(a, b, [](T x, T y) { return x * y; }).or_nan(may_multiply_to_nan(a, b));
}
template <typename T>
Bounds<T> operator/(const Bounds<T> &a, const Bounds<T> &b) {
  if (a.has_numbers() && b.has_numbers() && std::signbit(b.low) != std::signbit(b.high)) return Bounds<T>::anything();
  return at_corners(a, b, [](T x, T y) { return x / y; }).or_nan(a.may_be_zero() && b.may_be_zero());
}

template <typename T>
Bounds<T> fused(const Bounds<T> &a, const Bounds<T> &b, const Bounds<T> &c) {
  if (!c.has_numbers()) return c;
  Bounds<T> result = at_corners(a, b, [&](T x, T y) { return std::fma(x, y, c.low); });
  result.include(at_corners(a, b, [&](T x, T y) { return std::fma(x, y, c.high); }));
  if (result.nan && c.low != c.high && c.may_be_infinite()) return Bounds<T>::anything();
  return result.or_nan(c.nan || may_multiply_to_nan(a, b));
}

template <typename T>
Bounds<T> absolute(const Bounds<T> &a) {
  if (!a.has_numbers()) return a;
  const auto [low, high] = std::minmax({std::abs(a.low), std::abs(a.high)});
  return {a.may_be_zero() ? T(0) : low, high, a.nan};
}

// Either zero may win a tie.
template <typename T>
Bounds<T> greater(const Bounds<T> &a, const Bounds<T> &b) {
  if (!a.has_numbers() || !b.has_numbers()) return Bounds<T>::only_nan();
  Bounds<T> result = {std::max(a.low, b.low), std::max(a.high, b.high), a.nan || b.nan};
  if (result.low == 0 && a.may_be_zero() && b.may_be_zero()) result.include(-T(0)), result.include(T(0));
  return result;
}

template <typename T>
Bounds<T> root(const Bounds<T> &a) {
  if (!a.has_numbers() || a.high < 0) return Bounds<T>::only_nan();
  return {a.low < 0 ? -T(0) : std::sqrt(a.low), std::sqrt(a.high), a.nan || a.low < 0};
}

// A sum whose order is not known.
template <typename T>
class Total {
 public:
  void add(const Bounds<T> &term) {
    terms_++;
    if (term.is_finite()) {
      low_ += term.low, high_ += term.high, size_ += term.magnitude();
      special_.nan |= term.nan;
    } else {
      special_ = special_ + (term.has_numbers() && !term.is_infinite() ? Bounds<T>::anything() : term);
    }
  }
  int terms() const { return terms_; }

  // The error is a share of the sum of the terms' magnitudes, and for each term a subnormal.
  Bounds<T> bounds(double share) const {
    const Wide<T> error = (share * kToleranceScale<T> * size_) + (Wide<T>(Bounds<T>::kLeast) * terms_);
    if (size_ + error > std::numeric_limits<T>::max()) return Bounds<T>::anything() + special_;
    const Bounds<T> finite = {static_cast<T>(low_ - error), static_cast<T>(high_ + error), special_.nan};
    return special_.is_finite() ? finite : special_;
  }

 private:
  Wide<T> low_ = 0, high_ = 0, size_ = 0;  // of the finite terms
  Bounds<T> special_ = {0, 0};             // the sum of the others
  int terms_ = 0;
};

}  // namespace normkiln::verify

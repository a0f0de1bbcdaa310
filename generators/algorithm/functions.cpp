#include "generators/algorithm/functions.h"

#include <numbers>

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {
namespace {

using Halide::select;

bool is_double(const Expr &x) { return x.type().bits() == 64; }
Expr like(const Expr &x, double number) { return Halide::Internal::make_const(x.type(), number); }
Expr with_bits(const Expr &x, const Expr &bits) { return reinterpret(x.type(), bits); }

// A NaN passes through both.
Expr at_least(const Expr &x, double limit) { return select(x < like(x, limit), like(x, limit), x); }
Expr at_most(const Expr &x, double limit) { return select(like(x, limit) < x, like(x, limit), x); }

// The highest power comes first.
Expr polynomial(const Expr &x, const std::vector<double> &coefficients) {
  Expr sum = like(x, coefficients[0]);
  for (size_t i = 1; i < coefficients.size(); i++) sum = fused(x, sum, like(x, coefficients[i]));
  return sum;
}

// exp(x) = 2^n * (1 + r * series), where x = n * ln 2 + r.
struct Exponential {
  // `bias` is added to n, in the low bits of `exponent`.
  Exponential(const Expr &x, int bias) : fraction_bits(is_double(x) ? 52 : 23) {
    // From here on floats are 1 apart, so the sum rounds to a whole number.
    const Expr magic = like(x, std::ldexp(1.5, fraction_bits) + bias),
               sum = fused(x, like(x, std::numbers::log2e), magic);
    const double high = is_double(x) ? std::numbers::ln2 : std::numbers::ln2_v<float>;
    const double low = is_double(x) ? 2.3190468138462996e-17 : std::numbers::ln2 - high;
    r = fused(sum - magic, like(x, -low), fused(sum - magic, like(x, -high), x));
    std::vector<double> taylor = {1};
    for (int power = 2; power <= (is_double(x) ? 13 : 6); power++) taylor.insert(taylor.begin(), taylor[0] / power);
    series = polynomial(r, taylor);
    exponent = bits_of(sum);
  }

  Expr mantissa() const { return fused(r, series, like(r, 1)); }
  Expr power_of_two(const Expr &biased) const { return with_bits(r, biased << fraction_bits); }

  int fraction_bits;
  Expr r, series, exponent;
};

int bias_of(const Expr &x) { return is_double(x) ? 1023 : 127; }

// In two factors, which overflow and underflow as the result does.
Expr exponential(const Expr &x) {
  const Exponential e(at_most(at_least(x, is_double(x) ? -746 : -104), is_double(x) ? 710 : 89), 2 * bias_of(x));
  const Expr half = e.exponent >> 1;
  return e.mantissa() * e.power_of_two(half) * e.power_of_two(e.exponent - half);
}

// For x <= 0. What would be subnormal may be zero.
Expr decay(const Expr &x) {
  const Exponential e(at_least(x, is_double(x) ? -709 : -88), bias_of(x));
  return e.mantissa() * e.power_of_two(e.exponent);
}

// From exp(2x) - 1, so that it keeps its relative accuracy near zero.
Expr hyperbolic_tangent(const Expr &x) {
  const Expr size = at_most(magnitude(x), 20);
  const Exponential e(size + size, bias_of(x));
  const Expr scale = e.power_of_two(e.exponent), less_one = fused(e.r * e.series, scale, scale - 1);
  return with_bits(x, bits_of(less_one / (less_one + 2)) | (bits_of(x) & sign_bit(x)));
}

// From 1 to 2. A parabola is within 1/99, and each of Newton's steps squares that.
Expr reciprocal_without_division(const Expr &x) {
  Expr guess = polynomial(x, {32.0 / 99, -144.0 / 99, 210.0 / 99});
  for (int step = 0; step < 2; step++) guess = fused(guess, fused(negated(x), guess, like(x, 1)), guess);
  return guess;
}

// Neither member cancels at either end.
struct Sigmoid {
  Sigmoid(const Expr &x, bool divides_slowly) {
    const Expr small = decay(with_bits(x, bits_of(x) | sign_bit(x)));
    const Expr upper = divides_slowly && !is_double(x) ? reciprocal_without_division(1 + small) : 1 / (1 + small);
    const Expr lower = small * upper;
    value = select(x < 0, lower, upper);
    slope = lower * upper;
  }
  Expr value, slope;
};

// The normal distribution. Its tail beyond a is exp(-a^2 / 2) * t * p(1 - 2kt), with t = 1 / (a + k) and p a Chebyshev
// fit up to where the exponential ends. The fit is within 7e-8 in f32, and 2e-17 in f64.
struct Normal {
  explicit Normal(const Expr &x) {
    static const std::vector<double> kSingle = {0.000223918997, -0.000491897252, -0.00302530687,
                                                0.006526545,    0.0173690202,    -0.116061467,
                                                0.315428272,    -0.565561319,    0.744416026};
    static const std::vector<double> kDouble = {
        2.224938767716443e-09, 7.630410417873182e-09,  -1.0618274174239376e-08, -6.667529339227571e-08,
        4.375841598285575e-08, 4.3443907263764586e-07, -3.374965203524632e-07,  -2.7703209441469523e-06,
        3.981182741532577e-06, 1.668170360977268e-05,  -4.9762853165030135e-05, -5.937586616736071e-05,
        0.000544899062695852,  -0.0007978693748911934, -0.002993376769094473,   0.020795066797569855,
        -0.06911863870647982,  0.1650203661705007,     -0.3135331566712971,     0.49530561596997413,
        -0.6653825028900567,   0.769193049750063};
    const double k = is_double(x) ? 5 : 3.5;
    const Expr t = 1 / (magnitude(x) + like(x, k)), bell = decay(x * x * like(x, -0.5));
    const Expr tail = bell * t * polynomial(fused(t, like(x, -2 * k), like(x, 1)), is_double(x) ? kDouble : kSingle);
    below = select(x < 0, tail, 1 - tail);
    density = bell * like(x, std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  }
  Expr below, density;
};

// A positive number as `normal` * 2^-shift, where `normal` is not subnormal.
struct Raised {
  explicit Raised(const Expr &x)
      : fraction_bits(is_double(x) ? 52 : 23),
        is_tiny(x < like(x, std::ldexp(1, 1 - bias_of(x)))),
        bits(bits_of(select(is_tiny, x * like(x, std::ldexp(1, kShift)), x))),
        fraction(Halide::Internal::make_const(bits.type(), (uint64_t{1} << fraction_bits) - 1)) {}

  static constexpr int kShift = 64;
  int fraction_bits;
  Expr is_tiny, bits, fraction;  // the bits of `normal`, and the mask of a fraction
};

// x = 2^n * m, with m from sqrt(1/2) to sqrt(2), and log m = 2 * atanh((m - 1) / (m + 1)).
Expr logarithm(const Expr &x) {
  const Raised r(x);
  const Expr least = bits_of(like(x, std::numbers::sqrt2 / 2)), moved = r.bits + (bits_of(like(x, 1)) - least);
  const Expr m = with_bits(x, (moved & r.fraction) + least), s = (m - 1) / (m + 1);
  const double magic = std::ldexp(1, r.fraction_bits);  // from here on floats are 1 apart
  const Expr n = with_bits(x, moved >> r.fraction_bits | bits_of(like(x, magic))) -
                 select(r.is_tiny, like(x, magic + bias_of(x) + Raised::kShift), like(x, magic + bias_of(x)));
  std::vector<double> taylor;
  for (int power = is_double(x) ? 21 : 9; power >= 1; power -= 2) taylor.push_back(2.0 / power);
  const Expr value = fused(n, like(x, std::numbers::ln2), s * polynomial(s * s, taylor));
  return select(like(x, 0) < x, select(x < like(x, INFINITY), value, x), x == like(x, 0), like(x, -INFINITY),
                like(x, NAN));
}

Expr next_power_of_two(const Expr &x) {
  const Raised r(x);
  const Expr up = with_bits(x, (r.bits + r.fraction) >> r.fraction_bits << r.fraction_bits);
  return select(like(x, 0) < x, select(r.is_tiny, up * like(x, std::ldexp(1, -Raised::kShift)), up), x == like(x, 0), x,
                like(x, NAN));
}

// gelu_tanh(x) = x * sigmoid(x * (kLinear + kCubic * x^2)).
constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = kLinear * 0.044715;

Expr gelu_argument(const Expr &x) { return x * fused(x * x, like(x, kCubic), like(x, kLinear)); }

}  // namespace

Expr apply(Fn function, const Values &args, bool divides_slowly) {
  const Expr &x = args[0], &y = args.back();
  const auto sigmoid = [&](const Expr &of) { return Sigmoid(of, divides_slowly); };
  switch (function) {
      // clang-format off
    case Fn::kAdd: return x + y;
    case Fn::kSub: return x - y;
    case Fn::kMul: return x * y;
    case Fn::kDiv: return x / y;
    case Fn::kNeg: return negated(x);
    case Fn::kFma: return fused(x, args[1], y);
    case Fn::kAbs: return magnitude(x);
    case Fn::kMin: return select(x < y || is_not_a_number(x), x, y);
    case Fn::kMax: return select(y < x || is_not_a_number(x), x, y);
    case Fn::kSqrt: return sqrt(x);
    case Fn::kExp: return exponential(x);
    case Fn::kTanh: return hyperbolic_tangent(x);
    case Fn::kSigmoid: return sigmoid(x).value;
    case Fn::kRelu: return at_least(x, 0);
    case Fn::kSilu: return x * sigmoid(x).value;
    case Fn::kGelu: return x * Normal(x).below;
    case Fn::kGeluTanh: return x * sigmoid(gelu_argument(x)).value;
    case Fn::kIfGiven: return with_bits(y, bits_of(y) & bits_of(reinterpret(Halide::Int(x.type().bits()), x) >> (x.type().bits() - 1)));
    case Fn::kLog: return logarithm(x);
    case Fn::kPow2Ceil: return next_power_of_two(x);
    case Fn::kClamp: return compiler::apply(Fn::kMin, {compiler::apply(Fn::kMax, {x, args[1]}, divides_slowly), y}, divides_slowly);
    case Fn::kIfLess: return select(x < args[1], args[2], y);
    case Fn::kIfAtMost: return select(x <= args[1], args[2], y);
    case Fn::kIfEqual: return select(x == args[1], args[2], y);
    case Fn::kSiluSlope: return fused(x, sigmoid(x).slope, sigmoid(x).value);
    case Fn::kGeluSlope: return fused(x, Normal(x).density, Normal(x).below);
    // clang-format on
    case Fn::kGeluTanhSlope:  // the gate is flat long before the limit, which keeps the square finite
      return fused(x * sigmoid(gelu_argument(x)).slope,
                   fused(at_most(x * x, 1e4), like(x, 3 * kCubic), like(x, kLinear)), sigmoid(gelu_argument(x)).value);
    default:
      throw std::logic_error("a function of rows is applied to elements");
  }
}

Expr to_order(const Expr &value, bool is_magnitude, Target target) {
  if (is_magnitude) return value;
  const Expr all = sign_bit(value) | (sign_bit(value) - 1);
  const Expr order = select(value < 0, bits_of(value) ^ all, bits_of(value) | sign_bit(value));
  // LLVM sets the sign bit with abs and neg, which leave the sign of a NaN open on a GPU.
  return with_bits(value, target == Target::kCuda ? select(is_not_a_number(value), all, order) : order);
}

Expr from_order(const Expr &order, bool is_magnitude) {
  if (is_magnitude) return order;
  const Expr bits = bits_of(order), sign = sign_bit(order);
  return with_bits(order, select(bits < sign, bits ^ (sign | (sign - 1)), bits ^ sign));
}

}  // namespace normkiln::compiler

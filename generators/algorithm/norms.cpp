// The formulas of the norms, for every target and dtype. docs/numerics.md explains why they are accurate.
#include "generators/algorithm/norms.h"

namespace normkiln::compiler {
namespace {

using Halide::Internal::make_const;

// Zero, unless the value is infinite or NaN. Adding it turns an overflow into NaN instead of a finite wrong result.
Expr nan_unless_finite(const Expr &value) { return value - value; }  // NOLINT(misc-redundant-expression)

// An op file has no outputs for the statistics, although its own may have these names.
void save(const std::string &name, const Expr &statistic, Rows &row) {
  if (is_norm(row.signature().op)) row.store(name, statistic);
}

// A row seen from `centre`: its mean is centre + drift.
struct Moments {
  explicit Moments(const Values &values) : centre(values[0]), drift(values[1]), variance(values[2]) {}
  Expr centre, drift, variance;
};

Values moments_about(const Expr &centre, const Expr &x, Rows &row) {
  const Expr centred = x - centre;
  const Values average = row.averages("moments", {{centred}, {centred, centred}});
  const Expr &drift = average[0];
  return {centre, drift, average[1] - drift * drift};
}

// The variance above cancels unless the centre is close to the mean: here, within half a deviation.
Expr is_off_centre(const Moments &m) { return m.drift != 0 && !(4 * m.drift * m.drift < m.variance); }

// Most activations are centred near zero and need one pass. Other rows move the centre to the mean and measure again.
// The second move puts it on the float nearest to the mean, which makes a constant row exact.
Normaliser measure_deviation(const Expr &x, const Expr &eps, Rows &row) {
  const Expr zero = cast(x.type(), 0);
  const Moments m(row.settle(
      moments_about(zero, x, row), 2, [](const Values &state) { return is_off_centre(Moments(state)); },
      [&](const Values &state) {
        const Moments last(state);
        return moments_about(row.per_row("centre", {last.centre + last.drift})[0], x, row);
      }));
  const Expr rstd = 1 / sqrt(select(m.variance < 0, zero, m.variance) + eps) + nan_unless_finite(m.variance);
  save("mean", m.centre + m.drift, row);
  save("rstd", rstd, row);
  const Values stats = row.per_row("stats", {m.centre, rstd, zero - m.drift * rstd});
  return {stats[0], stats[1], stats[2]};
}

// An infinite x makes rstd zero. Squares that merely overflow must not, so such a row is scaled down and measured
// again.
Normaliser measure_root_mean_square(const Expr &x, const Expr &eps, Rows &row) {
  const auto square_at = [&](const Expr &scale) {
    return Values{row.averages("squares", {{x * scale, x * scale}})[0], scale};
  };
  const Halide::Type type = x.type();
  const Values m = row.settle(
      square_at(cast(type, 1)), 1, [&](const Values &state) { return state[0] == make_const(type, INFINITY); },
      [&](const Values &) { return square_at(make_const(type, type.bits() == 32 ? 0x1p-80 : 0x1p-550)); });
  const Expr &square = m[0], &scale = m[1];
  const Expr rstd = scale / sqrt(square + eps * scale * scale);
  save("rstd", rstd, row);
  return {{}, row.per_row("stats", {rstd})[0], {}};
}

bool centres(const Rows &row) { return row.signature().op == NORMKILN_LAYER_NORM; }

}  // namespace

Normaliser measure(bool centres, const Expr &x, const Expr &eps, Rows &row) {
  return (centres ? measure_deviation : measure_root_mean_square)(x, eps, row);
}

// As in norm_backward(), but from the forward's own xhat, whose average is zero as it is.
Expr norm_gradient(const Normaliser &norm, const Expr &xhat, const Expr &g, Rows &row) {
  std::vector<Term> terms = {{compact(g), compact(xhat)}};
  if (norm.centre.defined()) terms.push_back({compact(g)});
  const Values average = row.averages("sums", terms);
  const Expr slope = 0 - average[0];
  if (!norm.centre.defined()) return fused(xhat, row.per_row("terms", {slope})[0], g) * norm.rstd;
  const Values kept = row.per_row("terms", {slope, average[1] + nan_unless_finite(slope)});
  return fused(xhat, kept[0], g - kept[1]) * norm.rstd;
}

void norm_forward(Rows &row) {
  const Expr given = row.load("x"), x = row.store_and_keep("sum", row.stored(plus(given, row.load("residual"))));
  const Expr weight = row.load("weight"), bias = centres(row) ? row.load("bias") : Expr();
  const Expr xhat = measure(centres(row), x, row.load("eps"), row)(x);
  row.store("y", centres(row) ? fused(xhat, weight, bias) : xhat * weight);
}

// With g = dy * weight:  dx = rstd * (g - average(g) - xhat * average(g * xhat)) + dsum.  RMSNorm has no average(g).
void norm_backward(Rows &row) {
  const Expr x = row.load("x"), dy = row.load("dy"), dsum = row.load("dsum");
  const Expr weight = row.load("weight"), rstd = row.load("rstd");
  Expr g = dy * weight, xhat = x * rstd, slope, scale = rstd;
  if (centres(row)) {
    // The saved mean is rounded, so what is left after subtracting it is measured and taken off too.
    const Expr deviation = x - row.load("mean");
    const Values average = row.averages("sums", {{deviation}, {g}, {g, deviation * rstd}});
    const Expr shift = 0 - average[0] * rstd, offset = 0 - average[1];
    slope = offset * shift - average[2];
    const Values terms = row.per_row("terms", {shift, offset + nan_unless_finite(slope), slope});
    xhat = fused(deviation, rstd, terms[0]);
    g = fused(dy, weight, terms[1]);
    slope = terms[2];
    // A single column has no gradient, but the fused product would leave its rounding error.
    scale = select(row.width() == 1, 0, rstd);
  } else {
    slope = row.per_row("terms", {0 - row.averages("sums", {{g, xhat}})[0]})[0];
  }
  row.sum_over_rows("dweight", {dy, xhat});
  if (centres(row)) row.sum_over_rows("dbias", {dy});
  row.store("dx", plus(fused(xhat, slope, g) * scale, dsum));
}

}  // namespace normkiln::compiler

// The formulas, for every target and dtype. docs/numerics.md explains why they are accurate.
#include "generators/layer_norm.h"

namespace normkiln::compiler {
namespace {

using Halide::Buffer;
using Halide::Func;

// Zero, unless the value is infinite or NaN. Adding it turns an overflow into NaN instead of a finite wrong result.
Expr nan_unless_finite(const Expr &value) { return value - value; }  // NOLINT(misc-redundant-expression)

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

class LayerNormForward : public Halide::Generator<LayerNormForward> {
 public:
  Input<Buffer<void, 2>> x_input{"x"};
  Input<Buffer<void, 1>> weight_input{"weight"}, bias_input{"bias"};
  Input<double> eps{"eps"};
  Output<Func> y{"y"};
  Rows *row = nullptr;

  void configure() {
    x_input.set_type(row->storage_type());
    weight_input.set_type(row->compute_type());
    bias_input.set_type(row->compute_type());
  }

  void generate() {
    const Expr x = row->element(x_input), weight = row->parameter(weight_input), bias = row->parameter(bias_input);
    const Expr zero = cast(row->compute_type(), 0);

    // Most activations are centred near zero and need one pass. Other rows move the centre to the mean and measure
    // again. The second move puts it on the float nearest to the mean, which makes a constant row exact.
    const Moments m(row->settle(
        moments_about(zero, x, *row), 2, [](const Values &state) { return is_off_centre(Moments(state)); },
        [&](const Values &state) {
          const Moments last(state);
          return moments_about(row->per_row("centre", {last.centre + last.drift})[0], x, *row);
        }));

    const Expr spread = select(m.variance < 0, zero, m.variance) + cast(row->compute_type(), eps);
    const Expr rstd = 1 / sqrt(spread) + nan_unless_finite(m.variance);
    row->save("mean", m.centre + m.drift);
    row->save("rstd", rstd);

    const Values stats = row->per_row("stats", {m.centre, rstd, zero - m.drift * rstd});
    const Expr xhat = fused(x - stats[0], stats[1], stats[2]);
    y = row->write(fused(xhat, weight, bias), x_input);
  }
};

class LayerNormBackward : public Halide::Generator<LayerNormBackward> {
 public:
  Input<Buffer<void, 2>> dy_input{"dy"}, x_input{"x"};
  Input<Buffer<void, 1>> weight_input{"weight"}, mean_input{"mean"}, rstd_input{"rstd"};
  Output<Func> dx{"dx"};
  Rows *row = nullptr;

  void configure() {
    for (auto *input : {&dy_input, &x_input}) input->set_type(row->storage_type());
    for (auto *input : {&weight_input, &mean_input, &rstd_input}) input->set_type(row->compute_type());
  }

  // With g = dy * weight:  dx = rstd * (g - average(g) - xhat * average(g * xhat)).
  void generate() {
    const Expr x = row->element(x_input), dy = row->element(dy_input), weight = row->parameter(weight_input);
    const Expr mean = row->statistic(mean_input), rstd = row->statistic(rstd_input);

    // The saved mean is rounded, so what is left after subtracting it is measured and taken off too.
    const Expr centred = x - mean, g = dy * weight;
    const Values average = row->averages("sums", {{centred}, {g}, {g, centred * rstd}});
    const Expr shift = 0 - average[0] * rstd;
    const Expr offset = 0 - average[1];
    const Expr slope = offset * shift - average[2];
    const Values terms = row->per_row("terms", {shift, offset + nan_unless_finite(slope), slope});

    // A single column has no gradient, but the fused product would leave its rounding error.
    const Expr scale = select(row->width() == 1, 0, rstd);
    const Expr xhat = fused(centred, rstd, terms[0]);
    row->sum_over_rows("dweight", {dy, xhat});
    row->sum_over_rows("dbias", {dy});
    dx = row->write(fused(xhat, terms[2], fused(dy, weight, terms[1])) * scale, dy_input);
  }
};

template <typename Generator>
Halide::Pipeline build(Rows &rows, const Halide::Target &target) {
  const auto generator = Generator::create(Halide::GeneratorContext(target), "layer_norm", "layer_norm");
  generator->row = &rows;
  return static_cast<Halide::Internal::AbstractGenerator &>(*generator).build_pipeline();
}

}  // namespace

Halide::Pipeline layer_norm(Pass pass, Rows &rows, const Halide::Target &target) {
  return pass == Pass::kForward ? build<LayerNormForward>(rows, target) : build<LayerNormBackward>(rows, target);
}

}  // namespace normkiln::compiler

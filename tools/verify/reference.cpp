#include "tools/verify/reference.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <vector>

#include "tools/verify/formula_judge.h"
#include "tools/verify/functions.h"

namespace normkiln::verify {
namespace {

// A problem with its tensors at hand, by the names that the formulas use.
struct Norm {
  explicit Norm(const Problem &problem) : p(problem) {}
  int64_t rows() const { return p.rows(); }
  int64_t width() const { return p.width(); }

  const Problem &p;
  const bool centres = p.variant.op == NORMKILN_LAYER_NORM;
  const Array &x = p["x"], &residual = p["residual"], &weight = p["weight"], &bias = p["bias"];
  const Array &y = p["y"], &sum = p["sum"], &mean = p["mean"], &rstd = p["rstd"];
  const Array &dy = p["dy"], &dsum = p["dsum"], &dx = p["dx"], &dweight = p["dweight"], &dbias = p["dbias"];
};

double tolerance_scale(const Norm &problem) { return problem.x.dtype() == NORMKILN_F64 ? kToleranceScale<double> : 1; }

// What is normalised. A double holds enough bits that rounding twice is the same as once.
double input_at(const Norm &p, int64_t index) {
  return p.residual ? round_to(p.x[index] + p.residual[index], p.x.dtype()) : p.x[index];
}

template <typename Real>
struct Row {
  Row(const Norm &problem, int64_t row)
      : start(problem.p.index(row, 0)), stride(problem.p.index(0, 1)), xhat(problem.width()) {
    for (size_t i = 0; i < xhat.size(); i++) xhat[i] = input_at(problem, at(i));
    for (int pass = 0; pass < 2 && problem.centres; pass++) {  // the second takes off what rounding left of the mean
      const Real shift = average([&](size_t i) { return xhat[i]; });
      for (Real &value : xhat) value -= shift;
      mean += shift;
    }
    variance = average([&](size_t i) { return xhat[i] * xhat[i]; });
    rstd = 1 / std::sqrt(variance + problem.p.eps);
    for (Real &value : xhat) value *= rstd;
  }

  int64_t at(size_t column) const { return start + (static_cast<int64_t>(column) * stride); }

  template <typename Term>
  Real average(Term term) const {
    Real sum = 0;
    for (size_t i = 0; i < xhat.size(); i++) sum += term(i);
    return sum / static_cast<Real>(xhat.size());
  }

  int64_t start, stride;
  std::vector<Real> xhat;
  Real mean = 0, variance = 0, rstd = 0;
};

class Judge {
 public:
  // `allowed` leaves out the last rounding, which is added here.
  template <typename Real>
  [[gnu::flatten]] void look_at(const char *name, const Array &result, int64_t index, Real expected, Real allowed) {
    if (!result) return;
    const double got = result[index];
    const Real bound = allowed + rounding_error(static_cast<double>(std::abs(expected) + allowed), result.dtype());
    const auto ratio = static_cast<double>(std::abs(got - expected) / bound);
    const double error = std::isnan(ratio) ? INFINITY : ratio;
    if (error > worst_.error) worst_ = {error, name, index, result.dtype(), got, expected};
  }

  Worst worst() const {
    if (worst_.name == nullptr) return {};
    std::ostringstream where;
    where.precision(worst_.dtype == NORMKILN_F64 ? 17 : 9);
    where << worst_.name << "[" << worst_.index << "] is " << worst_.got << ", and the reference is "
          << worst_.expected;
    return {worst_.error, where.str()};
  }

 private:
  struct {
    double error;
    const char *name;
    int64_t index;
    normkiln_dtype dtype;
    double got;
    long double expected;
  } worst_{};
};

double or_else(const Array &array, size_t index, double absent) {
  return array ? array[static_cast<int64_t>(index)] : absent;
}

template <typename Real>
Worst compare_forward(const Norm &p) {
  const Real tolerance = kForwardTolerance * tolerance_scale(p);
  Judge judge;
  for (int64_t r = 0; r < p.rows(); r++) {
    const Row<Real> row(p, r);
    judge.look_at<Real>("mean", p.mean, r, row.mean, tolerance * std::sqrt(row.variance));
    judge.look_at<Real>("rstd", p.rstd, r, row.rstd, tolerance * row.rstd);
    for (size_t i = 0; i < row.xhat.size(); i++) {
      const Real weight = or_else(p.weight, i, 1), y = (row.xhat[i] * weight) + or_else(p.bias, i, 0);
      const Real adding_bias = p.bias ? rounding_error(static_cast<double>(y), compute_dtype(p.x.dtype())) : 0;
      if (p.sum && p.sum[row.at(i)] != input_at(p, row.at(i)))
        return {INFINITY, "sum[" + std::to_string(row.at(i)) + "] is not x + residual"};
      judge.look_at<Real>("y", p.y, row.at(i), y,
                          (tolerance * std::abs(weight) * (1 + std::abs(row.xhat[i]))) + adding_bias);
    }
  }
  return judge.worst();
}

template <typename Real>
Worst compare_backward(const Norm &p) {
  const Real tolerance = kBackwardTolerance * tolerance_scale(p);
  Judge judge;
  std::vector<Real> g(p.width()), dweight(p.width()), dbias(p.width()), column_size(p.width());
  for (int64_t r = 0; r < p.rows(); r++) {
    const Row<Real> row(p, r);
    Real largest = 0;
    for (size_t i = 0; i < g.size(); i++) {
      const Real dy = p.dy[row.at(i)];
      g[i] = dy * or_else(p.weight, i, 1);
      largest = std::max(largest, std::abs(g[i]));
      dweight[i] += dy * row.xhat[i];
      dbias[i] += dy;
      column_size[i] += std::abs(dy) * (1 + std::abs(row.xhat[i]));
    }
    const Real offset = p.centres ? row.average([&](size_t i) { return g[i]; }) : 0;
    const Real slope = row.average([&](size_t i) { return g[i] * row.xhat[i]; });
    for (size_t i = 0; i < g.size(); i++) {
      const Real dx = (row.rstd * (g[i] - offset - (row.xhat[i] * slope))) + or_else(p.dsum, row.at(i), 0);
      const Real adding_dsum = p.dsum ? rounding_error(static_cast<double>(dx), compute_dtype(p.x.dtype())) : 0;
      judge.look_at<Real>("dx", p.dx, row.at(i), dx,
                          (tolerance * row.rstd * largest * (1 + std::abs(row.xhat[i]))) + adding_dsum);
    }
  }
  for (int64_t i = 0; i < p.width(); i++) {
    judge.look_at<Real>("dweight", p.dweight, i, dweight[i], tolerance * column_size[i]);
    judge.look_at<Real>("dbias", p.dbias, i, dbias[i], tolerance * column_size[i]);
  }
  return judge.worst();
}

template <typename Real>
Worst compare_in(const Problem &problem, Pass pass) {
  return pass == Pass::kForward ? compare_forward<Real>(Norm(problem)) : compare_backward<Real>(Norm(problem));
}

template <typename Real>
void set_statistics_in(Problem &problem) {
  const Norm norm(problem);
  Array &sum = problem["sum"], &mean = problem["mean"], &rstd = problem["rstd"];
  for (int64_t i = 0; i < sum.size(); i++) sum.set(i, input_at(norm, i));
  for (int64_t r = 0; r < problem.rows(); r++) {
    const Row<Real> row(norm, r);
    if (mean) mean.set(r, static_cast<double>(row.mean));
    if (rstd) rstd.set(r, static_cast<double>(row.rstd));
  }
}

}  // namespace

Worst compare(const Problem &problem, Pass pass) {
  if (!is_norm(problem.variant.op)) return compare_with_formula(problem, pass);
  return problem.dtype() == NORMKILN_F64 ? compare_in<long double>(problem, pass) : compare_in<double>(problem, pass);
}

void set_statistics(Problem &problem) {
  if (!is_norm(problem.variant.op)) return set_outputs_that_backward_reads(problem);
  problem.dtype() == NORMKILN_F64 ? set_statistics_in<long double>(problem) : set_statistics_in<double>(problem);
}

}  // namespace normkiln::verify

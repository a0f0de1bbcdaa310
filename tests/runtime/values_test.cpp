// Values that have broken other LayerNorm kernels, and the numerical promises.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::IsNan;
using testing::Pointwise;

SUITE_ON_EVERY_TARGET(Values);

// One row that repeats a pattern, with no weight or bias.
Problem plain_row(normkiln_dtype dtype, const std::vector<double> &pattern, int64_t width = 0) {
  Problem problem(dtype, 1, width == 0 ? std::ssize(pattern) : width);
  problem.weight = Array();
  problem.bias = Array();
  for (int64_t i = 0; i < problem.width(); i++) problem.x.set(i, pattern[i % pattern.size()]);
  return problem;
}

TEST_P(Values, SmallRowsGiveTheTextbookResult) {
  const Problem far = plain_row(NORMKILN_F32, {40000, 40001, 40002, 40003}), near = plain_row(NORMKILN_F32, {1, 2, 3});
  forward(far);
  forward(near);
  EXPECT_THAT(values_of(far.y), Pointwise(DoubleNear(1e-5), {-1.34164, -0.44721, 0.44721, 1.34164}));
  EXPECT_THAT(values_of(near.y), Pointwise(DoubleNear(1e-5), {-1.22474, 0.0, 1.22474}));
}

TEST_P(Values, AConstantRowGivesExactlyTheBias) {
  for (const normkiln_dtype dtype : kDtypes) {
    const double largest = dtype == NORMKILN_F16 ? 6e4 : 1e15;
    const std::vector<double> constants = {1234.567, -0.1, 0, 1e-7, 3e-30, 1e-42, largest};
    for (const int64_t width : {1, 3, 7, 29, 256, 768, 1001, 32768, 100003}) {
      Problem problem(dtype, std::ssize(constants), width, dtype);
      for (int64_t row = 0; row < problem.rows(); row++) problem.fill_row(row, constants[row], 0);
      problem.bias.set(0, 0);  // where even the least error would show
      forward(problem);
      for (int64_t row = 0; row < problem.rows(); row++) {
        ASSERT_EQ(values_of(problem.y, row * width, width), values_of(problem.bias))
            << describe(problem) << " row " << row;
      }
    }
  }
}

TEST_P(Values, OneColumnGivesTheBiasAndNoGradient) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16, NORMKILN_F64}) {
    for (const double weight : {2.0, 0.3}) {
      Problem problem(dtype, 37, 1);
      problem.x.fill(1e6);
      problem.weight.fill(weight);
      problem.bias.fill(3);
      both(problem);
      EXPECT_THAT(values_of(problem.y), Each(3));
      EXPECT_THAT(values_of(problem.dx), Each(0));
      EXPECT_EQ(problem.dweight[0], 0);
    }
  }
}

TEST_P(Values, F16IsComputedInF32) {
  Problem zeros = plain_row(NORMKILN_F16, {0}, 10);
  zeros.eps = 1e-12;
  forward(zeros);
  EXPECT_THAT(values_of(zeros.y), Each(0));

  const Problem large = plain_row(NORMKILN_F16, {8000, -8000}, 1024);
  forward(large);
  EXPECT_EQ(values_of(large.y), values_of(plain_row(NORMKILN_F16, {1, -1}, 1024).x));
}

TEST_P(Values, ARowBeyondTheRangeIsRightOrNaN) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
    for (const double size : {1e17, 1e18, 1.8e19, 1e20, 1e30, 3e38}) {
      for (const int64_t width : {4, 10, 64, 5000}) {
        for (const double other : {-1.0, 0.0, 0.99}) {
          const Problem problem = plain_row(dtype, {size, other * size}, width);
          both(problem);
          if (testing::Value(values_of(problem.y), Each(IsNan()))) {
            EXPECT_THAT(values_of(problem.dx), Each(IsNan()));
          } else {
            EXPECT_TRUE(keeps_promises(problem)) << size;
          }
        }
      }
    }
  }
}

TEST_P(Values, AccuracyHoldsWhenTheMeanIsAMillionDeviations) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_F64}) {
    for (const int64_t width : {2, 17, 127, 255, 768, 2048, 2049, 4096, 65537}) {
      const std::vector<double> means = {0, 0.45, 0.55, 1, 30, -1e3, 1e5, 1e6, -1e7};
      Problem problem(dtype, std::ssize(means), width);
      problem.weight = Array();
      problem.bias = Array();
      for (int64_t row = 0; row < problem.rows(); row++) problem.fill_row(row, means[row], 1);
      both(problem);
      EXPECT_TRUE(keeps_promises(problem));
    }
  }
}

// Equal terms round the same way each time, and an early outlier swallows every later square.
TEST_P(Values, AccuracyHoldsWhenRoundingErrorsDoNotCancel) {
  Random random(1);
  for (int trial = 0; trial < (on_cuda() ? 40 : 200); trial++) {
    const double scale = 1 + (static_cast<double>(random.below(1000)) / 1000);
    Problem two_values = plain_row(NORMKILN_F32, {1.49 * scale, -0.51 * scale}, 2048 << (trial % 3));
    Problem outlier = plain_row(NORMKILN_F32, {0.24, -0.24}, 2048 << (trial % 3));
    outlier.x.set(0, 1024 * scale);
    for (Problem *problem : {&two_values, &outlier}) {
      problem->dy.fill(0.1 * scale);
      both(*problem);
      ASSERT_TRUE(keeps_promises(*problem)) << "trial " << trial;
    }
  }
}

TEST_P(Values, AccuracyHoldsAtBothEndsOfTheRange) {
  for (const double deviation : {2e-15, 3e14}) {
    for (const double gradient : {1e-20, 3e14}) {
      Problem problem(NORMKILN_F32, 8, 777);
      problem.eps = 0;
      for (int64_t row = 0; row < problem.rows(); row++) problem.fill_row(row, row % 2 == 0 ? 0 : deviation, deviation);
      for (int64_t i = 0; i < problem.dy.size(); i++) problem.dy.set(i, problem.dy[i] * gradient);
      both(problem);
      EXPECT_TRUE(keeps_promises(problem)) << deviation << " " << gradient;
    }
  }
}

// The first poison is the NaN with every payload bit set, which careless rounding turns into zero.
void poison(Array &array, int64_t index, int kind) {
  array.set(index, std::array<double, 4>{0, NAN, INFINITY, -INFINITY}.at(kind));
  if (kind != 0) return;
  std::fill(array.data(index), array.data(index + 1), std::byte{0xff});
  array.data(index + 1)[-1] = std::byte{0x7f};
}

void expect_only_row_5_is_nan(const Array &result, const Array &clean, int64_t width) {
  EXPECT_THAT(values_of(result, 5 * width, width), Each(IsNan()));
  EXPECT_EQ(bytes_of(result, 0, 5 * width), bytes_of(clean, 0, 5 * width));
  EXPECT_EQ(bytes_of(result, 6 * width, 29 * width), bytes_of(clean, 6 * width, 29 * width));
}

TEST_P(Values, NaNAndInfinitySpoilOnlyTheirOwnRow) {
  for (const normkiln_dtype dtype : kDtypes) {
    for (const int64_t width : {1, 5, 19, 32, 100, 2100}) {
      const Problem clean(dtype, 35, width);
      both(clean);
      for (int kind = 0; kind < 4; kind++) {
        SCOPED_TRACE(describe(clean) + ", kind " + std::to_string(kind));
        Problem in_x(dtype, 35, width), in_dy(dtype, 35, width);
        poison(in_x.x, (5 * width) + (kind * (width - 1) / 3), kind);
        poison(in_dy.dy, (5 * width) + (kind * (width - 1) / 3), kind);
        both(in_x);
        both(in_dy);
        expect_only_row_5_is_nan(in_x.y, clean.y, width);
        expect_only_row_5_is_nan(in_x.dx, clean.dx, width);
        expect_only_row_5_is_nan(in_dy.dx, clean.dx, width);
      }
    }
  }
}

TEST_P(Values, ANaNOfF32SurvivesRoundingTo16Bits) {
  for (const normkiln_dtype dtype : {NORMKILN_F16, NORMKILN_BF16}) {
    for (const int64_t width : {9, 70}) {
      for (const char *statistic : {"mean", "rstd"}) {
        Problem problem(dtype, 1, width);
        problem.dweight = Array(dtype, width);
        forward(problem);
        poison(problem[statistic], 0, 0);
        backward(problem);
        EXPECT_THAT(values_of(problem.dx), Each(IsNan()));
        EXPECT_THAT(values_of(problem.dweight), Each(IsNan()));

        poison(problem.weight, 0, 0);
        poison(problem.bias, 1, 0);
        forward(problem);
        EXPECT_THAT(values_of(problem.y, 0, 3), ElementsAre(IsNan(), IsNan(), testing::Not(IsNan())));
      }
    }
  }
}

TEST_P(Values, ZerosInTheWeightGiveRightGradients) {
  Problem problem(NORMKILN_F32, 9, 100);
  for (int64_t i = 0; i < problem.width(); i += 3) problem.weight.set(i, 0);
  both(problem);
  EXPECT_TRUE(keeps_promises(problem));
}

TEST_P(Values, ParameterGradientsOfManyRowsAreRoundedOnce) {
  const Problem random(NORMKILN_BF16, 32768, 128, NORMKILN_BF16);
  both(random);
  EXPECT_TRUE(keeps_promises(random, Pass::kBackward));

  Problem equal_terms(NORMKILN_F32, 300000, 2);
  equal_terms.dy.fill(0.1);
  both(equal_terms);
  EXPECT_TRUE(keeps_promises(equal_terms, Pass::kBackward));
}

TEST_P(Values, EpsIsTakenAsGiven) {
  for (const double eps : {-0.25, 0.0, 7.0}) {
    Problem problem(NORMKILN_F32, 5, 300);
    problem.eps = eps;
    both(problem);
    EXPECT_TRUE(keeps_promises(problem)) << eps;
  }
  Problem no_variance = plain_row(NORMKILN_F32, {5}, 40);
  no_variance.eps = 0;
  forward(no_variance);
  EXPECT_THAT(values_of(no_variance.y), Each(IsNan()));
}

TEST_P(Values, GradientsMatchFiniteDifferences) {
  for (const int64_t width : {3, 13, 50}) {
    Problem problem(NORMKILN_F64, 3, width);
    both(problem);
    const auto loss_with = [&](Array &input, int64_t index, double value) {
      input.set(index, value);
      forward(problem);
      double loss = 0;
      for (int64_t i = 0; i < problem.y.size(); i++) loss += problem.y[i] * problem.dy[i];
      return loss;
    };
    for (const auto &[input, gradient] :
         {std::pair{&problem.x, &problem.dx}, {&problem.weight, &problem.dweight}, {&problem.bias, &problem.dbias}}) {
      for (int64_t i = 0; i < input->size(); i++) {
        const double at = (*input)[i], step = 1e-6;
        const double slope = (loss_with(*input, i, at + step) - loss_with(*input, i, at - step)) / (2 * step);
        input->set(i, at);
        ASSERT_NEAR((*gradient)[i], slope, 1e-6) << "width " << width << ", element " << i;
      }
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

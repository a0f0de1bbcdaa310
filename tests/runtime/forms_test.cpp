// What RMSNorm, a residual and channels-first data add to the promises.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::IsNan;
using testing::Pointwise;

SUITE_ON_EVERY_TARGET(Forms);

const Variant kRms = {NORMKILN_RMS_NORM};

TEST_P(Forms, RMSNormGivesTheTextbookResultAlsoOnAConstantRow) {
  Problem problem = problem_of(kRms, NORMKILN_F32, 3, 3);
  problem.weight = Array();
  for (int i = 0; i < 9; i++) problem.x.set(i, std::array{1, 2, 3, -7, -7, -7, 0, 0, 0}.at(i));
  forward(problem);
  EXPECT_THAT(values_of(problem.y),
              Pointwise(DoubleNear(1e-5), {0.46291, 0.92582, 1.38873, -1.0, -1.0, -1.0, 0.0, 0.0, 0.0}));
}

TEST_P(Forms, RMSNormTakesAnInfinityAsItsFormulaDoes) {
  for (const normkiln_dtype dtype : kDtypes) {
    for (const int64_t width : {5, 100, 40000}) {
      const Problem clean = problem_of(kRms, dtype, 3, width);
      Problem problem = problem_of(kRms, dtype, 3, width);
      problem.x.set(0, -INFINITY);
      problem.x.set(width + 1, NAN);
      both(clean);
      both(problem);
      EXPECT_THAT(problem.y[0], IsNan());
      EXPECT_THAT(values_of(problem.y, 1, width - 1), Each(0)) << describe(problem);
      EXPECT_THAT(values_of(problem.y, width, width), Each(IsNan()));
      EXPECT_THAT(values_of(problem.dx, 0, 2 * width), Each(IsNan()));
      EXPECT_EQ(bytes_of(problem.y, 2 * width, width), bytes_of(clean.y, 2 * width, width));
      EXPECT_EQ(bytes_of(problem.dx, 2 * width, width), bytes_of(clean.dx, 2 * width, width));
    }
  }
}

TEST_P(Forms, RMSNormIsRightWhereItsSquaresOverflow) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16, NORMKILN_F64}) {
    for (const int64_t width : {4, 64, 5000}) {
      for (const int64_t pixels : {0, 16}) {
        Problem problem = problem_of({NORMKILN_RMS_NORM, false, pixels}, dtype, 16, width);
        for (int row = 0; row < 16; row += 2)
          problem.fill_row(row, 0, dtype == NORMKILN_F64 ? std::pow(1e20, row) : std::pow(10, 16 + (1.5 * row)));
        forward(problem);
        EXPECT_TRUE(keeps_promises(problem, Pass::kForward));
      }
    }
  }
}

TEST_P(Forms, GradientsMatchFiniteDifferences) {
  for (const normkiln_op op : kNorms) {
    Problem p = problem_of({op, true}, NORMKILN_F64, 2, 13);
    both(p);
    const auto loss_with = [&](Array &input, int64_t index, double value) {
      input.set(index, value);
      forward(p);
      double loss = 0;
      for (int64_t i = 0; i < p.y.size(); i++) loss += (p.y[i] * p.dy[i]) + (p.sum[i] * p.dsum[i]);
      return loss;
    };
    for (const auto &[input, gradient] : {std::pair{&p.x, &p.dx}, {&p.residual, &p.dx}, {&p.weight, &p.dweight}}) {
      for (int64_t i = 0; i < input->size(); i++) {
        const double at = (*input)[i],
                     slope = (loss_with(*input, i, at + 1e-6) - loss_with(*input, i, at - 1e-6)) / 2e-6;
        input->set(i, at);
        ASSERT_NEAR((*gradient)[i], slope, 1e-6) << describe(p) << ", element " << i;
      }
    }
  }
}

TEST_P(Forms, AResidualGivesTheBitsOfAddingFirstWithOrWithoutTheSum) {
  for (const normkiln_op op : kNorms) {
    for (const normkiln_dtype dtype : kDtypes) {
      for (const int64_t width : {1, 7, 19, 96, 1001, 2304}) {
        Problem fused = problem_of({op, true}, dtype, 11, width), no_sum = problem_of({op, true}, dtype, 11, width);
        const Problem plain = problem_of({op}, dtype, 11, width);
        for (Problem *problem : {&fused, &no_sum}) {
          problem->make_rows_awkward();
          problem->residual.set(10 * width, INFINITY);
        }
        no_sum.sum = Array();
        both(fused);
        forward(no_sum);
        std::ranges::copy(fused.sum.bytes(), plain.x.data());
        both(plain);
        ASSERT_TRUE(fused.y.same_bits(plain.y) && no_sum.y.same_bits(plain.y)) << describe(fused);
        ASSERT_TRUE(fused.rstd.same_bits(plain.rstd) && fused.dweight.same_bits(plain.dweight)) << describe(fused);
      }
    }
  }
}

// Leftover pixels, and those of mixed layouts, go through copies.
TEST_P(Forms, ChannelsFirstGivesTheBitsOfTheDenseCall) {
  Random random(4);
  for (int trial = 0; trial < 96; trial++) {
    const int64_t pixels = std::array{4, 16, 49, 64, 83, 196}.at(random.below(6)),
                  rows = pixels * (1 + random.below(2));
    const int64_t width = 1 + random.below(int64_t{8} << random.below(pixels < 64 ? 10 : 6));
    const Variant variant = {kNorms.at(trial / 4 % 2), random.below(4) == 0, pixels};
    const normkiln_dtype dtype = kDtypes.at(trial % 4), parameter_dtype = trial % 3 == 0 ? dtype : compute_dtype(dtype);
    Problem dense = problem_of({variant.op, variant.residual}, dtype, rows, width, parameter_dtype);
    Problem images = problem_of(variant, dtype, rows, width, parameter_dtype);
    const bool has_statistics = random.below(3) != 0, has_dx = random.below(5) != 0;
    for (Problem *problem : {&dense, &images}) {
      problem->make_rows_awkward();
      if (!has_statistics) problem->rstd = Array();
      if (!has_dx) problem->dx = Array();
      both(*problem);
    }
    ASSERT_TRUE(same_in_any_layout(images, dense)) << describe(images) << ", trial " << trial;
  }
}

TEST_P(Forms, OutputsMayOverwriteInputsInEveryLayout) {
  for (const int64_t pixels : {0, 35}) {
    for (const int turn : {0, 1}) {
      const Variant variant = {NORMKILN_RMS_NORM, true, pixels};
      const Problem apart = problem_of(variant, NORMKILN_BF16, 70, 75),
                    in_place = problem_of(variant, NORMKILN_BF16, 70, 75);
      both(apart);
      for (const Pass pass : kPasses) call(in_place.arguments_in_place(pass, turn));
      EXPECT_TRUE(in_place.same_outputs(apart));
    }
  }
}

TEST(ChannelsFirst, WholeStepsOfPixelsReachTheirKernelsUncopied) {
  static std::vector<const void *> inputs;
  const auto watch = [](std::vector<Kernel> &kernels) {
    for (Kernel &kernel : kernels) {
      kernel.run = [](const KernelArguments *arguments) { return inputs.push_back(arguments->data[0]), 0; };
    }
  };
  if (machine_for().best_target == Target::kBaseline) GTEST_SKIP() << "baseline x86 copies";
  for (const normkiln_op op : kNorms) {
    const Problem images = problem_of({op, false, 3136}, NORMKILN_F32, 6272, 96);
    run_both(images, EditedLibrary(watch).dispatch());
    const auto is_in_x = testing::AllOf(testing::Ge<const void *>(images.x.data()),
                                        testing::Lt<const void *>(images.x.data(images.x.size())));
    EXPECT_THAT(std::exchange(inputs, {}), testing::AllOf(testing::Not(testing::IsEmpty()), Each(is_in_x)));
  }
}

}  // namespace
}  // namespace normkiln::tests

// The values that layer_norm and rms_norm promise, in the shipped op files.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::Each;

SUITE_ON_EVERY_TARGET(ShippedOps);

bool centres(normkiln_op op) { return std::string_view(name_of(op)).find("layer_norm") != std::string_view::npos; }

bool gates_first(normkiln_op op) { return op == op_named("gated_rms_norm_mamba"); }

bool has_silu(const Problem &problem) { return std::string_view(name_of(problem.variant.op)).starts_with("gated"); }

double scale_at(const Problem &problem, int64_t element) {
  return problem["scale"][element * problem["scale"].size() / problem["q"].size()];
}

// One row that repeats the values. All else is neutral, but for a gate, whose SiLU is 32.
Problem bare_norm(normkiln_op op, normkiln_dtype dtype, int64_t width, const std::vector<double> &values) {
  width *= fitting(op, 1);
  Problem problem = problem_of({op}, dtype, 1, width);
  for (int64_t i = 0; i < width; i++) problem.x.set(i, values[i % values.size()] / (gates_first(op) ? 32 : 1));
  const Signature &signature = problem.signature(Pass::kForward);
  for (const int i : signature.columns) problem[signature.tensors[i].name].fill(signature.tensors[i].if_absent);
  problem.residual.fill(0);
  problem["gate"].fill(has_silu(problem) ? 32 : 1);
  problem["cos"].fill(1);
  return problem;
}

// A quantised row is right to half a step.
void expect_normalised(const Problem &problem, const std::vector<double> &values) {
  const Array &q = problem["q"];
  for (int64_t i = 0; i < problem.width(); i++) {
    const double got = q ? q[i] * scale_at(problem, i)
                         : problem.y[i] / (has_silu(problem) && !gates_first(problem.variant.op) ? 32 : 1);
    const double step = q ? rounding_error(q[i], q.dtype()) * scale_at(problem, i) : 0;
    ASSERT_NEAR(got, values[i % values.size()], 1e-5 + step) << describe(problem);
  }
}

TEST(ShippedOpList, HasFifteenOpsAndElevenBackwards) {
  EXPECT_EQ(op_files().size(), 15);
  EXPECT_EQ(std::ranges::count_if(op_files(), [](normkiln_op op) { return has_pass(op, Pass::kBackward); }), 11);
}

TEST_P(ShippedOps, KnownRowsGiveKnownValues) {
  for (const normkiln_op op : op_files()) {
    const auto expect = [&](normkiln_dtype dtype, int64_t width, const std::vector<double> &x,
                            const std::vector<double> &y, double eps = 1e-5) {
      Problem problem = bare_norm(op, dtype, width, x);
      problem.eps = eps;
      forward(problem);
      expect_normalised(problem, y);
    };
    expect(NORMKILN_F16, 10, {0}, {0}, 1e-12);
    expect(NORMKILN_F16, 1024, {8000, -8000}, {1, -1});
    expect(NORMKILN_F32, 4, {2, -2}, {1, -1}, 0);
    expect(NORMKILN_F32, 4, {2, -2}, {2, -2}, -3);
    if (centres(op)) {
      expect(NORMKILN_F32, 4, {40000, 40001, 40002, 40003}, {-1.341635, -0.447212, 0.447212, 1.341635});
      expect(NORMKILN_F32, 3, {1, 2, 3}, {-1.224736, 0, 1.224736});
    } else {
      expect(NORMKILN_F32, 3, {1, 2, 3}, {0.462910, 0.925819, 1.388729});
    }
  }
}

TEST_P(ShippedOps, SquaresThatOverflowGiveTheRightRowOrNaN) {
  for (const normkiln_op op : op_files()) {
    const Problem problem = bare_norm(op, NORMKILN_F32, 4, {1e30, -1e30});
    forward(problem);
    if (!centres(op) || !std::isnan(problem.y ? problem.y[0] : problem["scale"][0]))
      expect_normalised(problem, {1, -1});
  }
}

TEST_P(ShippedOps, AConstantRowGivesExactlyTheShift) {
  for (const int64_t width : {256, 768, 32768}) {
    Problem problem = problem_of({op_named("adaptive_layer_norm")}, NORMKILN_F32, 2, width);
    problem.x.fill(1234.567);
    forward(problem);
    EXPECT_EQ(values_of(problem.y, width), values_of(problem["shift"]));
  }
}

TEST_P(ShippedOps, ASingleColumnGivesExactlyTheShiftAndNoGradient) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
    Problem problem = problem_of({op_named("adaptive_layer_norm")}, dtype, 5, 1);
    problem.x.fill(1e6);
    problem["scale"].fill(1.3);
    problem["shift"].fill(3);
    both(problem);
    EXPECT_THAT(values_of(problem.y), Each(3));
    EXPECT_THAT(values_of(problem.dx), Each(0));
    EXPECT_THAT(values_of(problem["dscale"]), Each(0));
  }
}

TEST_P(ShippedOps, FarMeansAndZerosInTheColumnsKeepThePromises) {
  for (const normkiln_op op : op_files()) {
    for (const int64_t width : {17, 127, 255}) {
      Problem problem = problem_of({op}, NORMKILN_F32, 3, width);
      for (int64_t row = 0; row < 3; row++) problem.fill_row(row, 1000, 1);
      Array &column = problem[problem.weight ? "weight" : "scale"];
      for (int64_t i = 0; i < width; i += 3) column.set(i, i % 2 == 0 ? 0 : -1);
      both(problem);
      EXPECT_TRUE(keeps_promises(problem));
      EXPECT_TRUE(std::ranges::all_of(values_of(problem.dx), [](double value) { return std::isfinite(value); }));
    }
  }
}

TEST_P(ShippedOps, OneNaNOrInfinitySpoilsItsRowAndNoOther) {
  for (const normkiln_op op : op_files()) {
    const int64_t width = fitting(op, 45);
    for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_F16, NORMKILN_BF16}) {
      const Problem clean = problem_of({op}, dtype, 5, width);
      Problem problem = problem_of({op}, dtype, 5, width);
      std::fill_n(problem.x.data(width + 7), size_of(dtype), std::byte{0xff});  // a NaN with every bit of its payload
      problem.x.data(width + 8)[-1] = std::byte{0x7f};
      problem.x.set((4 * width) - 1, -INFINITY);
      both(clean);
      both(problem);
      EXPECT_TRUE(keeps_promises(problem));
      EXPECT_TRUE(std::isnan(problem.y ? problem.y[width] : problem["scale"][1])) << describe(problem);
      for (const char *name : {"y", "q", "dx"}) {
        for (int64_t row = 0; row < 5 && problem[name]; row += 2)
          EXPECT_EQ(bytes_of(problem[name], row * width, width), bytes_of(clean[name], row * width, width));
      }
    }
  }
}

TEST_P(ShippedOps, ColumnGradientsOfManyRowsAreRoundedOnce) {
  Problem problem =
      problem_of({op_named("adaptive_layer_norm")}, NORMKILN_BF16, on_cuda() ? 1000 : 32768, 8, NORMKILN_BF16);
  for (int64_t i = 0; i < problem.dy.size(); i += 8) problem.dy.set(i, 1);
  backward(problem);
  EXPECT_TRUE(keeps_promises(problem, Pass::kBackward));
  EXPECT_EQ(problem["dshift"][0], problem.rows());
}

TEST(ShippedOpRows, MayBeMillionsWide) {
  const normkiln_op op = op_named("rms_norm_gemma");
  Problem problem = problem_of({op}, NORMKILN_F32, 1, 2097152);
  problem.fill_row(0, 3, 1);
  run(problem, Pass::kForward, library_dispatch(op));
  EXPECT_TRUE(keeps_promises(problem, Pass::kForward));
}

}  // namespace
}  // namespace normkiln::tests

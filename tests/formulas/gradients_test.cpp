// The gradients of row outputs, and those that are absent.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(Gradients);

using Numbers = std::vector<double>;

// One row of ops/edges.json, in which sum is x. Only the gradients that are named arrive.
Problem edges(const Numbers &x, const std::map<std::string, double> &arriving) {
  Problem problem = problem_of({op_named("edges")}, NORMKILN_F32, 1, std::ssize(x));
  for (int64_t i = 0; i < std::ssize(x); i++) problem["x"].set(i, x[i]);
  problem["residual"].fill(0);
  problem["weight"].fill(1);
  const Signature &signature = problem.signature(Pass::kBackward);
  for (const int i : signature.gradients) {
    const std::string name = signature.tensors[i].name;
    arriving.contains(name) ? problem[name].fill(arriving.at(name)) : void(problem[name] = Array());
  }
  return problem;
}

Numbers numbers_in(const Array &array) {
  Numbers numbers(array.size());
  for (int64_t i = 0; i < array.size(); i++) numbers[i] = array[i];
  return numbers;
}

TEST_P(Gradients, ArriveThroughRowOutputsAndAddNothingWhereTheyAreAbsent) {
  struct Case {
    Numbers x;
    std::map<std::string, double> arriving;
    Numbers dx, dweight;
  };
  const double inf = INFINITY;
  for (const Case &each : std::vector<Case>{
           {{1, 2, 3, 4}, {{"dsquare", 1}}, {0.5, 1, 1.5, 2}, {0, 0, 0, 0}},
           {{3, 4}, {{"dr", 7}}, {-0.23759, -0.31678}, {0, 0}},
           {{5, 0, 5, -7}, {{"dtop", 2}}, {1, 0, 1, 0}, {5, 0, 5, 0}},
           {{0, 1, 2, 3}, {{"dy", 1}}, {0.53452, 0.30544, 0.07636, -0.15272}, {0, 0.53452, 1.06904, 1.60357}},
           {{-inf, 1, 2, 3}, {{"dsum", 1}}, {1, 1, 1, 1}, {0, 0, 0, 0}},
           {{0, 0, 0, 0}, {{"dsum", 1}, {"dsquare", 1}}, {1, 1, 1, 1}, {0, 0, 0, 0}},
           {{-inf, NAN, 0, 3}, {}, {0, 0, 0, 0}, {0, 0, 0, 0}}}) {
    const Problem problem = edges(each.x, each.arriving);
    both(problem);
    EXPECT_THAT(numbers_in(problem["dx"]), testing::Pointwise(testing::DoubleNear(1e-5), each.dx));
    EXPECT_THAT(numbers_in(problem["dweight"]), testing::Pointwise(testing::DoubleNear(1e-5), each.dweight));
  }
}

TEST_P(Gradients, AreRightForAnyOfThemOnManyRowsWithZerosAndInfinities) {
  for (uint32_t arriving = 0; arriving < 64; arriving += on_cuda() ? 5 : 1) {
    Problem problem = problem_of({op_named("edges")}, NORMKILN_F32, arriving == 40 ? 1100 : 9, 3 + arriving);
    problem["x"].set(1, INFINITY);
    problem["x"].set(5 * problem.width(), 0);
    problem["residual"].set(5 * problem.width(), 0);
    const Signature &signature = problem.signature(Pass::kBackward);
    for (const int i : signature.gradients) {
      if ((arriving >> signature.gradients.before(i).size() & 1) == 0) problem[signature.tensors[i].name] = Array();
    }
    both(problem);
    EXPECT_TRUE(keeps_promises(problem)) << arriving;
  }
}

TEST_P(Gradients, OfElementsAloneNeedNoTensorThatOnlyThoseOfRowsRead) {
  for (const bool has_row : {false, true}) {
    const Problem problem = edges({1, 2, 3, 4}, {{has_row ? "dtop" : "dsum", 1}});
    forward(problem);
    Arguments args = problem.arguments(Pass::kBackward);
    args.set(args.signature().index_of("x"), {});
    if (has_row) {
      EXPECT_EQ(args.call(nullptr), NORMKILN_INVALID_ARGUMENT);
      EXPECT_THAT(normkiln_last_error(), testing::HasSubstr("x is absent"));
    } else {
      call(args);
      EXPECT_THAT(numbers_in(problem["dx"]), testing::Each(1));
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

// Calls as engines make them take ways of their own through the runtime. Each gives the bits of the plain call.
#include <deque>

#include "tests/support/fixtures.h"
#include "tests/support/strided.h"

namespace normkiln::tests {
namespace {

using EngineCalls = OnEveryTarget;
std::vector<Target> cpu_targets() {
  std::vector<Target> targets = runnable_targets();
  std::erase(targets, Target::kCuda);
  return targets;
}
INSTANTIATE_TEST_SUITE_P(, EngineCalls, testing::ValuesIn(cpu_targets()),
                         [](const auto &test) { return name_of(test.param); });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(EngineCalls);

TEST_P(EngineCalls, ParametersThatAreReadInPlaceOrAbsentChangeNoBit) {
  Random random(7);
  for (const normkiln_op op : library_ops()) {
    const EditedLibrary converting(
        [](auto &kernels) { std::erase_if(kernels, [](const Kernel &k) { return k.conditions.reads_in_place != 0; }); },
        dispatch(op).machine, op);
    for (int trial = 0; trial < 12; trial++) {
      const normkiln_dtype dtype = kDtypes[trial % 3];
      const int64_t rows = 1 + random.below(3), width = fitting(op, 32 + random.below(100));
      const uint64_t absent = random.next();
      const Variant variant = {op, is_norm(op) && trial % 2 == 0};
      const auto solve = [&](const Dispatch &dispatch, int64_t gap) {
        Problem problem = problem_of(variant, dtype, rows, width, dtype);
        const Signature &signature = problem.signature(Pass::kForward);
        for (const int i : signature.columns) {
          if (signature.tensors[i].optional && (absent >> i & 1) != 0) problem[signature.tensors[i].name] = Array();
        }
        Arguments args = problem.arguments(Pass::kForward);
        normkiln_input x = args[0];
        const Strided view(x, problem.x, {rows, width},
                           {width + gap, 1});  // a gap leaves the short cut for dense calls
        args.set(0, x);
        run(args, dispatch);
        return problem;
      };
      const Problem converted = solve(converting.dispatch(), 0);
      for (const int64_t gap : {0, 3})
        EXPECT_TRUE(solve(dispatch(op), gap).same_outputs(converted)) << describe(converted) << ", gap " << gap;
    }
  }
}

TEST_P(EngineCalls, StagedStoresFillTheOutputAtEveryAlignmentAndNothingBesideIt) {
  Dispatch streaming = dispatch(NORMKILN_RMS_NORM);
  streaming.machine.cache_bytes = 1;
  for (const auto &[rows, width] : {std::pair{4, 33}, {5, 301}, {4, 256}}) {
    const Problem plain = problem_of({NORMKILN_RMS_NORM, true}, NORMKILN_BF16, rows, width);
    forward(plain);
    for (int64_t lead = 0; lead < 32; lead++) {
      Arguments args = plain.arguments(Pass::kForward);
      std::map<int, Array> moved;
      const auto start_of = [&](int i) { return (lead * (1 + (2 * i))) % 32; };
      for (const int i : args.signature().written & args.signature().elements)
        args.move(i,
                  (moved[i] = Array(NORMKILN_BF16, (rows * width) + 64, Placement::kStartsAtGuard)).data(start_of(i)));
      run(args, streaming);
      for (const auto &[i, array] : moved) {
        const Array expected(NORMKILN_BF16, array.size());
        std::ranges::copy(plain.tensor(Pass::kForward, i).bytes(), expected.data(start_of(i)));
        ASSERT_TRUE(std::ranges::equal(array.bytes(), expected.bytes())) << describe(plain) << ", lead " << lead;
      }
    }
  }
}

TEST_P(EngineCalls, ThreadsThatShareColumnsChangeNoBitAlsoInPlaceOrWithoutStatistics) {
  Random random(11);
  for (const normkiln_op op : library_ops()) {
    if (!has_pass(op, Pass::kBackward)) continue;
    Dispatch eager = dispatch(op);
    eager.least_elements_per_task = 1;
    for (int trial = 0; trial < 6; trial++) {
      const int64_t rows = trial == 5 ? 260 : 2 + random.below(20), width = 512 + random.below(trial == 5 ? 9 : 900);
      const int threads = std::array{4, 8, 64}[trial % 3];
      int most_tasks = 0;
      const auto solve = [&](const normkiln_context &context) {
        Problem problem = problem_of({op, is_norm(op) && trial % 2 == 0}, kDtypes[trial % 3], rows, width);
        forward(problem);
        if (is_norm(op) && trial >= 3) problem.mean = Array(), problem.rstd = Array();
        run(trial == 1 ? problem.arguments_in_place(Pass::kBackward, 0) : problem.arguments(Pass::kBackward), eager,
            &context);
        return problem;
      };
      const Problem alone = solve(taking_turns(1));
      EXPECT_TRUE(solve(with_threads(threads, most_tasks)).same_outputs(alone)) << describe(alone);
      if (is_norm(op) && GetParam() != Target::kBaseline) {
        EXPECT_EQ(most_tasks, std::min<int64_t>(threads, (trial == 5 ? 3 : 1) * (width / kNarrowestSlice)))
            << describe(alone);
      }
    }
  }
}

// Of (samples, tokens, heads, width), for x alone and for every element tensor.
TEST_P(EngineCalls, SlicedHeadsAndTransposedTensorsGiveTheBitsOfDenseOnes) {
  const Sizes shape = {2, 37, 2, 75};
  for (const Sizes &strides :
       std::vector<Sizes>{{37 * 450, 450, 75, 1}, {40 * 500, 500, -80, 1}, {74, 2, 1, 148}, {80 * 75, 2, 1, 80}}) {
    for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
      for (const bool is_for_all : {false, true}) {
        const Variant variant = {.residual = true, .leading = {2, 37, 2}};
        const Problem dense = problem_of(variant, dtype, 148, 75), problem = problem_of(variant, dtype, 148, 75);
        both(dense);
        for (const Pass pass : kPasses) {
          Arguments args = problem.arguments(pass);
          std::deque<Strided> views;
          for (const int i : is_for_all ? args.signature().elements : TensorSet{1}) {
            normkiln_input tensor = args[i];
            views.emplace_back(tensor, problem.tensor(pass, i), shape, strides);
            args.set(i, tensor);
          }
          call(args);
          ASSERT_TRUE(std::ranges::all_of(views, &Strided::move_back));
        }
        EXPECT_TRUE(problem.same_outputs(dense)) << describe(dense) << " " << testing::PrintToString(strides);
      }
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

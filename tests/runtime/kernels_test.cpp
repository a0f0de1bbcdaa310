// The table: every kernel is right, selection changes where it says, and no choice changes a bit.
#include <optional>
#include <set>

#include "tests/support/fixtures.h"
#include "tests/support/strided.h"

namespace normkiln::tests {
namespace {

std::vector<const Kernel *> runnable_kernels() {
  std::vector<const Kernel *> kernels;
  for (const Kernel &kernel : all_kernels(normkiln_kernel_table)) {
    if (machine_for().runs(kernel.conditions.target)) kernels.push_back(&kernel);
  }
  return kernels;
}

// Runs the pass, and counts the rows that one of the library's kernels gets.
int64_t rows_taken_by(const Kernel &watched, const Problem &problem, int64_t cache_bytes, Vendor vendor, int threads) {
  static KernelFunction real;
  static int64_t rows;
  real = watched.run;
  rows = 0;
  const auto watch = [&](std::vector<Kernel> &kernels) {
    kernels[&watched - normkiln_kernel_table.kernels].run = [](const KernelArguments *arguments) {
      rows += arguments->rows;
      return real(arguments);
    };
  };
  const Conditions &c = watched.conditions;
  Arguments args = problem.arguments(c.pass);
  // Beyond the cache, normal stores are for outputs with gaps.
  const int main = args.signature().main_output();
  std::optional<Strided> gapped;
  if (normkiln_input output = args[main]; c.footprint == Footprint::kExceedsCache && c.streams == 0) {
    gapped.emplace(output, problem.tensor(c.pass, main), Sizes{problem.rows(), problem.width()},
                   Sizes{problem.width() + 1, 1});
    args.set(main, output);
  }
  const EditedLibrary library(watch, {c.target, cache_bytes, vendor});
  Dispatch dispatch = library.dispatch();
  dispatch.least_elements_per_task = 1;
  const normkiln_context context = taking_turns(threads);
  run(args, dispatch, &context);
  EXPECT_TRUE(!gapped || gapped->move_back());
  return rows;
}

class EveryKernel : public testing::TestWithParam<const Kernel *> {
 protected:
  static const Conditions &conditions() { return GetParam()->conditions; }

  static Problem problem_for(int64_t rows, int64_t width, Placement placement = Placement::kStartsAtGuard) {
    const Form &form = conditions().form;
    return problem_of({form.op, form.extras != 0, form.channels_first != 0 ? rows : 0}, conditions().dtype, rows, width,
                      conditions().reads_in_place != 0 ? conditions().dtype : normkiln_dtype{}, placement);
  }

  // Runs the pass through ordinary selection, checks the result, and tells whether this kernel had a part in it.
  static bool is_chosen(int64_t rows, int64_t width, bool exceeds_cache,
                        Placement placement = Placement::kStartsAtGuard,
                        bool is_amd = conditions().vendor == Vendor::kAmd,
                        bool has_threads = conditions().splits_columns != 0) {
    const Conditions &c = conditions();
    Problem problem = problem_for(rows, width, placement);
    if (c.pass == Pass::kBackward) set_statistics(problem);
    const int64_t bytes = bytes_per_element(signature_of(c), c.dtype, c.form) * problem.x.size();
    const int64_t taken = rows_taken_by(*GetParam(), problem, exceeds_cache ? bytes - 1 : bytes,
                                        is_amd ? Vendor::kAmd : Vendor::kIntel, has_threads ? 4 : 1);
    EXPECT_TRUE(keeps_promises(problem, c.pass));
    return taken > 0;
  }
};

INSTANTIATE_TEST_SUITE_P(, EveryKernel, testing::ValuesIn(runnable_kernels()),
                         [](const auto &test) { return test.param->name; });

TEST_P(EveryKernel, KeepsThePromisesAndThePlainestKernelsBitsAlsoInPlace) {
  const Worst worst = check_kernel(*GetParam(), Placement::kEndsAtGuard);
  EXPECT_TRUE(worst.within_promise()) << worst.where;
}

TEST_P(EveryKernel, IsChosenInsideItsConditionsAndNeverOutside) {
  const Conditions &c = conditions();
  const int64_t fewest = std::max<int64_t>(c.rows.min, c.row_multiple);
  std::set<int64_t> widths;  // the edges of this kernel's range, and of each range that cuts into it
  for (const Kernel &other : library_dispatch().family(c.target, c.pass, c.dtype, c.form)) {
    for (const int64_t edge : {other.conditions.width.min, other.conditions.width.max}) {
      for (const int64_t width : {edge - 1, edge, edge + 1, (edge + 8) / 8 * 8, (edge + 32) / 32 * 32}) {
        if (c.width.contains(width) && width < 1 << 20) widths.insert(width);
      }
    }
  }
  const bool large = c.footprint == Footprint::kExceedsCache;
  // Few rows may go to a kernel that reads in place, and this one may get only what is left of many.
  int64_t rows = fewest;
  const auto takes = [&](int64_t width) { return is_chosen(rows, width, large); };
  auto chosen = std::ranges::find_if(widths, takes);
  for (; chosen == widths.end() && rows < fewest + 32; chosen = std::ranges::find_if(widths, takes))
    rows += rows == fewest ? 4 : 28;
  ASSERT_NE(chosen, widths.end()) << "no call reaches this kernel";
  const int64_t width = *chosen;

  for (const int64_t inside : {c.width.min, std::min(c.width.max, c.width.min + 5000)})
    is_chosen(rows + 1, inside, large);
  EXPECT_FALSE(c.width.min > 1 && is_chosen(rows, c.width.min - 1, large));
  EXPECT_FALSE(c.width.max < kAnyWidth.max && is_chosen(rows, c.width.max + 1, large));
  EXPECT_FALSE(fewest > 1 && is_chosen(fewest - 1, width, large));
  EXPECT_FALSE(c.rows.max < kAnyRows.max && is_chosen(c.rows.max + 1, width, large));
  EXPECT_FALSE(c.footprint != Footprint::kAny && is_chosen(rows, width, !large));
  const Placement aligned = Placement::kStartsAtGuard;
  EXPECT_FALSE(c.vendor != Vendor::kAny && is_chosen(rows, width, large, aligned, c.vendor != Vendor::kAmd));
  EXPECT_FALSE(c.splits_columns != 0 && is_chosen(rows, width, large, aligned, false, /*has_threads=*/false));
  EXPECT_EQ(is_chosen(rows, width, large, Placement::kOneElementIn), c.streams <= kStaged);
  const int64_t block_wider = width + (kStreamedBlock / size_of(c.dtype));
  EXPECT_FALSE(c.streams == kCacheLine && c.form.channels_first == 0 && is_chosen(rows, block_wider, large));
}

TEST(Steps, TheKernelOfTheWholeStepsAlsoTakesARaggedLastOne) {
  for (const Target target : runnable_targets()) {
    for (const normkiln_op op : library_ops()) {
      for (const int rows : {6, 14, 22}) {  // some kernels take rows in pairs
        const Problem problem = problem_of({op}, dtype_for(op, rows % 3), rows, 64);
        EXPECT_THAT(rows_of_each_kernel_call(problem.arguments(Pass::kForward), target), testing::ElementsAre(rows))
            << describe(problem) << " on " << name_of(target);
      }
    }
  }
}

TEST(Properties, RandomCallsKeepThePromisesWithTheSameBitsOnEveryTarget) {
  Random random(3);
  for (int trial = 0; trial < 300; trial++) {
    const normkiln_dtype dtype = kDtypes[random.below(4)];
    const int64_t width = 1 + random.below(int64_t{8} << random.below(11)),
                  rows = 1 + random.below((30000 / width) + 4);
    const double eps = std::array{1e-5, 1e-12, 0.5}[random.below(3)];
    const Variant variant = {kNorms[random.below(2)], random.below(3) == 0, random.below(3) == 0 ? rows : 0};
    const auto solve = [&](const Dispatch &dispatch) {
      Problem problem = problem_of(variant, dtype, rows, width, trial % 2 == 0 ? dtype : compute_dtype(dtype));
      if (trial % 3 == 0) problem.make_rows_awkward();
      if (dtype != NORMKILN_F16) problem.eps = eps;  // a small eps makes gradients that f16 cannot hold
      run_both(problem, dispatch);
      return problem;
    };
    const Problem first = solve(library_dispatch());
    ASSERT_TRUE(keeps_promises(first)) << "trial " << trial;
    for (const Target target : runnable_targets()) {
      const int64_t cache_bytes = target == runnable_targets().back() || trial % 2 == 0 ? 1 : INT64_MAX;
      ASSERT_TRUE(solve({&normkiln_kernel_table, {target, cache_bytes, kVendors[trial / 2 % 2]}}).same_outputs(first))
          << "trial " << trial << " on " << name_of(target);
    }
  }
}

TEST(Properties, ScalingByAPowerOfTwoOrNegatingChangesOnlyWhatItShould) {
  for (const int64_t width : {6, 21, 500}) {
    Problem plain(NORMKILN_F32, 20, width), scaled(NORMKILN_F32, 20, width);
    plain.eps = scaled.eps = 0;
    plain.bias = Array();
    scaled.bias = Array();
    for (int64_t i = 0; i < plain.x.size(); i++) scaled.x.set(i, plain.x[i] * -1024);
    run_both(plain, library_dispatch());
    run_both(scaled, library_dispatch());
    for (int64_t i = 0; i < plain.x.size(); i++) {
      ASSERT_EQ(scaled.y[i], -plain.y[i]);
      ASSERT_EQ(scaled.dx[i], plain.dx[i] / 1024);
    }
  }
}

Kernel general_forward() {
  return library_dispatch().family(machine_for().best_target, Pass::kForward, NORMKILN_F32).back();
}

TEST(Check, FailsAKernelThatAnotherStandsInFor) {
  Kernel kernel = general_forward();
  kernel.conditions.streams = kStreamedBlock;  // which no misaligned output allows
  EXPECT_THAT(check_kernel(kernel, Placement::kOneElementIn).where, testing::HasSubstr("another kernel ran"));
}

TEST(Check, FailsAKernelThatIsWrongOnlyInPlace) {
  Kernel kernel = general_forward();
  static const KernelFunction kReal = kernel.run;
  kernel.run = [](const KernelArguments *arguments) {
    *static_cast<float *>(arguments->data[signature_of(NORMKILN_LAYER_NORM, Pass::kForward).main_output()]) = 7;
    return kReal(arguments);
  };
  EXPECT_THAT(check_kernel(kernel, Placement::kEndsAtGuard).where, testing::HasSubstr("the bits differ in place"));
}

TEST(Reference, CatchesSmallErrorsAndNaN) {
  for (const auto &[output, pass] : {std::pair{"y", Pass::kForward},
                                     {"mean", Pass::kForward},
                                     {"rstd", Pass::kForward},
                                     {"dx", Pass::kBackward},
                                     {"dweight", Pass::kBackward},
                                     {"dbias", Pass::kBackward}}) {
    for (const double error : std::array<double, 2>{2e-4, NAN}) {
      Problem problem(NORMKILN_F32, 2, 50);
      run_both(problem, library_dispatch());
      problem[output].set(1, problem[output][1] + error);
      EXPECT_FALSE(keeps_promises(problem, pass));
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

// Shapes and memory, for every op file of the library that this is linked with.
#include <deque>

#include "tests/support/broadcasts.h"
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(OpLayout);

// Shapes for every column and row input. The first of each kind gets `first`, and the rest `others`.
Variant broadcasting(normkiln_op op, const Sizes &leading, const Sizes &first, const Sizes &others) {
  Variant variant = {.op = op, .leading = leading};
  const Signature &signature = signature_of(op, Pass::kForward);
  for (const TensorSet kind : {signature.columns, signature.rows & signature.inputs}) {
    for (const int i : kind) {
      Sizes own = i == *kind ? first : others;
      if (signature.rows.has(i)) own.insert(own.begin(), leading.size() - own.size(), 1);
      variant.leading_of[signature.tensors[i].name] = own;
    }
  }
  return variant;
}

// With the width in two dimensions. Tells whether the gaps are as they were.
bool run_with_any_strides(const Problem &problem, Pass pass, const Dispatch &dispatch, const Sizes &normalized,
                          Random &random) {
  Arguments args = problem.arguments(pass);
  args.set_normalized_rank(2);
  std::deque<Strided> tensors;
  for (const int i : args.signature().all()) {
    normkiln_input tensor = args[i];
    if (tensor.dtype == 0) continue;
    Sizes shape(tensor.shape, tensor.shape + tensor.rank - 1);
    if (args.signature().grouped.has(i)) shape.push_back(problem.grouped_shape[1]);
    if (!(args.signature().rows | args.signature().grouped).has(i))
      shape.insert(shape.end(), normalized.begin(), normalized.end());
    tensors.emplace_back(tensor, problem.tensor(pass, i), shape, random_strides(shape, random));
    args.set(i, tensor);
  }
  run(args, dispatch);
  return std::ranges::all_of(tensors, &Strided::move_back);
}

TEST_P(OpLayout, NothingBeyondEitherEndOfATensorIsAccessed) {
  for (const normkiln_op op : op_files()) {
    for (int64_t width = 1; width <= 130; width += on_cuda() ? 13 : 1) {
      width = fitting(op, width);
      const normkiln_dtype dtype = dtype_for(op, width / 2);
      for (const Placement placement : {Placement::kEndsAtGuard, Placement::kStartsAtGuard}) {
        const Problem problem = problem_of({op}, dtype, placement == Placement::kEndsAtGuard ? 4 : 1, width,
                                           width % 5 == 0 ? compute_dtype(dtype) : dtype, placement);
        both(problem);
        ASSERT_TRUE(keeps_promises(problem));
      }
    }
  }
}

TEST_P(OpLayout, AnyStridesOfAnyBroadcastGiveTheBitsOfDenseTensors) {
  Random random(2);
  for (const normkiln_op op : op_files()) {
    for (int trial = 0; trial < (on_cuda() ? 6 : 24); trial++) {
      const Sizes leading = {1 + random.below(3), 1 + random.below(12)};
      Sizes normalized = {1 + random.below(3), 1 + random.below(30)};
      while (fitting(op, normalized[0] * normalized[1]) != normalized[0] * normalized[1]) normalized[1]++;
      const Variant variant =
          trial % 2 == 0 ? Variant{.op = op, .leading = leading} : random_broadcast(op, leading, random);
      const normkiln_dtype dtype = dtype_for(op, trial / 2);
      const auto make = [&] {
        return problem_of(variant, dtype, leading[0] * leading[1], normalized[0] * normalized[1],
                          trial % 4 < 2 ? dtype : compute_dtype(dtype));
      };
      const Problem dense = make(), problem = make();
      both(dense);
      for (const Pass pass : passes_of(op))
        ASSERT_TRUE(run_with_any_strides(problem, pass, dispatch(op), normalized, random)) << describe(problem);
      ASSERT_TRUE(same_in_any_layout(problem, dense) || (on_cuda() && trial % 2 == 1 && keeps_promises(problem)))
          << describe(problem) << ", trial " << trial;
    }
  }
}

TEST_P(OpLayout, TargetAlignmentStreamingAndChannelsFirstChangeNoBit) {
  for (const normkiln_op op : op_files()) {
    for (const int64_t width : {5, 20, 64, 77}) {
      const auto solve = [&](int64_t pixels, Placement placement, const Dispatch &with) {
        Problem problem = problem_of({op, false, pixels}, dtype_for(op, width), 37, width, {}, placement);
        problem.make_rows_awkward();
        run_both(problem, with);
        return problem;
      };
      const Problem plain = solve(0, Placement::kStartsAtGuard, on_cuda() ? dispatch(op) : library_dispatch(op));
      Dispatch streaming = dispatch(op);
      streaming.machine.cache_bytes = 1;
      EXPECT_TRUE(same_in_any_layout(solve(0, Placement::kStartsAtGuard, streaming), plain)) << describe(plain);
      EXPECT_TRUE(same_in_any_layout(solve(0, Placement::kOneElementIn, streaming), plain)) << describe(plain);
      EXPECT_TRUE(same_in_any_layout(solve(37, Placement::kEndsAtGuard, dispatch(op)), plain)) << describe(plain);
    }
  }
}

TEST_P(OpLayout, AnOutputMayTakeThePlaceOfAnInput) {
  for (const normkiln_op op : op_files()) {
    for (const int64_t width : {3, 13, 45}) {
      const Problem apart = problem_of({op}, dtype_for(op, width / 3), 6, width),
                    problem = problem_of({op}, apart.dtype(), 6, width);
      both(apart);
      for (int turn = 0; turn < 2; turn++) {
        for (const Pass pass : passes_of(op)) call(problem.arguments_in_place(pass, turn));
        EXPECT_TRUE(same_in_any_layout(problem, apart)) << describe(problem);
      }
    }
  }
}

TEST_P(OpLayout, RowsDoNotDependOnHowTheyAreBatched) {
  const int64_t rows = on_cuda() ? 20 : 600, width = 70;
  for (const normkiln_op op : op_files()) {
    const normkiln_dtype dtype = dtype_for(op, op);
    Problem whole = problem_of({op}, dtype, rows, width), parts = problem_of({op}, dtype, rows, width);
    whole.make_rows_awkward();
    parts.make_rows_awkward();
    both(whole);
    for (const int64_t batch : {1, 7, 255}) {
      for (const Pass pass : passes_of(op)) {
        parts.erase_outputs(pass);
        for (int64_t row = 0; row < rows; row += batch) {
          const Sizes shape = {std::min(batch, rows - row), parts.width()},
                      grouped = {shape[0], parts.grouped_shape[1]};
          Arguments args = parts.arguments(pass);
          for (const int i : args.signature().all() - args.signature().columns) {
            const Array &array = parts.tensor(pass, i);
            if (array)
              args.set(i, {array.data(parts.run_of(pass, i, row)[0]), array.dtype(), args[i].rank,
                           (args.signature().grouped.has(i) ? grouped : shape).data(), nullptr});
          }
          call(args);
        }
      }
      EXPECT_TRUE(parts.same_rows(whole)) << describe(whole) << " by " << batch;
    }
  }
}

TEST_P(OpLayout, AGradientOfStrideZeroEqualsADenseOne) {
  const Sizes strides = {0, 0};
  for (const normkiln_op op : op_files()) {
    if (!has_pass(op, Pass::kBackward)) continue;
    Problem dense = problem_of({op}, dtype_for(op, op), 9, 50), problem = problem_of({op}, dense.dtype(), 9, 50);
    Arguments args = problem.arguments(Pass::kBackward);
    for (const int i : args.signature().inputs) {
      if (args.signature().in_forward[i] >= 0) continue;
      Array &gradient = problem[args.signature().tensors[i].name];
      gradient.fill(1);
      dense[args.signature().tensors[i].name].fill(1);
      args.set(i, {gradient.data(gradient.size() - 1), gradient.dtype(), args[i].rank, args[i].shape, strides.data()});
    }
    both(dense);
    forward(problem);
    call(args);
    EXPECT_TRUE(same_in_any_layout(problem, dense)) << describe(problem);
  }
}

TEST_P(OpLayout, ColumnsAndRowsBroadcastAndTheirGradientsAreSummed) {
  const std::vector<std::array<Sizes, 2>> cases = {{{{3, 1}, {3, 1}}}, {{{5}, {5}}},       {{{3, 1}, {}}},
                                                   {{{}, {5}}},        {{{1, 5}, {3, 1}}}, {{{3, 5}, {1, 1}}}};
  for (const normkiln_op op : op_files()) {
    int turn = 0;
    for (const auto &[first, others] : cases) {
      for (const int64_t width : {6, 45}) {
        const normkiln_dtype dtype = dtype_for(op, turn++ / 2);
        const Problem problem = problem_of(broadcasting(op, {3, 5}, first, others), dtype, 15, width,
                                           turn % 3 == 0 ? compute_dtype(dtype) : dtype);
        both(problem);
        EXPECT_TRUE(keeps_promises(problem)) << "turn " << turn;
      }
    }
  }
}

TEST_P(OpLayout, TheNumberOfThreadsChangesNoBit) {
  if (on_cuda()) return;  // it ignores them
  const Sizes leading = {5, 821};
  int turn = 0, most_tasks = 0;
  for (const normkiln_op op : op_files()) {
    for (const Variant &variant :
         {Variant{op}, broadcasting(op, leading, {5, 1}, {}), broadcasting(op, leading, {821}, {5, 1})}) {
      // Baseline x86 is slow, and shares all that threads could change.
      if (turn++ % 7 != 0 && GetParam() != machine_for().best_target) continue;
      const Problem alone = problem_of(variant, dtype_for(op, turn), 4105, 67),
                    shared = problem_of(variant, alone.dtype(), 4105, 67);
      both(alone);
      for (const int threads : {2, 3, 8}) {
        const normkiln_context context = with_threads(threads, most_tasks);
        for (const Pass pass : passes_of(op)) shared.erase_outputs(pass);
        both(shared, &context);
        EXPECT_TRUE(shared.same_outputs(alone)) << describe(shared) << " on " << threads << ", turn " << turn;
      }
    }
  }
  EXPECT_GE(most_tasks, 4);
}

TEST_P(OpLayout, ColumnsThatChangeWithEachRowTakeFewKernelCallsAndGiveTheBitsOfAnyLayout) {
  if (on_cuda()) return;  // it has a block for each row in any case
  Random random(5);
  int turn = 0, most_tasks = 0;
  for (const normkiln_op op : op_files()) {
    const Signature &forward = signature_of(op, Pass::kForward);
    if (forward.columns.empty()) continue;
    for (const Sizes &others : {Sizes{70}, Sizes{}}) {
      Variant variant = {.op = op, .leading = {3, 70}};
      for (const int i : forward.columns)
        variant.leading_of[forward.tensors[i].name] = i == *forward.columns ? Sizes{70} : others;
      const normkiln_dtype dtype = dtype_for(op, turn++ / 2), of_columns = turn % 3 == 0 ? compute_dtype(dtype) : dtype;
      const auto make = [&] { return problem_of(variant, dtype, 210, 128, of_columns); };
      const Problem dense = make(), strided = make(), shared = make();
      both(dense);
      EXPECT_TRUE(keeps_promises(dense));
      Dispatch eager = dispatch(op);
      eager.least_elements_per_task = 1;
      const normkiln_context context = with_threads(3, most_tasks);
      run_both(shared, eager, &context);
      EXPECT_TRUE(shared.same_outputs(dense)) << describe(dense);
      for (const Pass pass : passes_of(op)) {
        ASSERT_TRUE(run_with_any_strides(strided, pass, dispatch(op), {2, dense.width() / 2}, random));
        EXPECT_LE(rows_of_each_kernel_call(make().arguments(pass), GetParam()).size(), 9) << describe(dense);
      }
      EXPECT_TRUE(strided.same_outputs(dense)) << describe(dense);
    }
  }
}

TEST_P(OpLayout, GradientsOfGroupsOfManyRowsKeepThePromises) {
  for (const normkiln_op op : op_files()) {
    if (!has_pass(op, Pass::kBackward)) continue;
    for (const Sizes &leading : {Sizes{2, 300}, Sizes{300, 2}}) {
      const Problem problem =
          problem_of(broadcasting(op, leading, {leading[0], 1}, {leading[1]}), dtype_for(op, op), 600, 9);
      both(problem);
      EXPECT_TRUE(keeps_promises(problem, Pass::kBackward));
    }
  }
}

// NaN would be wrong for a sum, and zero for the gradient of a row input that a row output uses.
bool needs_columns(std::string_view op, Pass pass) {
  return pass == Pass::kForward ? op == "row_statistics" : op == "sandwich" || op == "lengthy";
}

TEST_P(OpLayout, NoRowsOrNoColumnsAreFineAndGiveGradientsOfZero) {
  for (const normkiln_op op : op_files()) {
    for (const auto &[rows, width] : {std::pair{0, 10}, {3, 0}}) {
      const Problem problem = problem_of({.op = op, .leading = {1, rows}}, dtype_for(op, 0), rows, width);
      for (const Pass pass : passes_of(op)) {
        Arguments args = problem.arguments(pass);
        for (const int i : args.signature().all()) {
          if (args[i].dtype != 0 && problem.tensor(pass, i).size() == 0) args.move(i, nullptr);
        }
        if (width == 0 && needs_columns(name_of(op), pass)) {
          EXPECT_THAT([&] { call(args); },
                      testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("needs rows that have columns")));
          continue;
        }
        call(args);
        for (const int i : pass == Pass::kBackward ? args.signature().outputs() : TensorSet())
          EXPECT_THAT(values_of(problem.tensor(pass, i)), testing::Each(0)) << describe(problem);
      }
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

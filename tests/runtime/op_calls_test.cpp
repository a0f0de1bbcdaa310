// What a call may leave out, adds to and is refused for, in every op of the library that this is linked with.
#include <deque>

#include "tests/support/broadcasts.h"
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(OpCalls);

class EveryOpKernel : public testing::TestWithParam<normkiln_op> {};
INSTANTIATE_TEST_SUITE_P(, EveryOpKernel, testing::ValuesIn(op_files()),
                         [](const auto &test) { return name_of(test.param); });

TEST_P(EveryOpKernel, KeepsThePromisesAndThePlainestKernelsBitsAlsoInPlace) {
  for (const Kernel &kernel : all_kernels(table_of(GetParam()))) {
    if (!machine_for().runs(kernel.conditions.target)) continue;
    const Worst worst = check_kernel(kernel, Placement::kEndsAtGuard);
    EXPECT_TRUE(worst.within_promise()) << kernel.name << " at " << worst.where;
  }
}

TEST_P(EveryOpKernel, IsJudgedTightlyEnoughToCatchSmallErrorsAndNaN) {
  Problem problem = problem_of({GetParam()}, NORMKILN_F32, 2, 50);
  run_both(problem, library_dispatch(GetParam()));
  for (const Pass pass : passes_of(GetParam())) {
    for (const int i : problem.signature(pass).outputs()) {
      Array &output = problem[problem.signature(pass).tensors[i].name];
      if (!output) continue;
      int64_t at = 1;
      while (!std::isfinite(output[at])) at++;
      const double right = output[at], step = 2 * rounding_error(right, output.dtype());
      for (const double error :
           {std::max(step, 5e-4 * (1 + std::abs(right))), output.dtype() == NORMKILN_I8 ? 1.0 : NAN}) {
        output.set(at, right - std::copysign(error, right));
        EXPECT_FALSE(keeps_promises(problem, pass)) << problem.signature(pass).tensors[i].name << " off by " << error;
      }
      output.set(at, right);
    }
    EXPECT_TRUE(keeps_promises(problem, pass));
  }
}

TEST_P(OpCalls, AnAbsentInputIsItsDefaultAndAnAbsentOutputChangesNoOther) {
  for (const normkiln_op op : op_files()) {
    for (const Pass pass : passes_of(op)) {
      for (const int i : signature_of(op, pass).all()) {
        const Operand &operand = signature_of(op, pass).tensors[i];
        if (!operand.optional || operand.offset == 0) continue;
        const normkiln_dtype dtype = dtype_for(op, i);
        Problem given = problem_of({op}, dtype, 5, 45), absent = problem_of({op}, dtype, 5, 45);
        if (!operand.is_output()) given[operand.name].fill(operand.if_absent);
        absent[operand.name] = Array();
        both(given);
        both(absent);
        given[operand.name] = Array();
        // Zeros would not do for a gradient, since their product with an infinity is NaN.
        EXPECT_TRUE(signature_of(op, pass).gradients.has(i) ? keeps_promises(absent)
                                                            : same_in_any_layout(absent, given))
            << describe(given) << " without " << operand.name;
      }
    }
  }
}

TEST_P(OpCalls, ABackwardNeedsOnlyWhatItReads) {
  int left_out = 0;
  for (const normkiln_op op : op_files()) {
    for (int turn = 0; turn < 3 && has_pass(op, Pass::kBackward); turn++) {
      const Problem all = problem_of({op}, dtype_for(op, turn), 5, 45), fewest = problem_of({op}, all.dtype(), 5, 45);
      both(all);
      forward(fewest);
      Arguments args = fewest.arguments(Pass::kBackward);
      for (const int i : args.signature().elements - args.signature().used_in[all.dtype() - 1])
        args.set(i, {}), left_out++;
      for (const int i :
           args.signature().rows - args.signature().used_in[all.dtype() - 1] - args.signature().broadcasting)
        args.set(i, {});
      call(args);
      EXPECT_TRUE(same_in_any_layout(fewest, all)) << describe(all);
    }
  }
  EXPECT_GT(left_out, 0);
}

// The gradients of a call in the arithmetic's type say what is added, to within their own rounding.
void expect_added(const Array &result, const Array &held, const Array &gradient, const std::string &what) {
  for (int64_t i = 0; i < result.size(); i++) {
    const double sum = held[i] + gradient[i];
    const double error = 2 * (rounding_error(gradient[i], gradient.dtype()) + rounding_error(sum, gradient.dtype()));
    ASSERT_THAT(result[i], testing::AllOf(testing::Ge(round_to(sum - error, result.dtype())),
                                          testing::Le(round_to(sum + error, result.dtype()))))
        << what << ", column " << i;
  }
}

TEST_P(OpCalls, AccumulateAddsTheColumnGradientsAndRoundsOnce) {
  Random random(4);
  for (const normkiln_op op : library_ops()) {
    for (int trial = 0; trial < 18 && has_pass(op, Pass::kBackward); trial++) {
      const int64_t rows = std::array{7, on_cuda() ? 20 : 300, 0}[trial / 6],
                    width = std::array{5, 19, 64, 77}[random.below(4)];
      const normkiln_dtype dtype = dtype_for(op, trial);
      const Variant variant = trial % 2 == 0 && rows != 0 ? random_broadcast(op, {1, rows}, random) : Variant{op};
      const Problem fresh = problem_of(variant, dtype, rows, width);
      Problem problem = problem_of(variant, dtype, rows, width);
      both(fresh);
      forward(problem);
      const Signature &signature = problem.signature(Pass::kBackward);
      Arguments args = problem.arguments(Pass::kBackward);
      args.set_accumulate(1);
      std::map<int, Array> held;
      std::deque<Strided> views;
      for (const int i : signature.summed) {
        Array &array = problem[signature.tensors[i].name];
        array = Array(random.below(3) == 0 ? compute_dtype(dtype) : dtype, array.size());
        held[i] = Array(array.dtype(), array.size());
        for (int64_t at = 0; at < array.size(); at++) array.set(at, 3 * random.bell()), held[i].set(at, array[at]);
        normkiln_input tensor = args[i];
        const Sizes shape(tensor.shape, tensor.shape + tensor.rank);
        views.emplace_back(tensor, array, shape, random_strides(shape, random));
        args.set(i, tensor);
      }
      call(args);
      for (const Strided &view : views) ASSERT_TRUE(view.move_back());
      for (const int i : signature.summed)
        expect_added(problem.tensor(Pass::kBackward, i), held[i], fresh.tensor(Pass::kBackward, i), describe(problem));
      EXPECT_TRUE(problem.same_rows(fresh)) << describe(problem);
    }
  }
}

size_t scratch_of(const Arguments &args, const normkiln_context &context) {
  size_t size = 0;
  expect_ok(normkiln_measure(args.data(), &context, &size, &table_of(args.signature().op), args.signature().pass));
  return size;
}

TEST(OpScratch, DoesNotGrowWithTheRows) {
  int most_tasks = 0;
  const normkiln_context context = with_threads(4, most_tasks);
  for (const normkiln_op op : op_files()) {
    for (const Pass pass : passes_of(op)) {
      // Only the shapes are read. The first column and row input have a value for each of two samples.
      const Signature &signature = signature_of(op, pass);
      for (const bool broadcasts : {false, true}) {
        Variant variant = {.op = op, .leading = {2, 3}};
        for (const int i : broadcasts ? signature_of(op, Pass::kForward).broadcasting : TensorSet())
          variant.leading_of[signature.tensors[i].name] = {2, 1};
        const Problem problem = problem_of(variant, dtype_for(op, 2), 6, 100);
        const auto scratch_for = [&](int64_t length) {
          Arguments args = problem.arguments(pass);
          std::deque<Sizes> shapes;
          for (const int i : signature.all()) {
            normkiln_input tensor = args[i];
            if (tensor.rank != 3 || tensor.shape[1] != 3) continue;
            tensor.shape = shapes.emplace_back(Sizes{2, length, tensor.shape[2]}).data();
            args.set(i, tensor);
          }
          return scratch_of(args, context);
        };
        EXPECT_EQ(scratch_for(10'000'000'000), scratch_for(10'000'000)) << describe(problem) << " " << name_of(pass);
      }
    }
  }
}

TEST(OpScratch, MayHoldAnythingAndServesManyThreadsAtOnce) {
  for (const normkiln_op op : op_files()) {
    Random random(op);
    const Variant variant = random_broadcast(op, {3, 50}, random);
    const Problem expected = problem_of(variant, dtype_for(op, 2), 150, 77, dtype_for(op, 2));
    run_both(expected, library_dispatch(op));
    const auto work = [&] {
      const Problem problem = problem_of(variant, expected.dtype(), 150, 77, expected.dtype());
      for (const Pass pass : passes_of(op)) {
        normkiln_context context{};
        context.struct_size = sizeof(context);
        context.workspace_size = scratch_of(problem.arguments(pass), context);
        const Array workspace(NORMKILN_F8E4M3, static_cast<int64_t>(context.workspace_size));  // of NaN, up to a guard
        context.workspace = workspace.data();
        EXPECT_EQ(problem.arguments(pass).call(&context), NORMKILN_OK);
      }
      EXPECT_TRUE(problem.same_outputs(expected)) << describe(problem);
    };
    const std::array threads = {std::jthread(work), std::jthread(work), std::jthread(work)};
  }
}

TEST(OpRefusals, NameTheOpAndTheOperandAndWriteNothing) {
  const Sizes narrow = {7}, deep = {1, 2, 4, 8}, other = {3, 4, 8}, negative = {2, -4, 8};
  for (const normkiln_op op : op_files()) {
    const Variant variant = {.op = op, .leading = {2, 4}};
    const Problem problem = problem_of(variant, NORMKILN_F32, 8, 8),
                  untouched = problem_of(variant, NORMKILN_F32, 8, 8);
    if (const Sizes odd = {2, 4, problem.width() - 1}; fitting(op, odd[2]) != odd[2]) {
      Arguments args = problem.arguments(Pass::kForward);
      args.set(0, {problem.x.data(), NORMKILN_F32, 3, odd.data(), nullptr});
      EXPECT_EQ(args.call(nullptr), NORMKILN_SHAPE_MISMATCH);
      EXPECT_THAT(normkiln_last_error(),
                  testing::HasSubstr("x has a width of " + std::to_string(odd[2]) + "; expected a multiple"));
    }
    for (const Pass pass : passes_of(op)) {
      const Signature &signature = problem.signature(pass);
      const TensorSet used = signature.used_in[NORMKILN_F32 - 1];
      for (const int i : used) {
        const Operand &operand = signature.tensors[i];
        if (operand.offset == 0) continue;
        const auto expect_refusal = [&](const std::string &message, auto change) {
          Arguments args = problem.arguments(pass);
          normkiln_input tensor = args[i];
          change(tensor);
          args.set(i, tensor);
          ASSERT_NE(args.call(nullptr), NORMKILN_OK) << name_of(op) << ": " << operand.name << ": " << message;
          EXPECT_THAT(normkiln_last_error(),
                      testing::AllOf(testing::StartsWith(name_of(op)), testing::HasSubstr(operand.name),
                                     testing::HasSubstr(message)));
        };
        const auto with_shape = [](const Sizes &shape) {
          return [&](normkiln_input &tensor) {
            tensor.rank = static_cast<int32_t>(shape.size()), tensor.shape = shape.data();
          };
        };
        expect_refusal("dtype 9", [](normkiln_input &tensor) { tensor.dtype = static_cast<normkiln_dtype>(9); });
        expect_refusal("null", [](normkiln_input &tensor) { tensor.data = nullptr; });
        expect_refusal("-4", with_shape(negative));
        if (!operand.optional) expect_refusal("absent", [](normkiln_input &tensor) { tensor = {}; });
        if (i == 0) continue;
        expect_refusal("f64", [](normkiln_input &tensor) { tensor.dtype = NORMKILN_F64; });
        expect_refusal("(7)", with_shape(narrow));
        expect_refusal("(1, 2, 4, 8)", with_shape(deep));
        expect_refusal("(3, 4, 8)", with_shape(other));
        if (!operand.is_output()) continue;
        const std::byte *inside = problem.tensor(pass, *(used & signature.elements)).data(4);
        expect_refusal("overlaps", [&](normkiln_input &tensor) { tensor.data = inside; });
      }
    }
    EXPECT_TRUE(problem.same_outputs(untouched)) << name_of(op);
  }
}

TEST(OpRefusals, AWorkspaceThatIsTooSmall) {
  for (const normkiln_op op : op_files()) {
    if (!has_pass(op, Pass::kBackward) || signature_of(op, Pass::kBackward).summed.empty()) continue;
    const Problem problem = problem_of({op}, NORMKILN_F32, 300, 45);
    const Arguments args = problem.arguments(Pass::kBackward);
    normkiln_context context{};
    context.struct_size = sizeof(context);
    std::vector<std::byte> workspace(scratch_of(args, context) - 1);
    context.workspace = workspace.data();
    context.workspace_size = workspace.size();
    EXPECT_NE(args.call(&context), NORMKILN_OK);
    EXPECT_THAT(normkiln_last_error(), testing::HasSubstr("workspace"));
    EXPECT_THAT(values_of(problem.dx), testing::Each(testing::IsNan()));
  }
}

}  // namespace
}  // namespace normkiln::tests

// One function takes both dtypes of the tensors that are "either".
#include "either_ops.h"
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(EitherKernels);

Problem problem_with(normkiln_dtype residual) {
  return problem_of({op_named(residual == NORMKILN_F32 ? "add_norm+f32" : "add_norm")}, NORMKILN_BF16, 5, 77);
}

normkiln_status call_from_c(const Arguments &args) {
  if (args.signature().pass == Pass::kForward)
    return normkiln_add_norm(static_cast<const normkiln_add_norm_args *>(args.data()), nullptr);
  return normkiln_add_norm_backward(static_cast<const normkiln_add_norm_backward_args *>(args.data()), nullptr);
}

TEST_P(EitherKernels, KeepThePromises) {
  for (const Kernel &kernel : all_kernels(table_of(op_named("add_norm+f32")))) {
    if (kernel.conditions.target != GetParam()) continue;
    const Worst worst = check_kernel(kernel, Placement::kEndsAtGuard);
    EXPECT_TRUE(worst.within_promise()) << kernel.name << " at " << worst.where;
  }
}

TEST(Either, HasTwoTablesOfOneNameWithThePlainOneFirst) {
  ASSERT_EQ(library_tables().size(), 2);
  EXPECT_EQ(library_tables()[0]->wide, library_tables()[1]);
  EXPECT_STREQ(library_tables()[1]->signatures[0]->name, "add_norm");
}

TEST(Either, OneFunctionTakesBothDtypesAlsoWithoutX) {
  for (const normkiln_dtype dtype : {NORMKILN_BF16, NORMKILN_F32}) {
    const Problem problem = problem_with(dtype);
    ASSERT_EQ(problem["sum"].dtype(), dtype);
    Arguments backward = problem.arguments(Pass::kBackward);
    for (const char *name : {"x", "residual", "y"}) backward.set(backward.signature().index_of(name), {});
    ASSERT_EQ(call_from_c(problem.arguments(Pass::kForward)), NORMKILN_OK) << normkiln_last_error();
    ASSERT_EQ(call_from_c(backward), NORMKILN_OK) << normkiln_last_error();
    EXPECT_TRUE(keeps_promises(problem));
  }
}

TEST(Either, OtherDtypesAreRefusedByName) {
  const auto refusal = [](normkiln_dtype usual, Pass pass, const char *name, int dtype) {
    const Problem problem = problem_with(usual);
    Arguments args = problem.arguments(pass);
    normkiln_input tensor = args[args.signature().index_of(name)];
    tensor.dtype = static_cast<normkiln_dtype>(dtype);
    args.set(args.signature().index_of(name), tensor);
    EXPECT_EQ(call_from_c(args), NORMKILN_INVALID_ARGUMENT);
    return std::string(normkiln_last_error());
  };
  EXPECT_EQ(refusal(NORMKILN_F32, Pass::kForward, "sum", NORMKILN_BF16),
            "add_norm: sum has dtype bf16, but residual has dtype f32; expected both to be bf16, or both f32");
  EXPECT_EQ(refusal(NORMKILN_BF16, Pass::kBackward, "dresidual", NORMKILN_F32),
            "add_norm: dresidual has dtype f32, but residual has dtype bf16; expected both to be bf16, or both f32");
  EXPECT_EQ(refusal(NORMKILN_BF16, Pass::kForward, "residual", NORMKILN_F16),
            "add_norm: residual has dtype f16; expected bf16 or f32, since x is bf16");
  EXPECT_THAT(refusal(NORMKILN_F32, Pass::kForward, "residual", 99),
              testing::HasSubstr("residual has the unknown dtype"));
  EXPECT_THAT(refusal(NORMKILN_F32, Pass::kForward, "y", NORMKILN_F32),
              testing::HasSubstr("y has dtype f32; expected bf16"));
}

TEST(Either, ResultsInCppHaveTheDtypeOfTheArguments) {
  for (const normkiln_dtype dtype : {NORMKILN_BF16, NORMKILN_F32}) {
    const Problem problem = problem_with(dtype);
    const auto view = [&](const char *name) { return View(problem[name].data(), problem[name].dtype(), {5, 77}); };
    const auto [sum, y] = ops::add_norm(view("x"), view("residual"), {}, 1e-5);
    const auto [dx, dresidual, dweight] = ops::add_norm_backward({}, {}, {}, 1e-5, sum, {}, {}, view("dy"));
    EXPECT_THAT((std::array{sum.dtype(), dresidual.dtype()}), testing::Each(dtype));
    EXPECT_THAT((std::array{y.dtype(), dx.dtype()}), testing::Each(NORMKILN_BF16));
  }
}

}  // namespace
}  // namespace normkiln::tests

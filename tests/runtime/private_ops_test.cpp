// The ops of ops/private, which serve normkiln.torch.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(PrivateOps);

std::vector<normkiln_op> private_ops() {
  std::vector<normkiln_op> ops = library_ops(/*with_private=*/true);
  std::erase_if(ops, std::not_fn(compiler::is_private));
  return ops;
}

TEST(PrivateOpKernels, AreFor16BitsAndKeepThePromises) {
  ASSERT_EQ(private_ops().size(), 4);
  EXPECT_FALSE(has_pass(op_named("private_llama"), Pass::kBackward));
  for (const Kernel *kernel : library_kernels(private_ops())) {
    EXPECT_EQ(size_of(kernel->conditions.dtype), 2) << kernel->name;
    if (!machine_for().runs(kernel->conditions.target)) continue;
    const Worst worst = check_kernel(*kernel, Placement::kEndsAtGuard);
    EXPECT_TRUE(worst.within_promise()) << kernel->name << " at " << worst.where;
  }
}

TEST_P(PrivateOps, NeedOnlyTheirLastOutput) {
  for (const normkiln_op op : private_ops()) {
    for (const Variant &variant : {Variant{op}, Variant{op, false, 20}}) {
      for (const int64_t width : {5, 77, 768}) {
        const Problem whole = problem_of(variant, NORMKILN_BF16, 20, width);
        Problem part = problem_of(variant, NORMKILN_BF16, 20, width);
        part["kept"] = Array();
        part["sum"] = Array();
        forward(whole);
        forward(part);
        EXPECT_TRUE(part["y"].same_bits(whole["y"])) << describe(whole);
      }
    }
  }
}

TEST_P(PrivateOps, LlamaHasThePublicOpsBitsAndKeepsItsInput) {
  for (const normkiln_dtype dtype : {NORMKILN_F16, NORMKILN_BF16}) {
    for (const int64_t width : {5, 77, 768, 4096}) {
      Problem own = problem_of({op_named("private_llama")}, dtype, 9, width);
      Problem other = problem_of({op_named("rms_norm_llama")}, dtype, 9, width);
      for (Problem *problem : {&own, &other}) {
        problem->make_rows_awkward();
        forward(*problem);
      }
      EXPECT_TRUE(own["y"].same_bits(other["y"])) << describe(own);
      EXPECT_TRUE(own["kept"].same_bits(own["x"])) << describe(own);
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

// A bad call gets a status and a message that names the cause, and writes nothing.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::HasSubstr;

constexpr normkiln_status kInvalid = NORMKILN_INVALID_ARGUMENT, kMismatch = NORMKILN_SHAPE_MISMATCH;

class Refusal : public testing::Test {
 protected:
  const int64_t *sizes(std::vector<int64_t> values) { return kept_.emplace_back(std::move(values)).data(); }

  // Each check undoes the changes before it.
  void expect_forward(normkiln_status status, const std::string &message) {
    expect(normkiln_forward(&f, &context), status, message);
  }
  void expect_backward(normkiln_status status, const std::string &message) {
    expect(normkiln_backward(&b, &context), status, message);
  }

  const Problem problem{NORMKILN_F32, 4, 8};
  normkiln_forward_args f = problem.forward_args();
  normkiln_backward_args b = problem.backward_args();
  normkiln_context context = plain_context();

 private:
  static normkiln_context plain_context() {
    normkiln_context plain{};
    plain.struct_size = sizeof(plain);
    return plain;
  }

  void expect(normkiln_status got, normkiln_status status, const std::string &message) {
    EXPECT_EQ(got, status) << message;
    EXPECT_THAT(normkiln_last_error(), HasSubstr(message));
    const Problem untouched(NORMKILN_F32, 4, 8);
    EXPECT_TRUE(problem.same_outputs(untouched) && problem.x.same_bits(untouched.x)) << message;
    f = problem.forward_args();
    b = problem.backward_args();
    context = plain_context();
  }

  std::vector<std::vector<int64_t>> kept_;
};

TEST_F(Refusal, WhatRMSNormLacks) {
  f.op = NORMKILN_RMS_NORM;
  expect_forward(kInvalid, "rms_norm: bias is given, but RMSNorm has none");
  b.op = NORMKILN_RMS_NORM;
  b.dbias = {};
  expect_backward(kInvalid, "rms_norm: mean is given, but RMSNorm has none");
}

TEST_F(Refusal, ChannelsFirstTensorsThatOverlap) {
  f.x.strides = f.y.strides = sizes({1, 4});
  f.y.data = problem.x.data(4);
  expect_forward(kInvalid, "y overlaps x");
}

TEST_F(Refusal, AResidualThatDoesNotSuit) {
  f.sum = b.dx;
  expect_forward(kInvalid, "sum is given, but residual is absent");
  f.residual = f.weight;
  expect_forward(kMismatch, "residual has shape (8), but x has shape (4, 8)");
  b.dsum = b.dy;
  b.dsum.dtype = NORMKILN_BF16;
  expect_backward(kInvalid, "dsum has dtype bf16; expected f32");
  f.residual = b.dy;
  f.sum = f.y;
  expect_forward(kInvalid, "y overlaps sum");
}

TEST_F(Refusal, ShapesThatDoNotMatch) {
  f.weight.shape = sizes({7});
  expect_forward(kMismatch, "layer_norm: weight has shape (7), but the last 1 dimension of x (4, 8) is (8)");
  f.weight.rank = 3;
  f.weight.shape = sizes({1, 4, 8});
  expect_forward(kMismatch, "weight has shape (1, 4, 8), but");
  f.bias.rank = 2;
  f.bias.shape = sizes({2, 4});
  expect_forward(kMismatch, "bias has shape (2, 4), but");
  f.normalized_rank = 3;
  expect_forward(kMismatch, "x has shape (4, 8), but the last 3");
  f.y.shape = sizes({8, 4});
  expect_forward(kMismatch, "y has shape (8, 4), but x has shape (4, 8)");
  f.rstd.shape = sizes({3});
  expect_forward(kMismatch, "rstd has shape (3); expected (4)");
  b.dy.shape = sizes({3, 8});
  expect_backward(kMismatch, "dy has shape (3, 8), but x has shape (4, 8)");
  b.dbias.shape = sizes({9});
  expect_backward(kMismatch, "dbias has shape (9), but");
}

TEST_F(Refusal, DtypesThatDoNotMatch) {
  f.weight.dtype = NORMKILN_F16;
  expect_forward(kInvalid, "weight has dtype f16; expected f32, since x is f32");
  f.x.dtype = static_cast<normkiln_dtype>(99);
  expect_forward(kInvalid, "x has the unknown dtype 99; expected f32, f16, bf16 or f64");
  f.bias.dtype = {};
  expect_forward(kInvalid, "bias has the unknown dtype 0");
  f.y.dtype = NORMKILN_BF16;
  expect_forward(kInvalid, "y has dtype bf16; expected f32");
  f.x.dtype = f.y.dtype = f.bias.dtype = NORMKILN_BF16;
  expect_forward(kInvalid, "bias has dtype bf16; expected the weight's, f32");
  b.x.dtype = b.mean.dtype = NORMKILN_F16;
  expect_backward(kInvalid, "mean has dtype f16; expected f32, since x is f16");
}

TEST_F(Refusal, WhatIsMissing) {
  f.x.data = nullptr;
  expect_forward(kInvalid, "x has shape (4, 8), but its data is null");
  b.dweight.data = nullptr;
  expect_backward(kInvalid, "dweight has shape (8), but its data is null");
  f.y = {};
  expect_forward(kInvalid, "y is absent");
  b.dy = {};
  expect_backward(kInvalid, "dy is absent");
  f.x.shape = nullptr;
  expect_forward(kInvalid, "x has rank 2, but its shape is null");
  f.struct_size = 0;
  expect_forward(kInvalid, "struct_size is 0");
  EXPECT_EQ(normkiln_forward(nullptr, nullptr), kInvalid);
  EXPECT_EQ(normkiln_backward_workspace_size(&b, nullptr, nullptr), kInvalid);
}

TEST_F(Refusal, SizesBeyondTheLimits) {
  f.x.shape = sizes({-4, 8});
  expect_forward(kInvalid, "x has shape (-4, 8); expected no negative size");
  f.x.shape = sizes({int64_t{1} << 62, 8});
  expect_forward(kInvalid, "overflows");
  f.x.shape = sizes({1, NORMKILN_MAX_WIDTH + 1});
  expect_forward(kInvalid, "width of 268435457; the limit is 268435456");
  f.x.rank = NORMKILN_MAX_RANK + 1;
  expect_forward(kInvalid, "x has rank 65; expected 0 to 64");
  f.x.rank = NORMKILN_MAX_RANK;
  f.x.shape = sizes(std::vector<int64_t>(NORMKILN_MAX_RANK, INT64_MIN));
  expect_forward(kInvalid, ", ...); expected no negative size");
  f.x.strides = sizes({INT64_MAX, 1});
  expect_forward(kInvalid, "x has strides (9223372036854775807, 1), which overflow");
  f.normalized_rank = -1;
  expect_forward(kInvalid, "normalized_rank is -1");
}

TEST_F(Refusal, MemoryThatOverlapsOrIsMisaligned) {
  f.mean.data = f.y.data;
  expect_forward(kInvalid, "y overlaps mean");
  f.rstd.data = problem.mean.data();
  expect_forward(kInvalid, "rstd overlaps mean");
  f.y.data = problem.x.data(-1);
  expect_forward(kInvalid, "y overlaps x");
  f.y.data = problem.x.data();
  f.y.strides = sizes({1, 4});
  expect_forward(kInvalid, "y overlaps x");
  f.x.data = problem.y.data(-24);
  f.y.data = problem.y.data(-20);
  f.x.strides = f.y.strides = sizes({14, 1});
  expect_forward(kInvalid, "y overlaps x");
  b.dx.data = problem.x.data();
  expect_backward(kInvalid, "dx overlaps x");
  f.y.strides = sizes({0, 1});
  expect_forward(kInvalid, "y has strides (0, 1), so its elements overlap");
  f.x.data = problem.x.data() - 1;
  expect_forward(kInvalid, "expected a multiple of 4");
}

TEST_F(Refusal, ABadContext) {
  std::array<char, 10> workspace{};
  b.mean = {};  // computing it again takes scratch memory
  context.workspace = workspace.data();
  context.workspace_size = workspace.size();
  expect_backward(kInvalid, "the workspace has 10 bytes, but this call needs");
  b.mean = {};
  context.workspace = problem.dx.data();
  context.workspace_size = 1 << 20;
  expect_backward(kInvalid, "the workspace overlaps");
  context.workspace_size = 100;
  expect_backward(kInvalid, "the workspace is null");
  context.threads = 4;
  expect_forward(kInvalid, "context.threads is 4, but parallel_for is null");
  context.threads = -1;
  expect_forward(kInvalid, "context.threads is -1");
  context.device = static_cast<normkiln_device>(7);
  expect_forward(kInvalid, "context.device is 7");
  f.op = static_cast<normkiln_op>(70);
  expect_forward(NORMKILN_UNSUPPORTED, "op is 70");
  context.struct_size = 0;
  context.device = NORMKILN_CUDA;
  expect_forward(kInvalid, "context.struct_size is 0");
  context = {};
  EXPECT_EQ(normkiln_forward(&f, &context), NORMKILN_OK);
}

TEST(StructSize, AnotherSizeIsRefusedAndTheMessageSaysToRecompile) {
  const Problem problem(NORMKILN_F32, 4, 8);
  const auto expect_refusal = [](normkiln_status status, const std::string &name, size_t size) {
    EXPECT_EQ(status, NORMKILN_INVALID_ARGUMENT);
    EXPECT_THAT(normkiln_last_error(),
                AllOf(HasSubstr(name + ".struct_size is " + std::to_string(size)), HasSubstr("recompile")));
  };
  for (const int more : {-8, 8}) {
    // The second of each is the zeros that a larger struct would end in.
    std::array<normkiln_forward_args, 2> forward = {problem.forward_args()};
    std::array<normkiln_backward_args, 2> backward = {problem.backward_args()};
    std::array<normkiln_context, 2> context = {};
    context[0].struct_size = sizeof(normkiln_context) + more;
    expect_refusal(normkiln_forward(forward.data(), context.data()), "context", context[0].struct_size);
    forward[0].struct_size += more;
    backward[0].struct_size += more;
    size_t size = 0;
    expect_refusal(normkiln_forward(forward.data(), nullptr), "args", forward[0].struct_size);
    expect_refusal(normkiln_backward_workspace_size(backward.data(), nullptr, &size), "args", backward[0].struct_size);
  }
  EXPECT_THAT(values_of(problem.y), testing::Each(testing::IsNan()));
}

}  // namespace
}  // namespace normkiln::tests

#include "normkiln/normkiln.hpp"
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::Each;
using testing::ElementsAre;

View view_of(const Array &array, const Shape &shape) { return {array.data(), array.dtype(), shape}; }

std::vector<std::byte> bytes_in(const Tensor &tensor) {
  const auto *data = static_cast<const std::byte *>(tensor.data());
  return {data, data + (tensor.size() * size_of(tensor.dtype()))};
}

bool equal(const Tensor &tensor, const Array &array) { return bytes_in(tensor) == bytes_of(array, 0, array.size()); }

TEST(LayerNormModule, StartsWithOnesAndZerosInEveryDtype) {
  for (const normkiln_dtype dtype : kDtypes) {
    Problem expected(dtype, 6, 8, dtype);
    expected.weight.fill(1);
    expected.bias.fill(0);
    run(expected, Pass::kForward, library_dispatch());
    const LayerNorm norm({2, 4}, 1e-5, true, true, dtype);
    EXPECT_THAT(norm.weight().shape(), ElementsAre(2, 4));
    EXPECT_TRUE(equal(norm.weight(), expected.weight) && equal(norm.bias(), expected.bias));
    const Tensor y = norm.forward(view_of(expected.x, {2, 3, 2, 4}));
    EXPECT_THAT(y.shape(), ElementsAre(2, 3, 2, 4));
    EXPECT_TRUE(equal(y, expected.y));
  }
}

TEST(LayerNormModule, TakesAnIntegerOrAList) {
  EXPECT_THAT(LayerNorm(8).normalized_shape(), ElementsAre(8));
  EXPECT_THAT(LayerNorm({8}).normalized_shape(), ElementsAre(8));
  EXPECT_THAT(LayerNorm({8, 3}).normalized_shape(), ElementsAre(8, 3));
  EXPECT_THAT(LayerNorm(Shape{8, 3}, 0.5).normalized_shape(), ElementsAre(8, 3));
  EXPECT_EQ(LayerNorm(8).eps(), 1e-5);
  EXPECT_EQ(LayerNorm(8, 0).eps(), 0);
  static_assert(!std::is_constructible_v<LayerNorm, int, normkiln_dtype>);
  static_assert(!std::is_constructible_v<LayerNorm, int, double, normkiln_dtype>);
  EXPECT_THROW(LayerNorm(-1), Error);
  EXPECT_THROW(LayerNorm(Shape{}), Error);
}

TEST(LayerNormModule, DropsTheParametersThatItIsToldTo) {
  const LayerNorm no_bias(8, 1e-5, true, false), neither(8, 1e-5, false);
  EXPECT_TRUE(no_bias.weight() && !no_bias.bias());
  EXPECT_TRUE(!neither.weight() && !neither.bias());
  const Tensor x({3, 8});
  const auto with_weight = no_bias.forward_with_node(x).node.apply(x),
             with_neither = neither.forward_with_node(x).node.apply(x);
  EXPECT_TRUE(with_weight.dx && with_weight.dweight && !with_weight.dbias);
  EXPECT_TRUE(with_neither.dx && !with_neither.dweight && !with_neither.dbias);
}

TEST(LayerNormModule, ChecksXWithOrWithoutParameters) {
  for (const bool affine : {true, false}) {
    const LayerNorm norm({2, 4}, 1e-5, affine);
    const Tensor wrong({3, 4, 2}), short_of_dimensions({4});
    EXPECT_THROW(norm.forward(wrong), ShapeMismatch);
    EXPECT_THROW(norm.forward(short_of_dimensions), ShapeMismatch);
    EXPECT_THROW(norm.forward_with_node(wrong), ShapeMismatch);
  }
}

TEST(LayerNormModule, WritesToAStridedViewOrInPlace) {
  std::vector<float> x = {1, 3, 8, 4}, y(4);
  LayerNorm norm(2, 0);
  norm.bias().data<float>()[1] = 10;
  norm.forward(View(x.data(), {2, 2}), MutableView(y.data(), {2, 2}, {1, 2}));
  EXPECT_THAT(y, ElementsAre(-1, 1, 11, 9));
  const MutableView both(x.data(), {2, 2});
  norm.forward(both, both);
  EXPECT_THAT(x, ElementsAre(-1, 11, 1, 9));
}

TEST(LayerNormNode, GivesTheResultsOfTheCInterface) {
  for (const normkiln_dtype dtype : kDtypes) {
    const Problem p(dtype, 6, 40);
    run_both(p, library_dispatch());
    const auto [y, node] = LayerNormBackward::forward(view_of(p.x, {2, 3, 5, 8}), view_of(p.weight, {5, 8}),
                                                      view_of(p.bias, {5, 8}), p.eps);
    EXPECT_EQ(node.outer(), 6);
    EXPECT_EQ(node.width(), 40);
    EXPECT_TRUE(equal(y, p.y) && equal(node.mean(), p.mean) && equal(node.rstd(), p.rstd));
    const auto [dx, dweight, dbias] = node.apply(view_of(p.dy, {2, 3, 5, 8}));
    EXPECT_TRUE(equal(dx, p.dx) && equal(dweight, p.dweight) && equal(dbias, p.dbias));
    EXPECT_THAT(dweight.shape(), ElementsAre(5, 8));

    Tensor only_dbias({5, 8}, compute_dtype(dtype));
    node.apply(view_of(p.dy, {2, 3, 5, 8}), {}, {}, only_dbias);
    EXPECT_TRUE(equal(only_dbias, p.dbias));
  }
}

TEST(LayerNormNode, ThrowsShapeMismatch) {
  const Tensor x({4, 8}), eight({8}), seven({7}), deep({1, 4, 8}), square({2, 4});
  EXPECT_THROW(LayerNormBackward::forward(x, deep, deep), ShapeMismatch);
  EXPECT_THROW(LayerNormBackward::forward(x, seven, seven), ShapeMismatch);
  EXPECT_THROW(LayerNormBackward::forward(x, eight, square), ShapeMismatch);
  EXPECT_THROW(LayerNormBackward::forward(x, eight, {}).node.apply(square), ShapeMismatch);
}

TEST(LayerNormNode, ProtectsWhatItBorrows) {
  Tensor x({4, 8});
  EXPECT_THAT([&] { LayerNormBackward::forward(x, {}, {}, 1e-5, x); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("the backward needs x")));
  static_assert(std::is_convertible_v<Tensor &, BorrowedView> && !std::is_convertible_v<Tensor, BorrowedView>);
}

TEST(LayerNormNode, DescribesItself) {
  constexpr LayerNormBackward::Schema kSchema = LayerNormBackward::schema();
  EXPECT_EQ(kSchema.op, "layer_norm");
  EXPECT_EQ(kSchema.version, 1);
  EXPECT_TRUE(kSchema.produces_gradients);
  EXPECT_EQ(kSchema.mixed_precision_dtype, NORMKILN_F32);
}

TEST(RMSNormModule, FollowsPyTorchAndGivesTheResultsOfTheCInterface) {
  for (const normkiln_dtype dtype : kDtypes) {
    Problem p = problem_of({NORMKILN_RMS_NORM}, dtype, 6, 40, dtype);
    p.weight.fill(1);
    p.fill_row(0, 0, 1e-4);
    p.eps = dtype == NORMKILN_F64 ? 0x1p-52 : 0x1p-23;
    run_both(p, library_dispatch());
    const RMSNorm norm({5, 8}, std::nullopt, true, dtype);
    const auto [y, node] = norm.forward_with_node(view_of(p.x, {6, 5, 8}));
    const auto [dx, dweight, dbias] = node.apply(view_of(p.dy, {6, 5, 8}));
    EXPECT_TRUE(equal(y, p.y) && equal(node.rstd(), p.rstd) && equal(dx, p.dx) && equal(dweight, p.dweight));
    EXPECT_TRUE(!node.mean() && !dbias && !norm.eps());
    EXPECT_TRUE(equal(RMSNormBackward::forward(view_of(p.x, {6, 40}), {}, {}).y, p.y));
  }
  EXPECT_EQ(RMSNorm(8, 1e-6).eps(), 1e-6);
  EXPECT_FALSE(RMSNorm(8, {}, false).weight());
  EXPECT_EQ(RMSNormBackward::schema().op, "rms_norm");
  static_assert(!std::is_constructible_v<RMSNorm, int, normkiln_dtype>);
  EXPECT_THAT([] { RMSNorm(8).forward(Tensor({2, 7})); },
              testing::ThrowsMessage<ShapeMismatch>(testing::StartsWith("rms_norm: x has")));
}

TEST(Modules, AddAResidual) {
  Problem p = problem_of({.residual = true}, NORMKILN_F32, 6, 40);
  p.weight.fill(1);
  p.bias.fill(0);
  run_both(p, library_dispatch());
  const Shape shape = {6, 40};
  const View x = view_of(p.x, shape), residual = view_of(p.residual, shape);
  const LayerNorm norm(40);
  Tensor y(shape), alone(shape), sum(shape);
  norm.forward_add(x, residual, alone);
  const LayerNormBackward node = norm.forward_add_with_node(x, residual, y, sum);
  const auto gradients = node.apply_add(view_of(p.dy, shape), view_of(p.dsum, shape));
  EXPECT_TRUE(equal(alone, p.y) && equal(y, p.y) && equal(sum, p.sum) && equal(gradients.dx, p.dx));
  EXPECT_THAT([&] { norm.forward_add_with_node(x, residual, y, {}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("sum is absent")));
}

TEST(Tensors, OwnTheirElementsAndCheckTheirUse) {
  Tensor first({2});
  const Tensor second = first;
  first.data<float>()[0] = 1;
  EXPECT_THAT(bytes_in(second), Each(std::byte{0}));
  EXPECT_THROW(first.data<double>(), Error);
  EXPECT_THROW(Tensor({2, -1}), Error);
  EXPECT_THROW(Tensor({INT64_MAX, 2}), Error);
  EXPECT_THROW(View(first.data<float>(), {2}, {1, 1}), Error);
  EXPECT_EQ(LayerNorm(3).forward(Tensor({0, 3})).size(), 0);
}

}  // namespace
}  // namespace normkiln::tests

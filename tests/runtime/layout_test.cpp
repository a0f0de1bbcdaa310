// Where tensors lie in memory changes no bit, and nothing around them is touched.
#include <cstring>

#include "tests/support/fixtures.h"
#include "tests/support/strided.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(Layout);

TEST_P(Layout, AnyStridesGiveTheBitsOfDenseTensors) {
  Random random(2);
  for (int trial = 0; trial < 400; trial++) {
    const Sizes leading = {1 + random.below(4), 1 + random.below(40)},
                normalized = {1 + random.below(3), 1 + random.below(60)};
    const Sizes shape = {leading[0], leading[1], normalized[0], normalized[1]};
    const normkiln_dtype dtype = kDtypes[trial % 4], parameter_dtype = trial % 8 < 4 ? dtype : compute_dtype(dtype);
    const Problem dense(dtype, leading[0] * leading[1], normalized[0] * normalized[1], parameter_dtype);
    const Problem p(dtype, dense.rows(), dense.width(), parameter_dtype);
    both(dense);
    const auto strided = [&](auto &tensor, const Array &array, const Sizes &sizes) {
      return Strided(tensor, array, sizes, random_strides(sizes, random));
    };

    normkiln_forward_args f = p.forward_args();
    f.normalized_rank = 2;
    const std::array forward_tensors = {
        strided(f.x, p.x, shape), strided(f.weight, p.weight, normalized), strided(f.bias, p.bias, normalized),
        strided(f.y, p.y, shape), strided(f.mean, p.mean, leading),        strided(f.rstd, p.rstd, leading)};
    call(f);
    for (const Strided &tensor : forward_tensors) ASSERT_TRUE(tensor.move_back()) << "trial " << trial;

    normkiln_backward_args b = p.backward_args();
    b.normalized_rank = 2;
    const std::array backward_tensors = {strided(b.x, p.x, shape),
                                         strided(b.dy, p.dy, shape),
                                         strided(b.weight, p.weight, normalized),
                                         strided(b.mean, p.mean, leading),
                                         strided(b.rstd, p.rstd, leading),
                                         strided(b.dx, p.dx, shape),
                                         strided(b.dweight, p.dweight, normalized),
                                         strided(b.dbias, p.dbias, normalized)};
    if (trial % 5 == 0) b.mean = b.rstd = {};
    call(b);
    for (const Strided &tensor : backward_tensors) ASSERT_TRUE(tensor.move_back()) << "trial " << trial;
    ASSERT_TRUE(same_in_any_layout(p, dense)) << "trial " << trial;
  }
}

TEST_P(Layout, AResidualItsSumAndItsGradientTakeAnyStrides) {
  Random random(5);
  for (int trial = 0; trial < 60; trial++) {
    const Sizes shape = {1 + random.below(3), 1 + random.below(40), 1 + random.below(70)};
    const Variant variant = {kNorms[trial / 4 % 2], true};
    const Problem dense = problem_of(variant, kDtypes[trial % 4], shape[0] * shape[1], shape[2]);
    const Problem p = problem_of(variant, dense.x.dtype(), dense.rows(), dense.width());
    both(dense);
    const auto strided = [&](auto &tensor, const Array &array) {
      return Strided(tensor, array, shape, random_strides(shape, random));
    };
    normkiln_forward_args f = p.forward_args();
    const std::array forward_tensors = {strided(f.x, p.x), strided(f.residual, p.residual), strided(f.y, p.y),
                                        strided(f.sum, p.sum)};
    call(f);
    for (const Strided &tensor : forward_tensors) ASSERT_TRUE(tensor.move_back()) << "trial " << trial;
    normkiln_backward_args b = p.backward_args();
    const std::array backward_tensors = {strided(b.x, p.sum), strided(b.dy, p.dy), strided(b.dsum, p.dsum),
                                         strided(b.dx, p.dx)};
    call(b);
    for (const Strided &tensor : backward_tensors) ASSERT_TRUE(tensor.move_back()) << "trial " << trial;
    ASSERT_TRUE(same_in_any_layout(p, dense)) << "trial " << trial;
  }
}

TEST_P(Layout, TransposedGappedAndReversedViewsGiveTheBitsOfDenseTensors) {
  const Sizes shape = {300, 257};
  const Problem dense(NORMKILN_F32, 300, 257);
  both(dense);
  for (const Sizes &strides : {Sizes{1, 300}, Sizes{260, 1}, Sizes{-257, 1}, Sizes{-257, -1}}) {
    const Problem p(NORMKILN_F32, 300, 257);
    normkiln_forward_args f = p.forward_args();
    normkiln_backward_args b = p.backward_args();
    const Strided x(f.x, p.x, shape, strides), y(f.y, p.y, shape, strides), dx(b.dx, p.dx, shape, strides);
    b.x = f.x;
    call(f);
    call(b);
    EXPECT_TRUE(y.move_back() && dx.move_back());
    EXPECT_TRUE(same_in_any_layout(p, dense));

    size_t scratch = 1;
    expect_ok(normkiln_forward_workspace_size(&f, nullptr, &scratch));
    EXPECT_EQ(scratch == 0, strides[1] == 1) << "only rows that are not dense are copied";
  }
}

TEST_P(Layout, ABroadcastGradientEqualsADenseOne) {
  Problem dense(NORMKILN_F32, 70, 100);
  dense.dy.fill(1);
  both(dense);
  for (const Sizes &strides : {Sizes{0, 0}, Sizes{0, 1}}) {
    Problem problem(NORMKILN_F32, 70, 100);
    problem.dy.fill(1);
    forward(problem);
    normkiln_backward_args args = problem.backward_args();
    args.dy.data = dense.dy.data(dense.dy.size() - 1 - (99 * strides[1]));
    args.dy.strides = strides.data();
    call(args);
    EXPECT_TRUE(same_in_any_layout(problem, dense));
  }
}

TEST_P(Layout, SlicesOfOnePackedBufferAreFine) {
  const Problem dense(NORMKILN_F32, 20, 40), problem(NORMKILN_F32, 20, 40);
  forward(dense);
  const Array packed(NORMKILN_F32, int64_t{20} * 120);
  for (int64_t row = 0; row < 20; row++) std::memcpy(packed.data((row * 120) + 40), dense.x.data(row * 40), 160);
  const Sizes strides = {120, 1};
  normkiln_forward_args args = problem.forward_args();
  args.x.data = packed.data(40);
  args.x.strides = args.y.strides = strides.data();
  for (const int64_t column : {0, 80}) {
    args.y.data = packed.data(column);
    call(args);
    for (int64_t row = 0; row < 20; row++)
      ASSERT_EQ(bytes_of(packed, (row * 120) + column, 40), bytes_of(dense.y, row * 40, 40));
  }
}

TEST_P(Layout, EachTensorMayStartAtAnyElement) {
  Dispatch streaming = dispatch();
  streaming.machine.cache_bytes = 1;
  for (const normkiln_dtype dtype : kDtypes) {
    const Problem aligned(dtype, 40, 128, dtype, Placement::kStartsAtGuard);
    both(aligned);
    for (const char *tensor : {"x", "dy", "weight", "bias", "y", "mean", "rstd", "dx", "dweight", "dbias"}) {
      for (const Dispatch &with : {dispatch(), streaming}) {
        Problem problem(dtype, 40, 128, dtype, Placement::kStartsAtGuard);
        problem[tensor] = std::move(Problem(dtype, 40, 128, dtype, Placement::kOneElementIn)[tensor]);
        run_both(problem, with);
        ASSERT_TRUE(same_in_any_layout(problem, aligned)) << describe(problem);
      }
    }
  }
}

TEST_P(Layout, NothingBeyondEitherEndOfATensorIsAccessed) {
  for (const normkiln_dtype dtype : kDtypes) {
    for (int64_t width = 1; width <= 130; width++) {
      for (const int64_t rows : {1, 32}) {
        for (const Placement placement : {Placement::kEndsAtGuard, Placement::kStartsAtGuard}) {
          const Problem problem(dtype, rows, width, width % 3 == 0 ? compute_dtype(dtype) : dtype, placement);
          both(problem);
          ASSERT_TRUE(keeps_promises(problem));
        }
      }
    }
  }
}

TEST_P(Layout, RowsDoNotDependOnHowTheyAreBatched) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
    Problem whole(dtype, 4096, 70);
    whole.make_rows_awkward();
    both(whole);
    for (const int64_t batch : {1, 7, 255}) {
      for (int64_t row = 0; row < std::min(whole.rows(), 300 * batch); row += batch) {
        const Problem part(dtype, std::min(batch, whole.rows() - row), 70);
        std::memcpy(part.x.data(), whole.x.data(row * 70), part.x.bytes().size());
        std::memcpy(part.dy.data(), whole.dy.data(row * 70), part.dy.bytes().size());
        both(part);
        ASSERT_EQ(bytes_of(part.y, 0, part.y.size()), bytes_of(whole.y, row * 70, part.y.size())) << row;
        ASSERT_EQ(bytes_of(part.dx, 0, part.dx.size()), bytes_of(whole.dx, row * 70, part.dx.size())) << row;
      }
    }
  }
}

}  // namespace
}  // namespace normkiln::tests

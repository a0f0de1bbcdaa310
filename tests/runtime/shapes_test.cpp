// Ranks, sizes, and tensors that are left out.
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/fixtures.h"
#include "tests/support/strided.h"

namespace normkiln::tests {
namespace {

using testing::Each;

SUITE_ON_EVERY_TARGET(Shapes);

template <typename... Tensors>
void reshape(const Sizes &shape, Tensors &...tensors) {
  ((tensors.rank = static_cast<int32_t>(shape.size()), tensors.shape = shape.data()), ...);
}

TEST_P(Shapes, MoreDimensionsGiveTheResultsOfTheFlatView) {
  const Problem flat(NORMKILN_F32, 6, 8);
  both(flat);
  const Sizes shape = {2, 3, 2, 4}, normalized = {2, 4};
  for (const Sizes &statistics : {Sizes{6}, Sizes{2, 3}, Sizes{2, 3, 1, 1}}) {
    const Problem problem(NORMKILN_F32, 6, 8);
    normkiln_forward_args f = problem.forward_args();
    normkiln_backward_args b = problem.backward_args();
    f.normalized_rank = b.normalized_rank = 2;
    reshape(shape, f.x, f.y, b.x, b.dy, b.dx);
    reshape(normalized, f.weight, f.bias, b.weight, b.dweight, b.dbias);
    reshape(statistics, f.mean, f.rstd, b.mean, b.rstd);
    call(f);
    call(b);
    EXPECT_TRUE(problem.same_outputs(flat));
  }
}

TEST_P(Shapes, TheLargestRankAndASingleRowWork) {
  const Problem problem(NORMKILN_F32, 1, 40);
  normkiln_forward_args args = problem.forward_args();
  for (const int rank : {1, NORMKILN_MAX_RANK}) {
    Sizes shape(rank, 1);
    shape.back() = 40;
    reshape(shape, args.x, args.y);
    args.mean.rank = args.rstd.rank = rank == 1 ? 0 : 1;
    std::ranges::fill(problem.y.bytes(), std::byte{0xff});
    call(args);
    EXPECT_TRUE(keeps_promises(problem, Pass::kForward));
  }
}

TEST_P(Shapes, ABiasWithoutAWeightCountsEveryRow) {
  Problem problem(NORMKILN_F32, 100000, 128);
  problem.weight = Array();
  problem.dweight = Array();
  problem.dy.fill(1);
  forward(problem);
  normkiln_backward_args args = problem.backward_args();
  const Sizes shape = {100000, 8, 16}, normalized = {8, 16};
  args.normalized_rank = 2;
  reshape(shape, args.x, args.dy, args.dx);
  reshape(normalized, args.dbias);
  call(args);
  EXPECT_THAT(values_of(problem.dbias), Each(100000));
}

TEST_P(Shapes, NoRowsGiveZeroParameterGradients) {
  const Problem problem(NORMKILN_BF16, 1, 10);
  normkiln_forward_args f = problem.forward_args();
  normkiln_backward_args b = problem.backward_args();
  const Sizes shape = {1, 0, 10}, statistics = {1, 0};
  reshape(shape, f.x, f.y, b.x, b.dy, b.dx);
  reshape(statistics, f.mean, f.rstd, b.mean, b.rstd);
  f.x.data = b.x.data = b.dy.data = b.mean.data = b.rstd.data = nullptr;
  f.y.data = f.mean.data = f.rstd.data = b.dx.data = nullptr;
  call(f);
  call(b);
  EXPECT_THAT(values_of(problem.dweight), Each(0));
  EXPECT_THAT(values_of(problem.dbias), Each(0));
}

TEST_P(Shapes, NoColumnsGiveStatisticsOfNaN) {
  for (const normkiln_dtype dtype : kDtypes) {
    Problem problem(dtype, 3, 0);
    problem.mean.fill(0);
    problem.rstd.fill(0);
    normkiln_forward_args args = problem.forward_args();
    args.x.data = args.weight.data = args.bias.data = args.y.data = nullptr;
    call(args);
    backward(problem);
    EXPECT_THAT(values_of(problem.mean), Each(testing::IsNan()));
    EXPECT_THAT(values_of(problem.rstd), Each(testing::IsNan()));
  }
}

TEST_P(Shapes, VeryWideRowsStayAccurate) {
  Problem problem(NORMKILN_F32, 3, 2097152);
  problem.fill_row(1, 1e6, 1);
  problem.fill_row(2, 1234.567, 0);
  both(problem);
  EXPECT_TRUE(keeps_promises(problem));
}

TEST_P(Shapes, EveryOptionalTensorCanBeLeftOut) {
  const std::array optional = {"weight", "bias", "mean", "rstd", "dx", "dweight", "dbias"};
  for (const normkiln_dtype dtype : kDtypes) {
    for (unsigned absent = 0; absent < 1U << optional.size(); absent++) {
      const int64_t width = std::array{5, 20, 70}[absent % 3];
      Problem problem(dtype, 37, width, dtype), full(dtype, 37, width, dtype);
      if ((absent & 1) != 0) full.weight.fill(1);
      if ((absent & 2) != 0) full.bias.fill(0);
      both(full);
      for (size_t i = 0; i < optional.size(); i++) {
        if (((absent >> i) & 1) == 0) continue;
        problem[optional[i]] = Array();
        full[optional[i]] = Array();
      }
      both(problem);
      ASSERT_TRUE(problem.same_outputs(full)) << describe(problem) << ", mask " << absent;
    }
  }
}

TEST_P(Shapes, ParameterGradientsHaveDtypesOfTheirOwn) {
  for (const normkiln_dtype dtype : {NORMKILN_F16, NORMKILN_BF16}) {
    for (const normkiln_dtype weight_dtype : {dtype, NORMKILN_F32}) {
      Problem problem(dtype, 70, 45, weight_dtype);
      problem.dweight = Array(weight_dtype == dtype ? NORMKILN_F32 : dtype, 45);
      both(problem);
      EXPECT_TRUE(keeps_promises(problem));
    }
  }
}

// Address space that shows the same few megabytes again and again, apart from a last part of its own.
class Mirrored {
 public:
  static constexpr size_t kPart = 4 << 20;

  explicit Mirrored(size_t parts) : bytes_(parts * kPart) {
    memory_ =
        static_cast<std::byte *>(mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    const int file = memfd_create("mirrored", 0);
    if (memory_ == MAP_FAILED || ftruncate(file, 2 * kPart) != 0) throw std::runtime_error("cannot reserve memory");
    for (size_t i = 0; i < parts; i++) {
      const off_t offset = i + 1 == parts ? kPart : 0;
      if (mmap(memory_ + (i * kPart), kPart, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) ==
          MAP_FAILED) {
        throw std::runtime_error("cannot map memory");
      }
    }
    close(file);
  }
  Mirrored(const Mirrored &) = delete;
  Mirrored &operator=(const Mirrored &) = delete;
  ~Mirrored() { munmap(memory_, bytes_); }
  std::byte *begin() const { return memory_; }
  std::byte *end() const { return memory_ + bytes_; }

 private:
  std::byte *memory_;
  size_t bytes_;
};

// On the best target only, since the baseline would take minutes.
TEST(Huge, TheLastOfBillionsOfElementsEqualsItsRowAlone) {
  const int64_t width = 1024, row_bytes = 2 * width;
  const Problem alone(NORMKILN_BF16, 1, width);
  run_both(alone, library_dispatch());
  for (const int power : {31, 32}) {
    const size_t parts = ((size_t{2} << power) / Mirrored::kPart) + 1;
    const Mirrored x(parts), out(parts);
    const Sizes shape = {(x.end() - x.begin()) / row_bytes, width};
    normkiln_forward_args f = alone.forward_args();
    normkiln_backward_args b = alone.backward_args();
    reshape(shape, f.x, f.y, b.x, b.dy, b.dx);
    f.mean = f.rstd = {};
    b.mean = b.rstd = {};
    f.x.data = b.x.data = x.begin();
    b.dy.data = f.y.data = b.dx.data = out.begin();

    std::ranges::copy(alone.x.bytes(), x.end() - row_bytes);
    expect_ok(normkiln_forward(&f, nullptr));
    EXPECT_EQ(std::vector(out.end() - row_bytes, out.end()), bytes_of(alone.y, 0, width));
    std::ranges::copy(alone.dy.bytes(), out.end() - row_bytes);
    expect_ok(normkiln_backward(&b, nullptr));
    EXPECT_EQ(std::vector(out.end() - row_bytes, out.end()), bytes_of(alone.dx, 0, width));
  }
}

TEST(Huge, SoItDoesInAnOpFile) {
  const int64_t width = 1024, row_bytes = 2 * width;
  const normkiln_op op = op_named("rms_norm_gemma");
  const Problem alone = problem_of({op}, NORMKILN_BF16, 1, width);
  run(alone, Pass::kForward, library_dispatch(op));
  const size_t parts = ((size_t{2} << 32) / Mirrored::kPart) + 1;
  const Mirrored x(parts), y(parts);
  const Sizes shape = {(x.end() - x.begin()) / row_bytes, width};
  Arguments args = alone.arguments(Pass::kForward);
  args.set(0, {x.begin(), NORMKILN_BF16, 2, shape.data(), nullptr});
  args.set(args.signature().main_output(), {y.begin(), NORMKILN_BF16, 2, shape.data(), nullptr});
  std::ranges::copy(alone.x.bytes(), x.end() - row_bytes);
  expect_ok(args.call(nullptr));
  EXPECT_EQ(std::vector(y.end() - row_bytes, y.end()), bytes_of(alone.y, 0, width));
}

TEST(Strides, RowsMayBeFartherApartThan32BitsCanCount) {
  const Problem dense(NORMKILN_BF16, 2, 64), problem(NORMKILN_BF16, 2, 64);
  run(dense, Pass::kForward, library_dispatch());
  const Mirrored x(2049);
  const Sizes strides = {int64_t{1} << 32, 1};
  std::copy_n(dense.x.data(), 128, x.begin());
  std::copy_n(dense.x.data(64), 128, x.end() - Mirrored::kPart);
  normkiln_forward_args args = problem.forward_args();
  args.x.data = x.begin();
  args.x.strides = strides.data();
  expect_ok(normkiln_forward(&args, nullptr));
  EXPECT_TRUE(problem.same_outputs(dense));
}

}  // namespace
}  // namespace normkiln::tests

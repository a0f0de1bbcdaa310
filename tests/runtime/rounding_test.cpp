// 16-bit data is widened exactly, computed as f32 is, and rounded once.
#include <bit>

#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(Rounding);

Array converted(const Array &from, normkiln_dtype dtype) {
  Array to(dtype, from.size());
  for (int64_t i = 0; i < from.size(); i++) to.set(i, from[i]);
  return to;
}

TEST(ReferenceConversions, KnowTheFormats) {
  EXPECT_EQ(encode_16(1, NORMKILN_F16), 0x3c00);
  EXPECT_EQ(encode_16(-0x1p-24, NORMKILN_F16), 0x8001);
  EXPECT_EQ(encode_16(65519, NORMKILN_F16), 0x7bff);
  EXPECT_EQ(encode_16(65520, NORMKILN_F16), 0x7c00);
  EXPECT_EQ(encode_16(1 + 0x1p-8, NORMKILN_BF16), 0x3f80);
  EXPECT_EQ(encode_16(1 + 0x3p-8, NORMKILN_BF16), 0x3f82);
  for (uint32_t bits = 0; bits <= 0x7f80; bits++) {
    ASSERT_EQ(decode_16(bits, NORMKILN_BF16), std::bit_cast<float>(bits << 16));
  }
}

TEST_P(Rounding, SixteenBitResultsAreTheF32ResultsRoundedOnce) {
  if (on_cuda()) GTEST_SKIP() << "there, the order of a sum depends on the dtype";
  for (const normkiln_dtype dtype : {NORMKILN_F16, NORMKILN_BF16}) {
    for (const int64_t width : {5, 8, 27, 32, 96, 333, 4200}) {
      Problem narrow(dtype, 45, width, dtype), wide(NORMKILN_F32, 45, width);
      narrow.make_rows_awkward();
      for (const char *input : {"x", "dy", "weight", "bias"}) {
        wide[input] = converted(narrow[input], NORMKILN_F32);
      }
      both(narrow);
      both(wide);
      for (const char *output : {"y", "dx", "dweight", "dbias"}) {
        wide[output] = converted(wide[output], dtype);
      }
      EXPECT_TRUE(narrow.same_outputs(wide)) << describe(narrow);
    }
  }
}

// With a constant row y is the bias, and with one row dbias is dy, so any value can be sent through a conversion.
TEST_P(Rounding, EveryTieAndItsNeighboursRoundToNearestEven) {
  for (const normkiln_dtype dtype : {NORMKILN_F16, NORMKILN_BF16}) {
    std::vector<float> values;
    for (int bits = 0; std::isfinite(decode_16(bits, dtype)); bits++) {
      const double value = decode_16(bits, dtype);
      const auto tie = static_cast<float>(value + rounding_error(value, dtype));
      for (const float near : {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, INFINITY)}) {
        values.insert(values.end(), {near, -near});
      }
    }
    values.insert(values.end(), {3.4e38F, INFINITY, -INFINITY, NAN});
    // Each path of the kernels. On CUDA, narrow rows share theirs with other odd widths, and launches are slow.
    for (const int64_t width : on_cuda() ? std::vector{255, 4096} : std::vector{7, 31, 4096}) {
      Problem problem(dtype, 1, width);
      problem.x.fill(0);
      for (size_t start = 0; start < values.size(); start += width) {
        for (int64_t i = 0; i < width; i++) problem.bias.set(i, values[(start + i) % values.size()]);
        forward(problem);
        for (int64_t i = 0; i < width; i++) {
          ASSERT_EQ(encode_16(problem.y[i], dtype), encode_16(problem.bias[i], dtype))
              << name_of(dtype) << " " << problem.bias[i];
        }
      }
    }
  }
}

TEST_P(Rounding, Every16BitValueWidensExactly) {
  for (const normkiln_dtype dtype : {NORMKILN_F16, NORMKILN_BF16}) {
    Problem problem(dtype, 1, 65536);
    for (int bits = 0; bits < 65536; bits++) problem.dy.set(bits, decode_16(bits, dtype) + 0.0);  // a sum has no -0
    both(problem);
    EXPECT_TRUE(problem.dbias.same_bits(converted(problem.dy, NORMKILN_F32))) << name_of(dtype);
  }
}

}  // namespace
}  // namespace normkiln::tests

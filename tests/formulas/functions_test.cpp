// Each function and conversion over its whole range, through the op files in ops/.
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(Functions);

constexpr std::array kArithmetic = {NORMKILN_F32, NORMKILN_F64};
constexpr std::array<double, 9> kSpecial = {0, -0.0, 1, -1, 2, INFINITY, -INFINITY, NAN, 0x1p-149};

// Every exponent, subnormals included, and more closely where the functions bend, overflow and underflow.
std::vector<double> whole_range(normkiln_dtype dtype, int density) {
  const bool wide = dtype == NORMKILN_F64;
  std::vector<double> values(kSpecial.begin(), kSpecial.end());
  const auto add = [&](double value) { values.insert(values.end(), {value, -value}); };
  Random random(1);
  const auto uniform = [&] { return static_cast<double>(random.next() >> 11) * 0x1p-53; };
  for (int exponent = wide ? -1074 : -149; exponent < (wide ? 1024 : 128); exponent++) {
    add(std::ldexp(1, exponent));
    for (int i = 0; i < density / (wide ? 8 : 1); i++) add(std::ldexp(1 + uniform(), exponent));
  }
  const double largest = wide ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  add(largest);
  for (int i = 0; i < 200 * density; i++) {
    add(uniform() * (i % 4 != 0 ? 10 : 1.2 * std::log(largest)));
    if (i % 20 == 0) add(std::log(largest) + (std::ldexp(uniform() - 0.5, -i / 20 % 16)));
  }
  return values;
}

// Every element input has the values, in one row or in rows of 3, and every gradient that arrives is 1.
Problem holding(const char *op, normkiln_dtype dtype, const std::vector<double> &values, bool narrow = false) {
  const int64_t size = std::ssize(values);
  Problem problem = problem_of({op_named(op)}, dtype, narrow ? (size + 2) / 3 : 1, narrow ? 3 : size);
  for (const Pass pass : passes_of(problem.variant.op)) {
    const Signature &signature = problem.signature(pass);
    for (const int i : signature.inputs) {
      if (signature.in_forward[i] >= 0) continue;
      Array &array = problem[signature.tensors[i].name];
      for (int64_t at = 0; at < array.size(); at++) array.set(at, pass == Pass::kForward ? values[at % size] : 1);
    }
  }
  return problem;
}

TEST_P(Functions, AndTheirGradientsAreAccurateEverywhereWithTheSameBitsOnEveryCpu) {
  for (const normkiln_dtype dtype : kArithmetic) {
    for (const char *op : {"smooth", "kinked", "powers"}) {
      for (const bool narrow : {false, true}) {
        const std::vector<double> values = whole_range(dtype, on_cuda() || narrow ? 1 : 32);
        const Problem problem = holding(op, dtype, values, narrow), best = holding(op, dtype, values, narrow);
        both(problem);
        EXPECT_TRUE(keeps_promises(problem));
        run_both(best, library_dispatch(best.variant.op));
        EXPECT_TRUE(on_cuda() || problem.same_outputs(best)) << describe(problem);
      }
    }
  }
}

TEST_P(Functions, HaveTheTextbookValuesAtOne) {
  const Problem problem = holding("smooth", NORMKILN_F64, {1});
  both(problem);
  for (const auto &[name, value] : std::vector<std::pair<const char *, double>>{{"yx", 2.718281828459045},
                                                                                {"yb", 0.7615941559557649},
                                                                                {"yc", 0.7310585786300049},
                                                                                {"ye", 0.7310585786300049},
                                                                                {"yf", 0.8413447460685429},
                                                                                {"yg", 0.8411919906082768},
                                                                                {"dx", 2.718281828459045},
                                                                                {"db", 0.41997434161402614},
                                                                                {"dc", 0.19661193324148185},
                                                                                {"de", 0.9276705118714867},
                                                                                {"df", 1.0833154705876864},
                                                                                {"dg", 1.0829640838457826}}) {
    EXPECT_NEAR(problem[name][0], value, 1e-14) << name;
  }
}

TEST_P(Functions, TiesAndNaNFollowPyTorch) {
  for (const normkiln_dtype dtype : kArithmetic) {
    const size_t count = kSpecial.size();
    Problem problem = holding("kinked", dtype, std::vector<double>(count * count));
    for (int64_t i = 0; i < problem.width(); i++) {
      for (const char *name : {"b", "c", "e", "f"}) problem[name].set(i, kSpecial[i % count]);
      for (const char *name : {"e2", "f2"}) problem[name].set(i, kSpecial[i / count]);
    }
    both(problem);
    EXPECT_TRUE(keeps_promises(problem));
    for (int64_t i = 0; i < problem.width(); i++) {
      const double a = kSpecial[i % count], b = kSpecial[i / count];
      EXPECT_EQ(std::isnan(problem["ye"][i]) && std::isnan(problem["yf"][i]), std::isnan(a) || std::isnan(b));
      EXPECT_EQ(problem["de"][i], a == b ? 0.5 : a > b ? 0 : 1) << a << ", " << b;
      EXPECT_EQ(problem["df2"][i], a == b ? 0.5 : a > b ? 0 : 1) << a << ", " << b;
      EXPECT_EQ(problem["db"][i], a > 0 ? 1 : a < 0 ? -1 : 0) << a;
      EXPECT_EQ(problem["dc"][i], a <= 0 ? 0 : 1) << a;
    }
  }
}

TEST_P(Functions, OfARowCarryNaNAndInfinityFromAnyColumn) {
  for (const normkiln_dtype dtype : kArithmetic) {
    for (const int64_t width : {5, 19, 45, 4200}) {
      Problem problem = problem_of({op_named("row_statistics")}, dtype, 12, width);
      for (int64_t row = 0; row < 12; row++) {
        problem.fill_row(row, -100, 1);
        const double value = std::array<double, 4>{NAN, INFINITY, -INFINITY, -1}[row % 4];
        problem.x.set(problem.index(row, row / 4 * (width - 1) / 2), value);
      }
      both(problem);
      EXPECT_TRUE(keeps_promises(problem));
      EXPECT_EQ(problem["largest"][11], -1);
      EXPECT_EQ(problem["total"][1], INFINITY);
      EXPECT_TRUE(std::isnan(problem["steepest"][0]));
    }
  }
}

// Half of the products are a tiny bit off half of the addend's last place, where a sum in f64 would round twice.
TEST_P(Functions, FmaRoundsOnce) {
  Random random(2);
  for (const bool narrow : {false, true}) {
    Problem problem = holding("bytes", NORMKILN_F32, std::vector<double>(1500), narrow);
    for (int64_t i = 0; i < problem.x.size(); i++) {
      const double scale = std::ldexp(random.below(2) == 0 ? 1 : -1, static_cast<int>(random.below(250)) - 130);
      const double off = std::ldexp(1 + random.below(5), -23);
      problem.x.set(i, i < 9 ? kSpecial[i] : i % 2 == 0 ? (1 + off) * 0x1p-24 : random.bell());
      problem["factor"].set(i, (1 - off) * scale);
      problem["addend"].set(i, (random.below(2) == 0 ? scale : -scale) * (1 + std::ldexp(random.below(1000), -23)));
    }
    forward(problem);
    const auto at = [&](const char *name, int64_t i) { return static_cast<float>(problem[name][i]); };
    for (int64_t i = 0; i < problem.x.size(); i++)
      ASSERT_THAT(problem["fused"][i],
                  testing::NanSensitiveDoubleEq(std::fma(at("x", i), at("factor", i), at("addend", i))))
          << i;
  }
}

double f8_value(int code) { return code < 8 ? code * 0x1p-9 : std::ldexp(8 + (code % 8), (code / 8) - 10); }

TEST_P(Functions, StoredRoundsOnceToTheDtypeThatItNames) {
  for (const normkiln_dtype dtype : kArithmetic) {
    for (const bool narrow : {false, true}) {
      std::vector<double> values = whole_range(dtype, 1);
      for (const double tie : {1 + 0x1p-4, 1 + 0x1p-8, 1 + 0x1p-11, 1 + 0x1p-24, 65520.0})
        values.insert(values.end(), {tie, tie + 0x1p-30, tie - 0x1p-30});
      const Problem problem = holding("rounding", dtype, values, narrow);
      forward(problem);
      for (const auto &[name, to] : {std::pair{"as_f16", NORMKILN_F16},
                                     {"as_bf16", NORMKILN_BF16},
                                     {"as_f8", NORMKILN_F8E4M3},
                                     {"as_single", NORMKILN_F32}}) {
        for (int64_t i = 0; i < std::ssize(values); i++) {
          const double got = problem[name][i], wanted = round_to(problem["x"][i], to);
          ASSERT_TRUE(got == wanted || (std::isnan(got) && std::isnan(wanted)))
              << name << " of " << values[i] << " is " << got;
        }
      }
    }
  }
}

TEST_P(Functions, EveryByteIsReadExactly) {
  for (const normkiln_dtype dtype : kArithmetic) {
    for (const bool narrow : {false, true}) {
      Problem problem = holding("bytes", dtype, std::vector<double>(256), narrow);
      for (int code = 0; code < 256; code++) *problem["a"].data(code) = *problem["b"].data(code) = std::byte(code);
      forward(problem);
      for (int code = 0; code < 256; code++) {
        EXPECT_EQ(problem["from_i8"][code], code < 128 ? code : code - 256);
        const double value = code % 128 == 127 ? NAN : f8_value(code % 128);
        EXPECT_THAT(problem["from_f8"][code], testing::NanSensitiveDoubleEq(code < 128 ? value : -value));
      }
      EXPECT_TRUE(keeps_promises(problem));
    }
  }
}

TEST_P(Functions, BytesRoundToNearestEvenAndSaturate) {
  const auto expect = [](const char *output, const std::vector<std::pair<float, int>> &cases) {
    std::vector<double> values(cases.size());
    std::ranges::transform(cases, values.begin(), &std::pair<float, int>::first);
    for (const normkiln_dtype dtype : kArithmetic) {
      for (const bool narrow : {false, true}) {
        const Problem problem = holding("bytes", dtype, values, narrow);
        forward(problem);
        for (int64_t i = 0; i < std::ssize(cases); i++) {
          const int sign_of_nan = std::isnan(values[i]) && cases[i].second != 0 ? 0x80 : 0;
          ASSERT_EQ(static_cast<int>(*problem[output].data(i)) & ~sign_of_nan, cases[i].second & 0xff)
              << output << " of " << values[i];
        }
        EXPECT_TRUE(keeps_promises(problem));
      }
    }
  };
  const auto around = [](auto &cases, double low, double high, int code, int next) {
    const auto tie = static_cast<float>((low + high) / 2);
    cases.insert(cases.end(), {{low, code},
                               {std::nextafter(tie, static_cast<float>(low)), code},
                               {tie, code % 2 == 0 ? code : next},
                               {std::nextafter(tie, static_cast<float>(high)), next}});
  };
  std::vector<std::pair<float, int>> i8 = {{NAN, 0}, {-NAN, 0}},
                                     f8 = {{NAN, 0x7f}, {-NAN, 0x7f}, {1e-40, 0}, {-1e-40, 0x80}};
  for (int value = -128; value < 127; value++) around(i8, value, value + 1, value, value + 1);
  for (int code = 0; code < 126; code++) {
    around(f8, f8_value(code), f8_value(code + 1), code, code + 1);
    around(f8, -f8_value(code), -f8_value(code + 1), code + 128, code + 129);
  }
  for (const float large : std::array<float, 8>{448, 464, 465, 480, 40000, 3e9, 3e38, INFINITY}) {
    i8.insert(i8.end(), {{large, 127}, {-large, -128}, {127.5, 127}, {-128.6, -128}});
    f8.insert(f8.end(), {{large, 0x7e}, {-large, 0xfe}});
  }
  expect("to_i8", i8);
  expect("to_f8", f8);
}

}  // namespace
}  // namespace normkiln::tests

// Views of one buffer run if and only if a brute-force set of their addresses says that they may.
#include <set>

#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

constexpr int64_t kBufferBytes = 8192;

struct Placed {
  normkiln_dtype dtype;
  std::vector<int64_t> shape, strides;
  int64_t start;  // in bytes

  // Of each element, in row-major order.
  std::vector<int64_t> offsets() const {
    std::vector<int64_t> found = {start};
    for (size_t d = 0; d < shape.size(); d++) {
      for (const int64_t outer : std::exchange(found, {})) {
        for (int64_t i = 0; i < shape[d]; i++) found.push_back(outer + (i * strides[d] * size_of(dtype)));
      }
    }
    return found;
  }

  std::set<int64_t> bytes() const {
    std::set<int64_t> found;
    for (const int64_t offset : offsets()) {
      for (int i = 0; i < size_of(dtype); i++) found.insert(offset + i);
    }
    return found;
  }
};

// Two views with equal strides are what slices of one array are.
Placed random_view(Random &random, const normkiln_input &like, const std::vector<int64_t> &strides_to_share) {
  Placed view = {like.dtype, {like.shape, like.shape + like.rank}, strides_to_share, 0};
  if (view.strides.size() != view.shape.size() || random.below(2) == 0) {
    view.strides.resize(like.rank);
    for (int64_t &stride : view.strides) stride = random.below(2) == 0 ? random.below(7) - 3 : random.below(81) - 40;
  }
  view.start = (kBufferBytes / 2) + (size_of(like.dtype) * random.below(24));
  return view;
}

bool may_run(const Signature &signature, int output, const Placed &written, int other, const Placed &read) {
  const std::set<int64_t> own = written.bytes(), others = read.bytes();
  const auto repeats = [](const Placed &v) { return v.bytes().size() < v.offsets().size() * size_of(v.dtype); };
  if (repeats(written) || (signature.tensors[other].is_output() && repeats(read))) return false;
  if (signature.elements.has(output) && signature.tensors[other].overwritable && written.offsets() == read.offsets())
    return true;
  return std::ranges::none_of(own, [&](int64_t byte) { return others.contains(byte); });
}

TEST(Overlap, AViewRunsAsACopyWouldOrIsRefusedWithNothingWritten) {
  Random random(12);
  std::array<int, 2> outcomes{};
  for (int trial = 0; trial < 3000; trial++) {
    const Pass pass = kPasses[trial % 2];
    const int64_t pixels = 1 + random.below(3), rows = pixels * (1 + random.below(3)), width = 1 + random.below(4);
    Problem problem = problem_of({NORMKILN_LAYER_NORM, true, pixels}, kDtypes[random.below(4)], rows, width);
    set_statistics(problem);
    Arguments args = problem.arguments(pass);
    const Signature &signature = args.signature();
    const int output = signature.main_output() - static_cast<int>(random.below(signature.outputs().size()));
    const auto other = static_cast<int>(random.below(output));
    const Placed read = random_view(random, args[other], {});
    Placed written = random_view(random, args[output], read.strides);
    if (trial % 8 < 2 && read.start % size_of(written.dtype) == 0) written.start = read.start;

    Array buffer(NORMKILN_F16, kBufferBytes / 2), copy(NORMKILN_F16, kBufferBytes / 2),
        apart(NORMKILN_F16, kBufferBytes / 2);
    for (const int64_t offset : read.offsets()) {
      std::copy_n(problem.tensor(pass, other).data(random.below(problem.tensor(pass, other).size())),
                  size_of(read.dtype), buffer.data() + offset);
    }
    std::ranges::copy(buffer.bytes(), copy.data());
    const auto call = [&](const Array &for_other, const Array &for_output) {
      args.set(other,
               {for_other.data() + read.start, read.dtype, args[other].rank, read.shape.data(), read.strides.data()});
      args.set(output, {for_output.data() + written.start, written.dtype, args[output].rank, written.shape.data(),
                        written.strides.data()});
      return args.call(nullptr) == NORMKILN_OK;
    };
    const bool ran = call(buffer, buffer);
    ASSERT_EQ(ran, may_run(signature, output, written, other, read))
        << "trial " << trial << ": " << normkiln_last_error();
    outcomes[ran ? 1 : 0]++;
    if (!ran) {
      ASSERT_TRUE(std::ranges::equal(buffer.bytes(), copy.bytes())) << "trial " << trial;
      continue;
    }
    ASSERT_TRUE(call(copy, apart));
    for (const int64_t byte : written.bytes()) ASSERT_EQ(buffer.data()[byte], apart.data()[byte]) << "trial " << trial;
  }
  EXPECT_GT(std::ranges::min(outcomes), 600);
}

TEST(Overlap, LargeSlicesOfOneArrayAreDecided) {
  constexpr int64_t kRows = 100'000;
  const Array array(NORMKILN_F32, 6 * kRows * 8);
  const auto call = [&](int64_t x_step, int64_t y_step, int64_t y_first) {
    const std::array<int64_t, 2> shape = {kRows, 8}, x_strides = {8 * x_step, 1}, y_strides = {8 * y_step, 1};
    Arguments args(signature_of(NORMKILN_RMS_NORM, Pass::kForward));
    args.set(0, {array.data(), NORMKILN_F32, 2, shape.data(), x_strides.data()});
    args.set(args.signature().main_output(),
             {array.data(8 * y_first), NORMKILN_F32, 2, shape.data(), y_strides.data()});
    return args.call(nullptr) == NORMKILN_OK ? "" : std::string(normkiln_last_error());
  };
  EXPECT_EQ(call(3, 3, 2), "");
  EXPECT_EQ(call(6, 4, 1), "");
  EXPECT_THAT(call(6, 5, 1), testing::HasSubstr("y overlaps x"));
}

}  // namespace
}  // namespace normkiln::tests

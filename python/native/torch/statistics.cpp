#include "python/native/torch/statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace normkiln::python {
namespace {

uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

constexpr auto kFromBf16 = [](uint32_t bits) { return float_of(bits << 16); };
constexpr auto kToBf16 = [](float value) {
  return std::isnan(value) ? 0x7fc0 : shift_to_nearest_even(bits_of(value), 16);
};

constexpr uint32_t kF16Infinity = 0x7c00, kF16Nan = 0x7e00, kF16LeastNormal = 0x400;
constexpr uint32_t kBiasDifference = (127 - 15) << 23;

constexpr auto kFromF16 = [](uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= kF16Infinity ? 2 : 1) * kBiasDifference);
  const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  return float_of(((bits & 0x8000) << 16) | (magnitude < kF16LeastNormal ? subnormal : normal));
};

constexpr auto kToF16 = [](float value) {
  const float size = std::abs(value);
  const uint32_t normal = std::min(shift_to_nearest_even(bits_of(size) - kBiasDifference, 13), kF16Infinity);
  const uint32_t subnormal = bits_of(size + 0.5F) - bits_of(0.5F);  // floats above a half lie 2^-24 apart
  return std::isnan(value) ? kF16Nan : ((bits_of(value) >> 16) & 0x8000) | (size < 0x1p-14F ? subnormal : normal);
};

}  // namespace

[[gnu::noinline]] void widen(const normkiln_input &tensor, std::span<float> copy) {
  const std::span bits(static_cast<const uint16_t *>(tensor.data), copy.size());
  if (tensor.dtype == NORMKILN_F16) std::ranges::transform(bits, copy.begin(), kFromF16);
  if (tensor.dtype == NORMKILN_BF16) std::ranges::transform(bits, copy.begin(), kFromBf16);
}

[[gnu::noinline]] void narrow(std::span<const float> copy, const normkiln_input &tensor) {
  auto *bits = static_cast<uint16_t *>(const_cast<void *>(tensor.data));
  if (tensor.dtype == NORMKILN_F16) std::ranges::transform(copy, bits, kToF16);
  if (tensor.dtype == NORMKILN_BF16) std::ranges::transform(copy, bits, kToBf16);
}

}  // namespace normkiln::python

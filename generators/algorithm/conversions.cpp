#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

Expr bits_of(const Expr &value) { return reinterpret<uint32_t>(value); }

// f16 without the instruction. Halide's own emulation turns NaN into infinity.
constexpr int kRebias = (127 - 15) << 23;

Expr widen_f16_in_software(const Expr &stored) {
  const Expr magnitude = cast<uint32_t>(stored & 0x7fff);
  const Expr subnormal = bits_of(cast<float>(cast<int32_t>(magnitude)) * 0x1p-24F);
  const Expr bits = select(magnitude < 0x0400, subnormal, magnitude < 0x7c00, (magnitude << 13) + kRebias,
                           (magnitude << 13) | 0x7f800000);
  return reinterpret<float>(bits | (cast<uint32_t>(stored >> 15) << 31));
}

Expr narrow_f16_in_software(const Expr &value) {
  const Expr magnitude = bits_of(value) & 0x7fffffff;
  // The floats from 0.5 up are as far apart as the subnormals of f16, so this addition does their rounding.
  const Expr subnormal = bits_of(reinterpret<float>(magnitude) + 0.5F) - 0x3f000000;
  const Expr normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Expr bits = select(magnitude < 0x38800000, subnormal, magnitude < 0x47800000, normal,  //
                           magnitude <= 0x7f800000, cast<uint32_t>(0x7c00), cast<uint32_t>(0x7e00));
  return cast<uint16_t>(bits | ((bits_of(value) >> 31) << 15));
}

}  // namespace

Type storage_type_of(normkiln_dtype dtype) { return size_of(dtype) == 2 ? UInt(16) : Float(8 * size_of(dtype)); }

Expr widen(const Expr &stored, normkiln_dtype dtype, bool converts_f16) {
  if (dtype == NORMKILN_BF16) return reinterpret<float>(cast<uint32_t>(stored) << 16);
  if (dtype != NORMKILN_F16) return stored;
  return converts_f16 ? cast<float>(reinterpret(Float(16), stored)) : widen_f16_in_software(stored);
}

Expr narrow(const Expr &value, normkiln_dtype dtype, bool converts_f16) {
  if (dtype == NORMKILN_BF16) {
    const Expr bits = bits_of(plain_nan(value));
    return cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
  if (dtype != NORMKILN_F16) return value;
  return converts_f16 ? reinterpret<uint16_t>(cast(Float(16), value)) : narrow_f16_in_software(value);
}

Expr plain_nan(const Expr &value) {
  return reinterpret<float>(select(is_nan(value), cast<uint32_t>(0x7fc00000), bits_of(value)));
}

}  // namespace normkiln::compiler

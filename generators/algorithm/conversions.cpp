#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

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

// Floats from 2^23 up are 1 apart, so these additions convert whole numbers, and round others.
Expr from_whole(const Expr &number, int less) { return reinterpret<float>(number | 0x4b000000) - (0x1p23F + less); }

Expr narrow_i8(const Expr &value) {
  const Expr low = select(value < -128, -128.0F, value), clamped = select(127 < low, 127.0F, low);
  return cast<uint8_t>(bits_of(select(is_not_a_number(value), 0.0F, clamped) + 0x1.8p23F));
}

Expr widen_f8(const Expr &stored) {
  const Expr code = cast<uint32_t>(stored) & 0x7f;
  const Expr bits = select(code < 8, bits_of(from_whole(code, 0) * 0x1p-9F), code < 0x7f, (code << 20) + (120 << 23),
                           Expr(0x7fc00000U));
  return reinterpret<float>(bits | (cast<uint32_t>(stored) >> 7 << 31));
}

// Adding 2^20 times the value's power of two leaves it three bits behind the first, and subnormals fewer.
Expr narrow_f8(const Expr &value) {
  const Expr magnitude = bits_of(value) & 0x7fffffff, limited = min(magnitude, Expr(std::bit_cast<uint32_t>(448.0F)));
  const Expr power = max(limited & 0x7f800000, Expr(121U << 23)), magic = power + (20 << 23);
  const Expr code =
      bits_of(reinterpret<float>(limited) + reinterpret<float>(magic)) - magic + (power >> 20) - (121 << 3);
  return cast<uint8_t>(select(0x7f800000 < magnitude, Expr(0x7fU), code) | ((bits_of(value) >> 24) & 0x80));
}

// The least power, 2^-127, is a subnormal of f32.
Expr widen_e8m0(const Expr &stored) {
  const Expr code = cast<uint32_t>(stored);
  return reinterpret<float>(select(code == 0, Expr(0x400000U), code == 255, Expr(0x7fc00000U), code << 23));
}

Expr narrow_e8m0(const Expr &value) {
  const Expr bits = bits_of(value), is_least = bits <= 0x400000 || bits == Expr(0x80000000U);
  return cast<uint8_t>(select(is_least, Expr(0U), 0x7f000000 < bits, Expr(255U), (bits + 0x7fffff) >> 23));
}

}  // namespace

Type storage_type_of(normkiln_dtype dtype) {
  return size_of(dtype) <= 2 ? UInt(8 * size_of(dtype)) : Float(8 * size_of(dtype));
}

Expr bits_of(const Expr &value) { return reinterpret(value.type().with_code(Type::UInt), value); }
Expr sign_bit(const Expr &value) {
  return Internal::make_const(bits_of(value).type(), uint64_t{1} << (value.type().bits() - 1));
}
Expr negated(const Expr &value) { return reinterpret(value.type(), bits_of(value) ^ sign_bit(value)); }
Expr magnitude(const Expr &value) { return reinterpret(value.type(), bits_of(value) & (sign_bit(value) - 1)); }
Expr is_not_a_number(const Expr &value) { return value != value; }  // NOLINT(misc-redundant-expression)

// Rounds toward zero, and sets the last bit if anything is lost.
Expr on_the_way_to(normkiln_dtype dtype, const Expr &value) {
  if (dtype == NORMKILN_F64 || value.type().bits() == 32) return value;
  Expr single = cast<float>(value);
  if (dtype == NORMKILN_F32) return single;
  const Expr back = cast<double>(single), went_out = bits_of(value) < bits_of(back);
  return reinterpret<float>(
      select(back < value || value < back, (bits_of(single) - cast<uint32_t>(went_out)) | 1, bits_of(single)));
}

Expr widen(const Expr &stored, normkiln_dtype dtype, bool converts_f16) {
  if (dtype == NORMKILN_I8) return from_whole(cast<uint32_t>(stored) ^ 0x80, 128);
  if (dtype == NORMKILN_F8E4M3) return widen_f8(stored);
  if (dtype == NORMKILN_E8M0) return widen_e8m0(stored);
  if (dtype == NORMKILN_BOOL) return select(cast<uint32_t>(stored) == 0, 0.0F, 1.0F);
  if (dtype == NORMKILN_BF16) return reinterpret<float>(cast<uint32_t>(stored) << 16);
  if (dtype != NORMKILN_F16) return stored;
  return converts_f16 ? cast<float>(reinterpret(Float(16), stored)) : widen_f16_in_software(stored);
}

Expr narrow(const Expr &given, normkiln_dtype dtype, bool converts_f16) {
  Expr value = on_the_way_to(dtype, given);
  if (dtype == NORMKILN_I8) return narrow_i8(value);
  if (dtype == NORMKILN_F8E4M3) return narrow_f8(value);
  if (dtype == NORMKILN_E8M0) return narrow_e8m0(value);
  if (dtype == NORMKILN_BF16) {
    const Expr bits = bits_of(plain_nan(value));
    return cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
  if (dtype != NORMKILN_F16) return value;
  return converts_f16 ? reinterpret<uint16_t>(cast(Float(16), value)) : narrow_f16_in_software(value);
}

Expr round_to(const Expr &value, normkiln_dtype dtype, bool converts_f16) {
  return cast(value.type(), widen(narrow(value, dtype, converts_f16), dtype, converts_f16));
}

Expr plain_nan(const Expr &value) {
  return reinterpret<float>(select(is_not_a_number(value), cast<uint32_t>(0x7fc00000), bits_of(value)));
}

}  // namespace normkiln::compiler

// Every instruction that the interpreter knows, and the arithmetic of each.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "tests/stand_in/kernel.h"

namespace stand_in {
namespace {

template <typename T>
constexpr unsigned bits = 8 * sizeof(T);

template <typename T>
T from_lane(uint64_t lane) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(static_cast<uint32_t>(lane));
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<double>(lane);
  else
    return static_cast<T>(lane);
}

// A GPU has one f32 NaN, where hosts differ in its sign and payload.
uint64_t to_lane(float value) { return std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32_t>(value); }
uint64_t to_lane(double value) { return std::bit_cast<uint64_t>(value); }
uint64_t to_lane(std::integral auto value) { return static_cast<uint64_t>(value); }

// It also runs on the lanes that are masked off, so F must be defined for all values.
template <typename F, typename... Sources>
[[gnu::always_inline]] inline void each_lane(Lanes &result, const Lanes *registers, const Register *sources) {
  [&]<size_t... i>(std::index_sequence<i...>) __attribute__((always_inline)) {
    const uint64_t *const from[] = {registers[sources[i]].data()...};
#pragma omp simd
    for (int lane = 0; lane < warp_size; lane++) result[lane] = to_lane(F{}(from_lane<Sources>(from[i][lane])...));
  }(std::index_sequence_for<Sources...>{});
}

float f16_to_f32(uint16_t half) {
  uint32_t magnitude = half & 0x7fffU;
  float value = static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F;
  if (magnitude >= 0x400) value = std::bit_cast<float>((magnitude << 13) + ((magnitude >= 0x7c00 ? 224U : 112U) << 23));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (half & 0x8000U) << 16);
}

// LLVM compares in f16 what came from it.
struct Half {
  explicit Half(uint64_t lane) : value(f16_to_f32(lane)) {}
  operator float() const { return value; }
  float value;
};

uint32_t shift_to_nearest_even(uint32_t value, int shift) {
  return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

inline uint32_t f32_to_f16(float value) {
  float magnitude = std::fabs(value);
  uint32_t normal = std::min(shift_to_nearest_even(std::bit_cast<uint32_t>(magnitude) - (112U << 23), 13), 0x7c00U);
  uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff;  // the last bit of 0.5F is worth 2^-24
  uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  return std::isnan(value) ? 0x7fff : sign | (magnitude < 0x1p-14F ? subnormal : normal);
}

uint32_t f32_to_bf16(float value) {
  return std::isnan(value) ? 0x7fff : shift_to_nearest_even(std::bit_cast<uint32_t>(value), 16);
}

// With .satfinite: what is too large, infinity included, gives the largest finite value.
uint32_t f32_to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::min(std::abs(value), 448.0F);
  const uint32_t code = size < 0x1p-6F ? static_cast<uint32_t>(std::nearbyint(size * 0x1p9F))
                                       : shift_to_nearest_even(std::bit_cast<uint32_t>(size * 0x1p-120F), 20);
  return code | (std::signbit(value) ? 0x80 : 0);
}

float bf16_to_f32(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

// The product is exact in f64. The sum is rounded to odd, so that only its last rounding shows.
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c, float (*widen)(uint16_t), uint32_t (*narrow)(float)) {
  uint32_t result = 0;
  for (const int shift : {0, 16}) {
    const double product = double{widen(a >> shift)} * widen(b >> shift), addend = widen(c >> shift);
    const double sum = product + addend, part = sum - product, lost = (product - (sum - part)) + (addend - part);
    auto single = static_cast<float>(sum);
    const double beyond = (sum - single) + lost;
    if (std::isfinite(single) && beyond != 0 && std::bit_cast<uint32_t>(single) % 2 == 0)
      single = std::nextafter(single, beyond > 0 ? INFINITY : -INFINITY);
    result |= narrow(single) << shift;
  }
  return result;
}

template <typename T, typename Float>
T truncate(Float value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value)) return sizeof(Float) == 8 || sizeof(T) == 8 ? static_cast<T>(1ULL << (bits<T> - 1)) : 0;
  if (value <= static_cast<Float>(Limits::min())) return Limits::min();
  return value >= static_cast<Float>(Limits::max()) ? Limits::max() : static_cast<T>(value);
}

uint64_t low_bits(uint32_t count) { return count >= 64 ? ~0ULL : (1ULL << count) - 1; }

template <typename T>
T extract_field(T value, uint8_t start, uint8_t length) {
  uint32_t inside = std::min<uint32_t>(length, bits<T> - std::min<uint32_t>(start, bits<T>));
  uint64_t field = static_cast<uint64_t>(value) >> (start & 63) & low_bits(inside);
  bool negative = std::is_signed_v<T> && length > 0 && (value >> std::min(start + length - 1U, bits<T> - 1) & 1);
  return static_cast<T>(negative ? field | ~low_bits(inside) : field);
}

uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
  uint64_t bytes = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) {
    uint32_t selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

template <typename T>
std::string suffix() {
  return (std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u") + std::to_string(bits<T>);
}

class Forms {
 public:
  Forms() {
    add_integer<int16_t, int32_t>();
    add_integer<uint16_t, uint32_t>();
    add_integer<int32_t, int64_t>();
    add_integer<uint32_t, uint64_t>();
    add_integer<int64_t, __int128>();
    add_integer<uint64_t, unsigned __int128>();
    add_bitwise<uint16_t>();
    add_bitwise<uint32_t>();
    add_bitwise<uint64_t>();
    add_float<float>();
    add_float<double>();
    add_float_comparisons<Half>(".f16");
    add("abs", ".f16", [](uint16_t a) { return a & 0x7fff; });
    add("neg", ".f16", [](uint16_t a) { return a ^ 0x8000; });
    add_integer_conversions<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>();
    add_float_conversions();
    add_moves();
    add_predicates();
    add_memory();
    add_control();
  }

  const Form *find(const std::string &spelling) const {
    auto found = forms_.find(spelling);
    return found == forms_.end() ? nullptr : &found->second;
  }

 private:
  template <typename F, typename Result, typename... Sources>
  static std::pair<Compute, size_t> lift(Result (F::* /*call*/)(Sources...) const) {
    return {each_lane<F, Sources...>, sizeof...(Sources)};
  }

  // The lambda's parameters give the number and the types of the sources.
  template <typename F>
  void add(std::string_view opcode, std::string_view type, F /*lambda*/, std::string_view shape = "") {
    add_compute(opcode, type, lift(&F::operator()), shape);
  }

  [[gnu::noinline]] void add_compute(std::string_view opcode, std::string_view type, std::pair<Compute, size_t> lifted,
                                     std::string_view shape) {
    std::string spelling = std::string(opcode).append(type).append(" ").append(shape);
    if (shape.empty()) spelling.append(1 + lifted.second, 'r');
    forms_[spelling] = {.kind = Kind::compute, .compute = lifted.first};
  }

  template <typename T>
  void add_comparisons(const std::string &t = suffix<T>()) {
    add("setp.eq", t, [](T a, T b) { return a == b; });
    add("setp.ne", t, [](T a, T b) { return a < b || a > b; });  // false for NaN
    add("setp.lt", t, [](T a, T b) { return a < b; });
    add("setp.le", t, [](T a, T b) { return a <= b; });
    add("setp.gt", t, [](T a, T b) { return a > b; });
    add("setp.ge", t, [](T a, T b) { return a >= b; });
  }

  // Sums and products are taken in uint64_t, where they wrap.
  template <typename T, typename Wide>
  void add_integer() {
    std::string t = suffix<T>();
    add_comparisons<T>();
    add("add", t, [](uint64_t a, uint64_t b) { return static_cast<T>(a + b); });
    add("sub", t, [](uint64_t a, uint64_t b) { return static_cast<T>(a - b); });
    add("mul.lo", t, [](uint64_t a, uint64_t b) { return static_cast<T>(a * b); });
    add("mad.lo", t, [](uint64_t a, uint64_t b, uint64_t c) { return static_cast<T>(a * b + c); });
    add("mul.hi", t, [](T a, T b) { return static_cast<T>(Wide{a} * b >> bits<T>); });
    // PTX leaves the result of a division by zero open.
    add("div", t, [](T a, T b) { return static_cast<T>(b == 0 ? -1 : Wide{a} / b); });
    add("rem", t, [](T a, T b) { return static_cast<T>(b == 0 ? -1 : Wide{a} % b); });
    add("min", t, [](T a, T b) { return std::min(a, b); });
    add("max", t, [](T a, T b) { return std::max(a, b); });
    add("shr", t, [](T a, uint32_t n) { return static_cast<T>(Wide{a} >> std::min(n, bits<T>)); });
    add("cvt.rn.f32", t, [](T a) { return static_cast<float>(a); });
    add("cvt.rn.f64", t, [](T a) { return static_cast<double>(a); });
    add("cvt.rzi", t + ".f32", [](float a) { return truncate<T>(a); });
    add("cvt.rzi", t + ".f64", [](double a) { return truncate<T>(a); });
    if constexpr (std::is_signed_v<T>) {
      add("neg", t, [](uint64_t a) { return static_cast<T>(-a); });
      add("abs", t, [](T a) { return static_cast<T>(a < 0 ? -Wide{a} : a); });
    }
    if constexpr (sizeof(T) < 8) {
      add("mul.wide", t, [](T a, T b) { return Wide{a} * b; });
      add("mad.wide", t, [](T a, T b, uint64_t c) { return static_cast<Wide>(Wide{a} * b + c); });
    }
    if constexpr (sizeof(T) > 2) {
      add("bfe", t, [](T a, uint8_t start, uint8_t length) { return extract_field(a, start, length); });
    }
  }

  template <typename T>
  void add_bitwise() {
    std::string t = ".b" + std::to_string(bits<T>);
    add("and", t, [](T a, T b) { return a & b; });
    add("or", t, [](T a, T b) { return a | b; });
    add("xor", t, [](T a, T b) { return a ^ b; });
    add("not", t, [](T a) { return static_cast<T>(~a); });
    add("shl", t, [](uint64_t a, uint32_t n) { return static_cast<T>(n < bits<T> ? a << n : 0); });
    add("shr", t, [](T a, uint32_t n) { return n < bits<T> ? a >> n : 0; });
    add("setp.eq", t, [](T a, T b) { return a == b; });
    add("setp.ne", t, [](T a, T b) { return a != b; });
    if constexpr (sizeof(T) > 2) {
      add("bfi", t, [](uint64_t field, T into, uint8_t start, uint8_t length) {
        if (start >= bits<T>) return into;
        uint64_t mask = low_bits(length) << start;
        return static_cast<T>((into & ~mask) | (field << start & mask));
      });
    }
    if constexpr (sizeof(T) == 4) {
      add("prmt", t, [](T a, T b, T selectors) { return permute(a, b, selectors); });
      add("shf.l.wrap", t, [](T a, uint64_t b, T n) { return static_cast<T>((b << 32 | a) << (n & 31) >> 32); });
      add("shf.r.wrap", t, [](T a, uint64_t b, T n) { return static_cast<T>((b << 32 | a) >> (n & 31)); });
      add("shf.l.clamp", t,
          [](T a, uint64_t b, T n) { return static_cast<T>((b << 32 | a) << std::min(n, 32U) >> 32); });
      add("shf.r.clamp", t, [](T a, uint64_t b, T n) { return static_cast<T>((b << 32 | a) >> std::min(n, 32U)); });
    }
  }

  // Without .rn, ptxas may fuse a product into a sum, so the text would not fix the result.
  template <typename T>
  void add_float() {
    std::string t = suffix<T>();
    add("add.rn", t, [](T a, T b) { return a + b; });
    add("sub.rn", t, [](T a, T b) { return a - b; });
    add("mul.rn", t, [](T a, T b) { return a * b; });
    add("div.rn", t, [](T a, T b) { return a / b; });
    add("rcp.rn", t, [](T a) { return 1 / a; });
    add("sqrt.rn", t, [](T a) { return std::sqrt(a); });
    add("neg", t, [](T a) { return -a; });
    add("abs", t, [](T a) { return std::fabs(a); });
    add("min", t, [](T a, T b) { return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b; });
    add("max", t, [](T a, T b) { return std::isnan(b) || a > b || (a == b && std::signbit(b)) ? a : b; });
    add("fma.rn", t, [](T a, T b, T c) { return std::fma(a, b, c); });
    if constexpr (sizeof(T) == 4) {
      add("min.NaN", t, [](T a, T b) { return std::isnan(a) || a < b || (a == b && std::signbit(a)) ? a : b; });
      add("max.NaN", t, [](T a, T b) { return std::isnan(a) || a > b || (a == b && std::signbit(b)) ? a : b; });
    }
    add("copysign", t, [](T sign, T magnitude) { return std::copysign(magnitude, sign); });
    add_float_comparisons<T>(t);
  }

  template <typename T>
  void add_float_comparisons(const std::string &t) {
    add_comparisons<T>(t);
    add("setp.equ", t, [](T a, T b) { return !(a < b || a > b); });
    add("setp.neu", t, [](T a, T b) { return a != b; });
    add("setp.ltu", t, [](T a, T b) { return !(a >= b); });
    add("setp.leu", t, [](T a, T b) { return !(a > b); });
    add("setp.gtu", t, [](T a, T b) { return !(a <= b); });
    add("setp.geu", t, [](T a, T b) { return !(a < b); });
    add("setp.num", t, [](T a, T b) { return !std::isunordered(+a, +b); });
    add("setp.nan", t, [](T a, T b) { return std::isunordered(+a, +b); });
  }

  template <typename To, typename... From>
  void add_conversions_to() {
    (add("cvt" + suffix<To>(), suffix<From>(), [](From a) { return static_cast<To>(a); }), ...);
  }

  template <typename... Types>
  void add_integer_conversions() {
    (add_conversions_to<Types, Types...>(), ...);
  }

  void add_float_conversions() {
    add("cvt.f64", ".f32", [](float a) { return double{a}; });
    add("cvt.rn.f32", ".f64", [](double a) { return static_cast<float>(a); });
    add("cvt.f32", ".f16", [](uint16_t a) { return f16_to_f32(a); });
    add("cvt.f64", ".f16", [](uint16_t a) { return double{f16_to_f32(a)}; });
    add("cvt.f32", ".bf16", [](uint32_t a) { return a << 16; });
    add("cvt.rn.f16", ".f32", [](float a) { return f32_to_f16(a); });
    add("cvt.rn.bf16", ".f32", [](float a) { return f32_to_bf16(a); });
    add("cvt.rn.f16x2", ".f32", [](float high, float low) { return f32_to_f16(high) << 16 | f32_to_f16(low); });
    add("cvt.rn.satfinite.e4m3x2", ".f32",
        [](float high, float low) { return static_cast<uint16_t>(f32_to_e4m3(high) << 8 | f32_to_e4m3(low)); });
    add("cvt.rni.s32", ".f32", [](float a) { return truncate<int32_t>(std::nearbyint(a)); });
    add("cvt.pack.sat.s8", ".s32.b32", [](int32_t high, int32_t low, uint32_t rest) {
      const auto byte = [](int32_t value) { return static_cast<uint32_t>(std::clamp(value, -128, 127)) & 0xff; };
      return rest << 16 | byte(high) << 8 | byte(low);
    });
    add("fma.rn", ".f16x2",
        [](uint32_t a, uint32_t b, uint32_t c) { return fma_pairs(a, b, c, f16_to_f32, f32_to_f16); });
    add("fma.rn", ".bf16x2",
        [](uint32_t a, uint32_t b, uint32_t c) { return fma_pairs(a, b, c, bf16_to_f32, f32_to_bf16); });
    add("cvt.rn.bf16x2", ".f32", [](float high, float low) { return f32_to_bf16(high) << 16 | f32_to_bf16(low); });
  }

  void add_moves() {
    auto move = [](uint64_t a) { return a; };
    for (const char *t : {".b16", ".b32", ".b64", ".u16", ".u32", ".u64", ".s16", ".s32", ".s64", ".f32", ".f64"}) {
      add("mov", t, move);
      add("selp", t, [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
    }
    add("mov", ".pred", move);
    // No load or store takes a generic address, so one is only ever converted back.
    for (const char *t : {".global.u64", ".shared.u64"}) {
      add("cvta", t, move);
      add("cvta.to", t, move);
    }
    add("mov", ".b32", [](uint16_t low, uint32_t high) { return high << 16 | low; }, "r{rr}");
    add("mov", ".b64", [](uint32_t low, uint64_t high) { return high << 32 | low; }, "r{rr}");
    forms_["mov.b32 {rr}r"] = {.kind = Kind::unpack, .element_bytes = 2, .elements = 2};
    forms_["mov.b64 {rr}r"] = {.kind = Kind::unpack, .element_bytes = 4, .elements = 2};
  }

  void add_predicates() {
    add("and", ".pred", [](bool a, bool b) { return a && b; });
    add("or", ".pred", [](bool a, bool b) { return a || b; });
    add("xor", ".pred", [](bool a, bool b) { return a != b; });
    add("not", ".pred", [](bool a) { return !a; });
  }

  void add_access(const std::string &opcode, Space space, Access access) {
    bool store = access == Access::write;
    for (std::string_view type :
         {"b8", "u8", "s8", "b16", "u16", "s16", "b32", "u32", "s32", "f32", "b64", "u64", "s64", "f64"}) {
      unsigned bytes = std::stoi(std::string(type.substr(1))) / 8;
      for (unsigned elements = 1; elements <= 4 && elements * bytes <= 16; elements *= 2) {
        std::string spelling = opcode, values = "r";
        if (elements > 1) {
          spelling += ".v" + std::to_string(elements);
          values = std::string("{").append(elements, 'r').append("}");
        }
        spelling.append(".").append(type).append(store ? " [r]" : " ").append(values).append(store ? "" : "[r]");
        forms_[spelling] = {store ? Kind::store : Kind::load, nullptr, space, access, bytes, elements, type[0] == 's'};
      }
    }
  }

  void add_memory() {
    for (const std::string hint : {"", ".L1::no_allocate"}) {
      add_access("ld.global" + hint, Space::global, Access::read);
      add_access("ld.global.nc" + hint, Space::global, Access::read_nc);
      add_access("st.global" + hint, Space::global, Access::write);
    }
    add_access("ld.shared", Space::shared, Access::read);
    add_access("st.shared", Space::shared, Access::write);
    add_access("ld.param", Space::param, Access::read);
    forms_["prefetch.global.L2 [r]"].kind = Kind::prefetch;
  }

  void add_control() {
    for (const char *spelling : {"bra label", "bra.uni label", "ret ", "exit "}) forms_[spelling].kind = Kind::branch;
    for (const char *spelling : {"bar.sync r", "barrier.sync r", "barrier.sync.aligned r"}) {
      forms_[spelling].kind = Kind::barrier;
    }
    for (const char *spelling : {"bar.red.or.pred rrr", "barrier.red.or.pred rrr", "barrier.red.or.aligned.pred rrr"}) {
      forms_[spelling].kind = Kind::barrier_or;
    }
    forms_["griddepcontrol.wait "].kind = Kind::wait_for_earlier;
    forms_["griddepcontrol.launch_dependents "].kind = Kind::release_later;
    forms_["shfl.sync.bfly.b32 rrrrr"].kind = Kind::shuffle;
    forms_["vote.sync.any.pred rrr"].kind = Kind::vote;
  }

  std::unordered_map<std::string, Form> forms_;
};

}  // namespace

const Form *find_form(const std::string &spelling) {
  static const Forms forms;
  return forms.find(spelling);
}

}  // namespace stand_in

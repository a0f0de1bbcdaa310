#include "tools/verify/array.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "tools/os/clock.h"

namespace normkiln::verify {
namespace {

struct Format {
  int fraction_bits, bias;
};

Format format_of(normkiln_dtype dtype) {
  if (dtype == NORMKILN_F8E4M3) return {3, 7};
  if (dtype == NORMKILN_F16) return {10, 15};
  if (dtype == NORMKILN_BF16) return {7, 127};
  return dtype == NORMKILN_F32 ? Format{23, 127} : Format{52, 1023};
}

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

// Subnormals share the exponent of the least normal number.
int exponent_in(const Format &format, double value) {
  return std::max(static_cast<int>((std::bit_cast<uint64_t>(value) >> 52) & 0x7ff) - 1023, 1 - format.bias);
}

int infinity_of(const Format &format) { return ((2 * format.bias) + 1) << format.fraction_bits; }

// The bits of a finite value, without its sign.
int magnitude_bits(const Format &format, double value) {
  const int exponent = exponent_in(format, value);
  // Adding 2^52 rounds to a whole number, which the low bits then hold.
  const double rounded = (std::abs(value) * power_of_two(format.fraction_bits - exponent)) + 0x1p52;
  const auto units = static_cast<int>(std::bit_cast<uint64_t>(rounded));
  return ((exponent + format.bias - 1) << format.fraction_bits) + units;
}

double magnitude_of(const Format &format, int bits) {
  const int field = std::max(bits >> format.fraction_bits, 1);
  return (bits - ((field - 1) << format.fraction_bits)) * power_of_two(field - format.bias - format.fraction_bits);
}

uint8_t encode_8(double value, normkiln_dtype dtype) {
  if (dtype == NORMKILN_BOOL) return value > 0 ? 1 : 0;
  if (dtype == NORMKILN_E8M0) {
    int exponent = 0;
    if (!(value >= 0 && value <= 0x1p127)) return 255;
    return std::frexp(std::max(value, 0x1p-127), &exponent) == 0.5 ? exponent + 126 : exponent + 127;
  }
  if (std::isnan(value)) return dtype == NORMKILN_I8 ? 0 : 0x7f;
  if (dtype == NORMKILN_I8) return static_cast<int>(std::rint(std::clamp(value, -128.0, 127.0)));
  return (std::signbit(value) ? 0x80 : 0) | magnitude_bits(format_of(dtype), std::min(std::abs(value), 448.0));
}

double decode_8(uint8_t bits, normkiln_dtype dtype) {
  if (dtype == NORMKILN_I8) return static_cast<int8_t>(bits);
  if (dtype == NORMKILN_BOOL) return bits != 0 ? 1 : 0;
  if (dtype == NORMKILN_E8M0) return bits == 255 ? NAN : power_of_two(bits - 127);
  return (bits & 0x7f) == 0x7f ? NAN
                               : std::copysign(magnitude_of(format_of(dtype), bits & 0x7f), static_cast<int8_t>(bits));
}

// A loop over a tensor of gigabytes outlasts a deadline. The divisor is a prime, so that every stride meets it.
void may_stop_at(int64_t index) {
  if (static_cast<uint64_t>(index + 1) % 65521 == 0) os::may_stop();
}

// Mapping small arrays would take a third of a check's time, so the last ones that were freed are used again.
constexpr size_t kMostSpareBytes = 1 << 20;
thread_local std::array<std::span<std::byte>, 64> spare_mappings;
thread_local size_t next_to_replace = 0;

// Between two guard pages.
std::span<std::byte> take_mapping(size_t usable, size_t page) {
  const size_t bytes = usable + (2 * page);
  for (std::span<std::byte> &spare : spare_mappings) {
    if (spare.size() == bytes) return std::exchange(spare, {});
  }
  auto *memory = static_cast<std::byte *>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED || mprotect(memory + page, usable, PROT_READ | PROT_WRITE) != 0) return {};
  return {memory, bytes};
}

void release_mapping(std::span<std::byte> mapping) {
  if (mapping.size() <= kMostSpareBytes) {
    auto *const empty = std::ranges::find(spare_mappings, size_t{0}, &std::span<std::byte>::size);
    std::swap(mapping,
              empty != spare_mappings.end() ? *empty : spare_mappings[next_to_replace++ % spare_mappings.size()]);
  }
  if (!mapping.empty()) munmap(mapping.data(), mapping.size());
}

}  // namespace

uint16_t encode_16(double value, normkiln_dtype dtype) {
  const Format format = format_of(dtype);
  if (std::isnan(value)) return 0x7fff;
  const int sign = int{std::signbit(value)} << 15, exponent = exponent_in(format, value);
  if (exponent > format.bias) return sign | infinity_of(format);
  return sign | magnitude_bits(format, value);
}

double decode_16(uint16_t bits, normkiln_dtype dtype) {
  const Format format = format_of(dtype);
  const int magnitude = bits & 0x7fff;
  if (magnitude > infinity_of(format)) return NAN;
  const double value = magnitude == infinity_of(format) ? INFINITY : magnitude_of(format, magnitude);
  return std::copysign(value, static_cast<int16_t>(bits));
}

double round_to(double value, normkiln_dtype dtype) {
  if (size_of(dtype) == 1) return decode_8(encode_8(value, dtype), dtype);
  if (size_of(dtype) == 2) return decode_16(encode_16(value, dtype), dtype);
  return dtype == NORMKILN_F32 ? static_cast<float>(value) : value;
}

double rounding_error(double value, normkiln_dtype dtype) {
  if (dtype == NORMKILN_I8) return 0.5;
  if (dtype == NORMKILN_E8M0) return value / 2;
  const Format format = format_of(dtype);
  return power_of_two(std::max(exponent_in(format, value) - format.fraction_bits - 1, -1022));
}

// It delegates, so that the destructor runs if it is stopped.
Array::Array(normkiln_dtype dtype, int64_t size, Placement placement) : Array() {
  dtype_ = dtype;
  size_ = size;
  const size_t page = sysconf(_SC_PAGESIZE), bytes = size * size_of(dtype);
  const size_t lead = placement == Placement::kOneElementIn   ? size_of(dtype)
                      : placement == Placement::kAsFromMalloc ? 16
                                                              : 0;
  const size_t usable = std::max<size_t>((lead + bytes + page - 1) / page, 1) * page;
  mapping_ = take_mapping(usable, page);
  if (mapping_.empty()) throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes");
  data_ = &mapping_[page + (placement == Placement::kEndsAtGuard ? usable - bytes : lead)];
  constexpr size_t kPiece = 16 << 20;
  for (size_t start = 0; start < bytes; start += kPiece) {
    os::may_stop();
    std::memset(data_ + start, 0xff, std::min(kPiece, bytes - start));
  }
}

Array::~Array() {
  if (!mapping_.empty()) release_mapping(mapping_);
}

void Array::swap(Array &other) noexcept {
  std::swap(dtype_, other.dtype_);
  std::swap(size_, other.size_);
  std::swap(data_, other.data_);
  std::swap(mapping_, other.mapping_);
}

// Each 16-bit dtype is named, so that its format is a constant.
[[gnu::flatten]] double Array::operator[](int64_t index) const {
  may_stop_at(index);
  if (dtype_ == NORMKILN_F32) return reinterpret_cast<const float *>(data_)[index];
  if (dtype_ == NORMKILN_F64) return reinterpret_cast<const double *>(data_)[index];
  if (dtype_ == NORMKILN_F16) return decode_16(reinterpret_cast<const uint16_t *>(data_)[index], NORMKILN_F16);
  if (dtype_ == NORMKILN_BF16) return decode_16(reinterpret_cast<const uint16_t *>(data_)[index], NORMKILN_BF16);
  return decode_8(static_cast<uint8_t>(data_[index]), dtype_);
}

[[gnu::flatten]] void Array::set(int64_t index, double value) {
  may_stop_at(index);
  if (dtype_ == NORMKILN_F32) {
    reinterpret_cast<float *>(data_)[index] = static_cast<float>(value);
  } else if (dtype_ == NORMKILN_F64) {
    reinterpret_cast<double *>(data_)[index] = value;
  } else if (dtype_ == NORMKILN_F16) {
    reinterpret_cast<uint16_t *>(data_)[index] = encode_16(value, NORMKILN_F16);
  } else if (dtype_ == NORMKILN_BF16) {
    reinterpret_cast<uint16_t *>(data_)[index] = encode_16(value, NORMKILN_BF16);
  } else {
    data_[index] = std::byte{encode_8(value, dtype_)};
  }
}

void Array::fill(double value) {
  for (int64_t i = 0; i < size_; i++) set(i, value);
}

bool Array::same_bits(const Array &other) const {
  if (dtype_ != other.dtype_ || size_ != other.size_) return false;
  if (size_ == 0 || std::memcmp(data_, other.data_, bytes().size()) == 0) return true;
  for (int64_t i = 0; i < size_; i++) {
    const double a = (*this)[i], b = other[i];
    if (std::bit_cast<uint64_t>(a) != std::bit_cast<uint64_t>(b) && !(std::isnan(a) && std::isnan(b))) return false;
  }
  return true;
}

}  // namespace normkiln::verify

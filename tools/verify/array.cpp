#include "tools/verify/array.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "tools/os/clock.h"

namespace normkiln::verify {
namespace {

struct Format {
  int fraction_bits, bias;
};

Format format_of(normkiln_dtype dtype) {
  if (dtype == NORMKILN_F8E4M3) return {3, 7};
  static constexpr std::array<Format, 4> kFormats{{{23, 127}, {10, 15}, {7, 127}, {52, 1023}}};
  return kFormats.at(dtype - 1);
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
  if (std::isnan(value)) return dtype == NORMKILN_I8 ? 0 : 0x7f;
  if (dtype == NORMKILN_I8) return static_cast<int>(std::rint(std::clamp(value, -128.0, 127.0)));
  return (std::signbit(value) ? 0x80 : 0) | magnitude_bits(format_of(dtype), std::min(std::abs(value), 448.0));
}

double decode_8(uint8_t bits, normkiln_dtype dtype) {
  if (dtype == NORMKILN_I8) return static_cast<int8_t>(bits);
  return (bits & 0x7f) == 0x7f ? NAN
                               : std::copysign(magnitude_of(format_of(dtype), bits & 0x7f), static_cast<int8_t>(bits));
}

// A loop over a tensor of gigabytes outlasts a deadline. The divisor is a prime, so that every stride meets it.
void may_stop_at(int64_t index) {
  if (static_cast<uint64_t>(index + 1) % 65521 == 0) os::may_stop();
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
  void *memory = mmap(nullptr, usable + (2 * page), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(static_cast<std::byte *>(memory) + page, usable, PROT_READ | PROT_WRITE) != 0) {
    throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes");
  }
  mapping_ = {static_cast<std::byte *>(memory), usable + (2 * page)};
  data_ = &mapping_[page + (placement == Placement::kEndsAtGuard ? usable - bytes : lead)];
  constexpr size_t kPiece = 16 << 20;
  for (size_t start = 0; start < bytes; start += kPiece) {
    os::may_stop();
    std::memset(data_ + start, 0xff, std::min(kPiece, bytes - start));
  }
}

Array::~Array() {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
}

void Array::swap(Array &other) noexcept {
  std::swap(dtype_, other.dtype_);
  std::swap(size_, other.size_);
  std::swap(data_, other.data_);
  std::swap(mapping_, other.mapping_);
}

double Array::operator[](int64_t index) const {
  may_stop_at(index);
  if (dtype_ == NORMKILN_F32) return reinterpret_cast<const float *>(data_)[index];
  if (dtype_ == NORMKILN_F64) return reinterpret_cast<const double *>(data_)[index];
  if (size_of(dtype_) == 1) return decode_8(static_cast<uint8_t>(data_[index]), dtype_);
  return decode_16(reinterpret_cast<const uint16_t *>(data_)[index], dtype_);
}

void Array::set(int64_t index, double value) {
  may_stop_at(index);
  if (dtype_ == NORMKILN_F32) {
    reinterpret_cast<float *>(data_)[index] = static_cast<float>(value);
  } else if (dtype_ == NORMKILN_F64) {
    reinterpret_cast<double *>(data_)[index] = value;
  } else if (size_of(dtype_) == 1) {
    data_[index] = std::byte{encode_8(value, dtype_)};
  } else {
    reinterpret_cast<uint16_t *>(data_)[index] = encode_16(value, dtype_);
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

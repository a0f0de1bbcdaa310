// Elements of any dtype between two unreadable pages, so that an access out of bounds crashes.
#pragma once

#include <cstddef>
#include <span>

#include "runtime/abi/kernel.h"

namespace normkiln::verify {

using namespace normkiln::internal;

// Written apart from the kernels' conversions, so that each checks the other. encode_16() rounds to nearest even.
uint16_t encode_16(double value, normkiln_dtype dtype);
double decode_16(uint16_t bits, normkiln_dtype dtype);

// The value that an array of the dtype holds after set(). i8 and f8e4m3 saturate, and i8 has 0 for NaN.
double round_to(double value, normkiln_dtype dtype);

// The most that rounding to the dtype can change a value of this size.
double rounding_error(double value, normkiln_dtype dtype);

// qemu-x86_64 7.2 reads 16 bytes for a scalar fused multiply-add, so what has to run there starts at the guard.
// malloc puts a large block 16 bytes into a page.
enum class Placement { kEndsAtGuard, kStartsAtGuard, kOneElementIn, kAsFromMalloc };

class Array {
 public:
  Array() = default;  // absent
  // Every element starts as NaN, or in i8 as -1.
  Array(normkiln_dtype dtype, int64_t size, Placement placement = Placement::kEndsAtGuard);
  Array(Array &&other) noexcept { swap(other); }
  Array &operator=(Array &&other) noexcept {
    swap(other);
    return *this;
  }
  ~Array();

  explicit operator bool() const { return dtype_ != 0; }
  normkiln_dtype dtype() const { return dtype_; }
  int64_t size() const { return size_; }
  std::byte *data(int64_t index = 0) const { return index == 0 ? data_ : data_ + (index * size_of(dtype_)); }
  std::span<std::byte> bytes() const { return {data_, data(size_)}; }

  double operator[](int64_t index) const;
  void set(int64_t index, double value);
  void fill(double value);

  // Equal bits, except that any NaN equals any other.
  bool same_bits(const Array &other) const;

 private:
  void swap(Array &other) noexcept;

  normkiln_dtype dtype_{};
  int64_t size_ = 0;
  std::byte *data_ = nullptr;
  std::span<std::byte> mapping_;
};

}  // namespace normkiln::verify

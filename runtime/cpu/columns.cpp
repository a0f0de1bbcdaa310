#include "runtime/cpu/columns.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace normkiln::internal {
namespace {

// A fixed inner count, which compilers turn into vector stores at any level of optimisation.
template <typename T>
void fill_groups(std::byte *memory, int64_t slots, T value) {
  for (int64_t i = 0; i < slots; i += kLargestGroup)
    std::fill_n(reinterpret_cast<T *>(memory) + i, kLargestGroup, value);
}

template <typename T>
void add_groups(const std::byte *__restrict from, std::byte *__restrict to, int64_t slots) {
  for (int64_t i = 0; i < slots; i += kLargestGroup) {
    T *sums = reinterpret_cast<T *>(to) + i;
    std::transform(sums, sums + kLargestGroup, reinterpret_cast<const T *>(from) + i, sums, std::plus());
  }
}

}  // namespace

void Columns::run(Support kind, const void *from, void *to, int64_t count) const {
  KernelArguments arguments;
  arguments.x = from;
  arguments.out = to;
  arguments.width = static_cast<int32_t>(count);
  support_[static_cast<int>(kind)](&arguments);
}

const void *Columns::convert(const Matrix &parameter, int if_absent, std::byte *scratch) const {
  if (!parameter.present()) {
    if (dtype_ == NORMKILN_F64) {
      fill_groups(scratch, slots(), static_cast<double>(if_absent));
    } else {
      fill_groups(scratch, slots(), static_cast<float>(if_absent));
    }
    return scratch;
  }
  const std::byte *dense = parameter.data;
  if (!parameter.dense_rows) {
    parameter.gather(0, 1, scratch + bytes());
    dense = scratch + bytes();
  }
  if (paired_) {
    const Support kind = parameter.dtype == NORMKILN_F32 ? Support::kF32ToPaired : Support::kBf16ToPaired;
    run(kind, dense, scratch, whole());
    if (whole() < width_) {
      run(kind, dense + ((width_ - group_) * parameter.element_size), scratch + (whole() * sizeof(float)), group_);
    }
    return scratch;
  }
  if (parameter.dtype == dtype_) return dense;
  run(parameter.dtype == NORMKILN_F16 ? Support::kF16ToF32 : Support::kBf16ToF32, dense, scratch, width_);
  return scratch;
}

void Columns::finish(std::byte *sums, const Matrix &gradient, std::byte *scratch) const {
  std::byte *dense = gradient.dense_rows ? gradient.data : scratch;
  const int64_t size = size_of(dtype_), ragged = width_ - whole();
  std::byte *tail = sums + (whole() * size);
  if (paired_) {
    const Support kind = gradient.dtype == NORMKILN_F32 ? Support::kPairedToF32 : Support::kPairedToBf16;
    if (ragged > 0) run(kind, tail, dense + ((width_ - group_) * gradient.element_size), group_);
    run(kind, sums, dense, whole());
  } else {
    if (ragged > 0) std::memmove(tail, tail + ((group_ - ragged) * size), ragged * size);
    if (gradient.dtype == dtype_) {
      std::memcpy(dense, sums, width_ * size);
    } else {
      run(gradient.dtype == NORMKILN_F16 ? Support::kF32ToF16 : Support::kF32ToBf16, sums, dense, width_);
    }
  }
  if (!gradient.dense_rows) gradient.scatter(0, 1, dense);
}

void Columns::add(const std::byte *from, std::byte *to) const {
  (dtype_ == NORMKILN_F32 ? add_groups<float> : add_groups<double>)(from, to, slots());
}

void Columns::add_to_totals(const std::byte *sums, double *totals) const {
  if (dtype_ == NORMKILN_F32) {
    run(Support::kAddToTotals, sums, totals, slots());
  } else {
    add(sums, reinterpret_cast<std::byte *>(totals));
  }
}

void Columns::round_totals(const double *totals, std::byte *sums) const {
  if (dtype_ == NORMKILN_F32) {
    std::transform(totals, totals + slots(), reinterpret_cast<float *>(sums),
                   [](double t) { return static_cast<float>(t); });
  } else {
    std::memcpy(sums, totals, bytes());
  }
}

}  // namespace normkiln::internal

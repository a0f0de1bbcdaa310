// A caller's tensor, seen as rows of columns.
#pragma once

#include <cstddef>

#include "runtime/abi/kernel.h"

namespace normkiln::internal {

// Addresses; the end is excluded.
struct Span {
  uintptr_t begin, end;

  bool meets(const Span &other) const { return begin < other.end && other.begin < end; }
};

struct Matrix {
  const char *name;
  std::byte *data;
  normkiln_dtype dtype;  // 0: absent, and nothing else is set
  int rank;
  const int64_t *shape;
  const int64_t *strides;  // null if dense
  int row_rank;            // the leading dimensions, which count the rows
  int element_size;
  bool dense_rows;  // each row's elements are adjacent and in order
  int64_t rows, width;
  int64_t run;            // rows are evenly spaced within runs of this many
  int64_t row_stride;     // that spacing, in elements
  int64_t column_stride;  // 0 unless the columns are evenly spaced
  int64_t first, last;    // the bytes that it spans, relative to `data`; last is excluded

  bool present() const { return dtype != 0; }
  bool contiguous() const { return dense_rows && run == rows && (rows == 1 || row_stride == width); }
  Span span() const { return {reinterpret_cast<uintptr_t>(data) + first, reinterpret_cast<uintptr_t>(data) + last}; }
  bool channels_first() const {
    return row_stride == 1 && run >= kLeastPixelsPerStep && !dense_rows && column_stride != 0 &&
           column_stride == static_cast<int32_t>(column_stride);
  }
  // Calling a kernel for so few elements costs more than copying them.
  bool has_short_runs() const {
    return dense_rows && width > 1 && row_stride != 0 && run < rows && run * width <= 1024;
  }
  int64_t rows_left_in_run(int64_t row) const { return row < run ? run - row : run - (row % run); }
  std::byte *row_address(int64_t row) const {
    return data + ((row < run ? row * row_stride : offset(0, row_rank, row)) * element_size);
  }

  // In elements, of the index'th position in the dimensions from `begin` to `end`. Needs strides.
  [[gnu::noinline]] int64_t offset(int begin, int end, int64_t index) const;

  // Rows that a stride of 0 repeats are one distinct row. These give their number, the distinct row that a row is, and
  // the row that is the nth repeat of a distinct one.
  int64_t distinct_rows() const;
  int64_t distinct_row(int64_t row) const;
  int64_t repeat_of(int64_t distinct, int64_t nth) const;
  bool repeats_along(int dimension) const { return strides != nullptr && strides[dimension] == 0; }

  // Works out the members from dense_rows on, for a tensor with strides. False if its span overflows.
  [[gnu::noinline]] bool follow_strides();

  // Between `count` rows and a dense copy of them. They lie in one run, unless they are dense and have several columns.
  [[gnu::noinline]] void copy(int64_t row, int64_t count, std::byte *dense, bool gathers) const;
};

}  // namespace normkiln::internal

#include "runtime/call/matrix.h"

#include <algorithm>
#include <cstring>

namespace normkiln::internal {
namespace {

struct Run {
  int64_t length = 1;
  int64_t stride = 1;
  int outer = 0;  // the dimensions before it
};

// The evenly spaced positions at the inner end of some dimensions.
Run innermost_run(const Matrix &matrix, int begin, int end) {
  Run run;
  for (int d = end - 1; d >= begin; d--) {
    if (matrix.shape[d] == 1) continue;
    if (run.length == 1) {
      run.stride = matrix.strides[d];
    } else if (matrix.strides[d] != run.stride * run.length) {
      run.outer = d + 1;
      break;
    }
    run.length *= matrix.shape[d];
  }
  return run;
}

// Works through the rows a tile of columns at a time, so that a transposed tensor uses all of each cache line.
template <int kSize>
void copy_rows(const Matrix &matrix, int64_t first_row, int64_t count, std::byte *dense, bool gathers) {
  constexpr int64_t kTile = 16;
  const Run run = matrix.dense_rows ? Run{1, 1} : innermost_run(matrix, matrix.row_rank, matrix.rank);
  const int64_t row_bytes = matrix.row_stride * kSize, width = matrix.width;
  for (int64_t start = 0; start < width; start += run.length) {
    std::byte *base = matrix.row_address(first_row);
    if (start > 0) base += matrix.offset(matrix.row_rank, matrix.rank, start) * kSize;
    for (int64_t tile = 0; tile < run.length; tile += kTile) {
      const int64_t tile_end = std::min(tile + kTile, run.length);
      for (int64_t row = 0; row < count; row++) {
        for (int64_t i = tile; i < tile_end; i++) {
          std::byte *there = base + (row * row_bytes) + (i * run.stride * kSize);
          std::byte *here = dense + (((row * width) + start + i) * kSize);
          std::memcpy(gathers ? here : there, gathers ? there : here, kSize);
        }
      }
    }
  }
}

// For dense rows. Runs are evenly spaced too, as far as the dimensions before them allow.
void copy_runs(const Matrix &m, int64_t row, int64_t count, std::byte *dense, bool gathers) {
  const Run runs = innermost_run(m, 0, innermost_run(m, 0, m.row_rank).outer);
  const int64_t row_bytes = m.width * m.element_size, stride_bytes = m.row_stride * m.element_size;
  const int64_t together = m.row_stride == m.width ? m.run : 1;
  for (const int64_t end = row + count; row < end;) {
    int64_t in_run = row % m.run;
    std::byte *run = m.row_address(row - in_run);
    for (int64_t left = runs.length - (row / m.run % runs.length); left > 0 && row < end; left--, in_run = 0) {
      for (int64_t rows = 0; in_run < m.run && row < end; in_run += rows, row += rows, dense += rows * row_bytes) {
        rows = std::min({together, m.run - in_run, end - row});
        std::byte *there = run + (in_run * stride_bytes);
        std::memcpy(gathers ? dense : there, gathers ? there : dense, rows * row_bytes);
      }
      run += runs.stride * m.element_size;
    }
  }
}

}  // namespace

int64_t Matrix::offset(int begin, int end, int64_t index) const {
  int64_t sum = 0;
  for (int d = end - 1; d >= begin; d--) {
    sum += index % shape[d] * strides[d];
    index /= shape[d];
  }
  return sum;
}

int64_t Matrix::distinct_rows() const { return distinct_row(rows - 1) + 1; }

int64_t Matrix::distinct_row(int64_t row) const {
  int64_t distinct = 0;
  for (int64_t d = row_rank - 1, step = 1; d >= 0; row /= shape[d--]) {
    if (repeats_along(d)) continue;
    distinct += row % shape[d] * step;
    step *= shape[d];
  }
  return distinct;
}

int64_t Matrix::repeat_of(int64_t distinct, int64_t nth) const {
  int64_t row = 0;
  for (int64_t d = row_rank - 1, step = 1; d >= 0; step *= shape[d--]) {
    int64_t &index = repeats_along(d) ? nth : distinct;
    row += index % shape[d] * step;
    index /= shape[d];
  }
  return row;
}

bool Matrix::follow_strides() {
  constexpr int64_t kFarthest = int64_t{1} << 55;  // so that no sum over the dimensions overflows
  first = 0;
  last = element_size;
  for (int d = 0; d < rank; d++) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(strides[d], (shape[d] - 1) * element_size, &reach)) return false;
    if (reach > kFarthest || reach < -kFarthest) return false;
    (reach < 0 ? first : last) += reach;
  }
  const Run columns = innermost_run(*this, row_rank, rank), row_run = innermost_run(*this, 0, row_rank);
  dense_rows = columns.length == width && columns.stride == 1;
  column_stride = columns.length == width ? columns.stride : 0;
  run = row_run.length;
  row_stride = run == 1 ? width : row_run.stride;
  return true;
}

void Matrix::copy(int64_t row, int64_t count, std::byte *dense, bool gathers) const {
  if (dense_rows && width > 1) return copy_runs(*this, row, count, dense, gathers);
  if (element_size == 1) copy_rows<1>(*this, row, count, dense, gathers);
  if (element_size == 2) copy_rows<2>(*this, row, count, dense, gathers);
  if (element_size == 4) copy_rows<4>(*this, row, count, dense, gathers);
  if (element_size == 8) copy_rows<8>(*this, row, count, dense, gathers);
}

}  // namespace normkiln::internal

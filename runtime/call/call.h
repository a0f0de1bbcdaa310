// A call whose arguments have been checked.
#pragma once

#include "runtime/call/matrix.h"

namespace normkiln::internal {

struct Call {
  const Signature *signature;
  TensorSet present;
  TensorSet irregular;  // those that are not contiguous
  normkiln_context context;
  std::array<double, kMostScalars> scalars;
  std::array<Matrix, kMostTensors> tensors;  // a column has one row, and a row's values one column

  const Matrix &first() const { return tensors[0]; }
  Form form(bool channels_first = false) const {
    return {signature->op, !(present & signature->extras).empty(), channels_first};
  }

  // The row inputs of a backward that the forward has to compute first.
  TensorSet lacking() const { return (signature->rows & signature->inputs) - present; }

  // Whether a kernel that runs across pixels can reach every element tensor.
  bool is_channels_first() const {
    for (const int i : present & signature->elements) {
      if (!tensors[i].channels_first()) return false;
    }
    return true;
  }
};

// Whether a tensor has the shape of its kind beside x, whose first `row_rank` dimensions count `rows`.
template <typename Tensor>
bool fits(Kind kind, const Tensor &t, const Tensor &x, int row_rank, int64_t rows) {
  if (kind == Kind::kRow && t.rank == 1 && t.shape[0] == rows) return true;
  const int first = kind == Kind::kColumn ? row_rank : 0;
  if (kind == Kind::kRow ? t.rank < row_rank || t.rank > x.rank : t.rank != x.rank - first) return false;
  for (int d = 0; d < t.rank; d++) {
    if (t.shape[d] != (kind == Kind::kRow && d >= row_rank ? 1 : x.shape[first + d])) return false;
  }
  return true;
}

// Points `args` at a struct of this release's size: the caller's own, or `resized`.
normkiln_status read_struct(const void *&args, void *resized, size_t size);

// Checks dtypes, shapes and the context, and looks at no data pointer. `args` has this release's size.
normkiln_status describe(const Signature &signature, const void *args, const normkiln_context *context, Call &call);

// Checks for null, misaligned and overlapping memory. The call will use the first `workspace_bytes` of its workspace.
normkiln_status check_memory(const Call &call, size_t workspace_bytes);

}  // namespace normkiln::internal

// A call whose arguments have been checked.
#pragma once

#include "runtime/call/matrix.h"

namespace normkiln::internal {

struct Call {
  const Signature *signature;
  int lead;           // the element that gives the call its shape and dtype
  TensorSet present;  // those that are given and that kernels use
  TensorSet lacking;  // the row inputs of a norm's backward that the forward has to compute first
  TensorSet
      broadcast;  // columns that differ along some leading dimensions, and rows' values that are shared along some
  bool accumulates;
  normkiln_context context;
  std::array<double, kMostScalars> scalars;
  std::array<Matrix, kMostTensors> tensors;  // a row's values have one column
  std::array<uint64_t, kMostTensors>
      differs;  // for those that may broadcast, a bit for each such dimension of the lead

  // Consecutive rows that have the same columns are a group. Only a Regrouped call has several.
  int64_t groups = 1;
  bool groups_interleave = false;  // in the order that the caller has

  const Matrix &first() const { return tensors[lead]; }
  int64_t group_rows() const { return first().rows / groups; }
  TensorSet used() const { return tensors_in_kernel(*signature, first().dtype, form()); }
  bool has_no_gradient() const {
    return signature->pass == Pass::kBackward && (present & signature->gradients).empty();
  }
  TensorSet shared_row_outputs() const { return broadcast & signature->rows & signature->written; }
  Form form(bool channels_first = false) const {
    return {signature->op, !(present & signature->extras).empty(), channels_first};
  }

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

inline bool is_given(const Operand &operand, const void *args) {
  return operand.offset != 0 &&
         (read_field(args, operand.offset).dtype != 0 || read_field(args, operand.offset).data != nullptr);
}

// The first tensor, unless a backward does without it and has another element of the op's dtype.
inline int find_lead(const Signature &signature, const void *args) {
  if (signature.tensors[0].used_in == kEveryDtype && !signature.spared.has(0)) return 0;
  for (const int i : signature.elements) {
    if (signature.tensors[i].dtype == DtypeRule::kOp && is_given(signature.tensors[i], args)) return i;
  }
  return 0;
}

normkiln_status check_struct_size(const void *args, size_t size);

// Checks dtypes, shapes and the context, and looks at no data pointer. `args` has the signature's size.
normkiln_status describe(const Signature &signature, const void *args, const normkiln_context *context, Call &call);

// Checks for null, misaligned and overlapping memory. The call will use the first `workspace_bytes` of its workspace.
normkiln_status check_memory(const Call &call, size_t workspace_bytes);

}  // namespace normkiln::internal

// A described call, with each tensor as a matrix, for any layout and device.
#pragma once

#include "runtime/call/description.h"
#include "runtime/call/matrix.h"

namespace normkiln::internal {

struct Call : Description {
  // Fills in the members below, from a description without a fault.
  normkiln_status lay_out();

  TensorSet lacking;  // the row inputs of a norm's backward that the forward has to compute first
  normkiln_context context;
  std::array<double, kMostScalars> scalars;
  std::array<Matrix, kMostTensors> tensors;  // a row's values have one column

  // Consecutive rows that have the same columns are a group. Only a Regrouped call has several.
  int64_t groups;
  bool groups_interleave;  // in the order that the caller has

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

}  // namespace normkiln::internal

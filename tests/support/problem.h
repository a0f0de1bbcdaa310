// A problem whose tensors and structs tests can name.
#pragma once

#include "tools/verify/problem.h"

namespace normkiln::tests {

// The references stay good in a move, since the map hands over its nodes.
struct Problem : verify::Problem {
  using verify::Problem::Problem;
  using Array = verify::Array;

  normkiln_forward_args forward_args() const {
    return internal::read_field<normkiln_forward_args>(arguments(internal::Pass::kForward).data(), 0);
  }
  normkiln_backward_args backward_args() const {
    return internal::read_field<normkiln_backward_args>(arguments(internal::Pass::kBackward).data(), 0);
  }

  Array &x = tensors["x"], &residual = tensors["residual"], &weight = tensors["weight"], &bias = tensors["bias"];
  Array &y = tensors["y"], &sum = tensors["sum"], &mean = tensors["mean"], &rstd = tensors["rstd"];
  Array &dy = tensors["dy"], &dsum = tensors["dsum"];
  Array &dx = tensors["dx"], &dweight = tensors["dweight"], &dbias = tensors["dbias"];
};

}  // namespace normkiln::tests

// Derives an op's backward from its formula.
#pragma once

#include <set>

#include "generators/spec/op/op_file.h"

namespace normkiln::compiler {

// "" if it has one.
std::string why_no_backward(const OpFile &file);

struct DerivedBackward {
  // Its results are the gradients of the inputs that have one, in the file's order. An absent gradient adds nothing to
  // them, as long as the call has some gradient.
  Formula formula;
  std::set<std::string> read_for_elements;  // the operands that it needs if no row output has a gradient
};

DerivedBackward derive_backward(const OpFile &file, normkiln_dtype dtype);

}  // namespace normkiln::compiler

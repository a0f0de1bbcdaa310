// Derives an op's backward from its formula.
#pragma once

#include "generators/spec/op/op_file.h"

namespace normkiln::compiler {

// "" if it has one.
std::string why_no_backward(const OpFile &file);

// Its results are the gradients of the inputs that have one, in the file's order.
Formula derive_backward(const OpFile &file, normkiln_dtype dtype);

}  // namespace normkiln::compiler

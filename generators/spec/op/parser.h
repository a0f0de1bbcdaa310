// The language of formulas.
#pragma once

#include "generators/spec/op/op_file.h"

namespace normkiln::compiler {

class JsonPlace;

// The operators are add, sub, mul, div and neg.
const char *function_name(Fn fn);

// Whether a formula can call it.
bool is_function_name(const std::string &name);

// Whether it rounds to a finite value there. Any op may be compiled for f32.
constexpr bool fits_f32(double number) { return -0x1.ffffffp127 < number && number < 0x1.ffffffp127; }

// For a file whose inputs and outputs are known. The results are in the order of the outputs.
Formula parse_formula(const OpFile &file, const std::vector<JsonPlace> &lines, const JsonPlace &outputs);

}  // namespace normkiln::compiler

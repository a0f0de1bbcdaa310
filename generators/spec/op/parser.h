// The language of formulas.
#pragma once

#include "generators/spec/op/op_file.h"

namespace normkiln::compiler {

class JsonPlace;

// Whether it is kept for a function. The names of those from kLog on are not: op files had them for values first.
bool is_function_name(const std::string &name);

// Whether it rounds to a finite value there. Any op may be compiled for f32.
constexpr bool fits_f32(double number) { return -0x1.ffffffp127 < number && number < 0x1.ffffffp127; }

// For a file whose inputs and outputs are known. The results are in the order of the outputs.
std::pair<Formula, Neighbours> parse_formula(const OpFile &file, const std::vector<JsonPlace> &lines,
                                             const JsonPlace &outputs);

}  // namespace normkiln::compiler

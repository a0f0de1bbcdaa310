// Which names an op file may give. They become names in C, C++ and Python.
#pragma once

#include <string>

namespace normkiln::compiler {

constexpr bool starts_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
constexpr bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool continues_name(char c) { return starts_name(c) || is_decimal_digit(c); }

// In any of the three languages.
bool is_keyword(const std::string &name);

// Each says what to change, or gives "".
std::string problem_with_op_name(const std::string &name);
std::string problem_with_operand_name(const std::string &name);

}  // namespace normkiln::compiler

// What an op file says, checked. Reading one here does not make its op known.
#pragma once

#include <optional>

#include "generators/spec/formula.h"

namespace normkiln::compiler {

constexpr int kOpFormatVersion = 1;

// docs/ops.md lists these.
constexpr size_t kMaxOpTensors = kMostTensors / 2;  // a backward adds a gradient for each
constexpr size_t kMaxNameLength = 64, kMaxAboutLength = 4096;
constexpr size_t kMaxFormulaLines = 1024, kMaxLineLength = 32768;
constexpr int kMaxFormulaNesting = 200, kMaxOperations = 4096, kMaxRowFunctions = 4;

// An input or an output.
struct Declaration {
  std::string name;
  Kind kind;
  std::optional<normkiln_dtype> dtype = {};  // of an element that does not have the op's
  std::optional<double> if_absent = {};
  std::string gradient_name = "d" + name;

  bool input_has_gradient() const { return kind != Kind::kScalar && dtype != NORMKILN_I8; }
};

struct OpFile {
  std::string name, about;
  std::vector<Declaration> inputs, outputs;
  Formula formula;
  std::string text;  // as ASCII, without comments and spaces
  bool is_private = false, wants_backward = true;
};

OpFile parse_op_file(std::string_view text, const std::string &path, bool is_private = false);

// The JSON of Op::description(), and the op file in it.
std::string describe_op_file(const OpFile &file);
OpFile op_file_in(const std::string &description, const std::string &path);

}  // namespace normkiln::compiler

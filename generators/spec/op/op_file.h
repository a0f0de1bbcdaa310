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
constexpr int kMaxFormulaNesting = 200, kMaxOperations = 4096, kMaxRowFunctions = 4, kMaxNeighbourFunctions = 16;
constexpr int kLeastGroupSize = 16, kMaxGroupSize = 256;

constexpr bool is_group_size(double size) {
  return size >= kLeastGroupSize && size <= kMaxGroupSize && size == std::bit_floor(static_cast<unsigned>(size));
}

// An input or an output.
struct Declaration {
  std::string name;
  Kind kind;
  std::optional<normkiln_dtype> dtype = {};  // of an element that does not have the op's, or a group not in f32
  std::optional<double> if_absent = {};
  std::string gradient_name = "d" + name;
  bool is_either = false;  // declared so, or like an input that is
  int group_size = 0;      // if it declares one

  bool input_has_gradient() const {
    return kind != Kind::kScalar && dtype != NORMKILN_I8 && dtype != NORMKILN_BOOL && dtype != NORMKILN_E8M0;
  }
};

struct OpFile {
  std::string name, about;
  std::vector<Declaration> inputs, outputs;
  Formula formula;
  Neighbours neighbours;
  std::string text;  // as ASCII, without comments and spaces
  bool is_private = false;
  bool is_wide = false;  // what is "either" has f32 here, and otherwise the op's dtype
};

OpFile parse_op_file(std::string_view text, const std::string &path, bool is_private = false, bool is_wide = false);

// The JSON of Op::description(), and the op file in it.
std::string describe_op_file(const OpFile &file);
OpFile op_file_in(const std::string &description, const std::string &path);

}  // namespace normkiln::compiler

// Op files for tests.
#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "generators/spec/json_file.h"
#include "generators/spec/op.h"

namespace normkiln::tests {

// `inputs` and `outputs` are JSON without the braces.
struct OpText {
  std::vector<std::string> formula;
  std::string inputs = R"("x": "element", "r": "element", "weight": "column", "s": "row", "eps": "scalar")";
  std::string outputs = R"("y": "element")";
  std::string name = "mine";

  template <typename... Parts>
  void add_line(const Parts &...parts) {
    formula.push_back((std::ostringstream() << ... << parts).str());
  }

  std::string text() const {
    return R"({"version": 1, "name": ")" + name + R"(", "inputs": {)" + inputs + R"(}, "formula": )" +
           nlohmann::json(formula).dump() + R"(, "outputs": {)" + outputs + "}}";
  }

  const compiler::Op &read() const { return compiler::read_op_text(text(), "my_op.json"); }

  std::string error() const try {
    read();
    return "";
  } catch (const std::runtime_error &refusal) {
    return refusal.what();
  }
};

inline const compiler::Op &shipped_op(const std::string &name) {
  return compiler::read_op_file(SOURCE_DIR "/ops/" + name + ".json");
}

}  // namespace normkiln::tests

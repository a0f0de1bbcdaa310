// The text of a library's header: for each op file its C structs and functions, and a C++ function over each.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "generators/spec/op.h"

namespace normkiln::compiler {

constexpr std::string_view kHeaderMark = "/* Written by normkiln-gen. */\n";

struct HeaderOptions {
  std::string interface;       // the text of normkiln.h, to repeat. Without it, that is included
  std::string library_symbol;  // to draw into the link, if any
  bool with_cpp = true;
};

std::string header_text(const std::vector<const Op *> &ops, const HeaderOptions &options);

}  // namespace normkiln::compiler

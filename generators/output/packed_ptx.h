#pragma once

#include <string>

namespace normkiln::compiler {

// ASCII text, in the format that unpack_ptx() reads.
std::string pack_ptx(std::string_view text);

}  // namespace normkiln::compiler

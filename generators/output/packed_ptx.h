#pragma once

#include <string>

namespace normkiln::compiler {

// ASCII text, in the format that unpack() reads.
std::string pack_ptx(std::string_view ptx);

// The bytes that both end with.
size_t shared_end(std::string_view a, std::string_view b);

}  // namespace normkiln::compiler

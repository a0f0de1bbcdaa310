// Op files that nobody has seen.
#pragma once

#include <cstdint>
#include <string>

namespace normkiln::tests {

// The text of a valid op file, which depends on the name and the seed alone.
std::string random_op_file(const std::string &name, uint64_t seed);

}  // namespace normkiln::tests

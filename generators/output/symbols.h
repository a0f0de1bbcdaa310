// The names that a linker sees. It takes the first definition of a name that it finds, in whichever library, so each
// ends in a digest of what it stands for.
#pragma once

#include <filesystem>
#include <string>

#include "generators/spec/op.h"

namespace normkiln::compiler {

// Of the op's name, operands and formula. It follows the file's text, so that no change of the compiler renames the
// functions of a shared library, but leaves out `about` and spacing.
std::string digest_of(const Op &op);

// What users type, and give to dlsym. `op` is null for the norms.
std::string function_name(const Op *op, Pass pass);
// What the header turns the name of one of the op's functions into.
std::string function_symbol(const Op *op, const std::string &name);

// What a library calls `symbol`, given all that defines it.
std::string symbol_with_digest(const std::string &symbol, std::string_view contents);
std::string symbol_in_object(const std::string &symbol, const std::filesystem::path &object);

// Writes a copy of a kernel's object beside it, in which each symbol that it defines is symbol_in_object(). Gives it.
std::string copy_with_digests(const std::filesystem::path &object);

}  // namespace normkiln::compiler

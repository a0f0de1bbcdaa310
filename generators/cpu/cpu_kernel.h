// Takes one CPU kernel through Halide and LLVM.
#pragma once

#include <filesystem>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// Each writes STEM.o and, with `listings`, the Halide statement STEM.stmt and the assembly STEM.s.
void compile_kernel(const KernelSpec &spec, const std::string &symbol, const std::filesystem::path &stem,
                    bool listings);
void compile_support(Support kind, Target target, const std::string &symbol, const std::filesystem::path &stem,
                     bool listings);

}  // namespace normkiln::compiler

// Compiles a list of kernels into a static library.
#pragma once

#include <filesystem>
#include <vector>

#include "generators/kernel_spec.h"

namespace normkiln::compiler {

struct LibraryOptions {
  std::filesystem::path output;
  std::filesystem::path listings;  // a folder for each kernel's Halide statement and assembly, if not empty
  size_t jobs = 1;
};

// The output is replaced whole or not at all.
void write_library(const std::vector<KernelSpec> &kernels, const LibraryOptions &options);

}  // namespace normkiln::compiler

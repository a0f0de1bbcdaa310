// Keeps compiled kernels between builds. Any number of libraries and processes may use one folder at once.
#pragma once

#include <filesystem>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// Hashes of the machine code of this compiler that makes the kernels for CPUs, and those for CUDA. The build writes
// them.
extern const char *const kCpuBackEnd, *const kCudaBackEnd;

// All that shapes a kernel, beside the compiler. A small kernel has only its symbol.
struct Recipe {
  std::string symbol;
  bool is_for_cuda;
  std::string details = {};
};
Recipe recipe_of(const KernelSpec &kernel, const std::string &symbol);

class KernelCache {
 public:
  // An empty path keeps nothing.
  explicit KernelCache(std::filesystem::path folder);

  // Between the cache and `file`, which is the kernel or one of its listings. It is found only if it is whole, and was
  // made from the same recipe by the same back end, Halide and LLVM. A cache that cannot be written keeps nothing more.
  bool fetch(const Recipe &recipe, const std::filesystem::path &file) const;
  void keep(const Recipe &recipe, const std::filesystem::path &file) const;

  // Removes the kernels that have gone unused for longest, until the rest fit.
  void prune(uint64_t most_bytes) const;

 private:
  std::filesystem::path path_of(const Recipe &recipe, const std::filesystem::path &file) const;

  std::filesystem::path folder_;
  std::string libraries_;
};

}  // namespace normkiln::compiler

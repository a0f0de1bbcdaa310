// Keeps the compiled kernels of one library between builds, so that editing an entry compiles only its own.
#pragma once

#include <filesystem>
#include <set>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

class KernelCache {
 public:
  // An empty path keeps nothing.
  explicit KernelCache(std::filesystem::path folder);

  // Between the cache and `file`. A kernel is found only if it is whole, and this very compiler made it with the same
  // libraries, environment, op file, conditions and knobs.
  bool fetch(const KernelSpec &kernel, const std::filesystem::path &file);
  void keep(const KernelSpec &kernel, const std::filesystem::path &file) const;

  // Removes the kernels that fetch() was not asked for.
  void prune() const;

 private:
  std::filesystem::path path_of(const KernelSpec &kernel) const;

  std::filesystem::path folder_;
  std::string compiler_;
  std::set<std::filesystem::path> wanted_;
};

}  // namespace normkiln::compiler

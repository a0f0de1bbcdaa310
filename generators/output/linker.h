// Links a shared library with the system's C compiler.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace normkiln::compiler {

class SharedLinker {
 public:
  // Finds $CC, or else cc, or throws.
  SharedLinker();

  // Of all the archive's members.
  void link(const std::filesystem::path &archive, const std::filesystem::path &library) const;

 private:
  std::vector<std::string> command_;
};

}  // namespace normkiln::compiler

// Files, with errors that name them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace normkiln::os {

namespace fs = std::filesystem;

// Throws the error in errno.
[[noreturn]] void fail_on(const fs::path &path, const std::string &problem);

std::string read_text(const fs::path &path);
bool write_all(int descriptor, std::string_view text);

// The file is the old one or the new one, whatever happens. A symbolic link stays one, and so do the permissions.
void replace_file(const fs::path &path, std::string_view text);

// Sixteen hexadecimal digits, the same on every machine.
std::string fingerprint(std::string_view bytes);

// Is removed with its contents.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const fs::path &parent = fs::temp_directory_path());
  TemporaryFolder(const TemporaryFolder &) = delete;
  TemporaryFolder &operator=(const TemporaryFolder &) = delete;
  ~TemporaryFolder();
  const fs::path &path() const { return path_; }

 private:
  fs::path path_;
};

// Of this program. The parts of a prefix, or of a build folder, find each other by relative paths.
inline fs::path own_prefix() { return fs::read_symlink("/proc/self/exe").parent_path().parent_path(); }

}  // namespace normkiln::os

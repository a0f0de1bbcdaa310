#include "tools/os/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <iomanip>
#include <sstream>

namespace normkiln::os {

void fail_on(const fs::path &path, const std::string &problem) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(), path.string() + ": " + problem);
}

std::string read_text(const fs::path &path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) fail_on(path, "cannot be read");
  return (std::ostringstream() << file.rdbuf()).str();
}

bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0) return false;
    text.remove_prefix(written);
  }
  return true;
}

void replace_file(const fs::path &path, std::string_view text) {
  const fs::path real = fs::weakly_canonical(path), temporary = real.string() + "." + std::to_string(getpid());
  const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (file < 0) fail_on(path, "cannot be written");
  if (struct stat old{}; stat(real.c_str(), &old) == 0) fchmod(file, old.st_mode);
  const bool done = write_all(file, text) && fsync(file) == 0 && rename(temporary.c_str(), real.c_str()) == 0;
  const int error = errno;
  close(file);
  if (done) return;
  unlink(temporary.c_str());
  errno = error;
  fail_on(path, "cannot be written");
}

// FNV-1a.
std::string fingerprint(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return (std::ostringstream() << std::hex << std::setfill('0') << std::setw(16) << hash).str();
}

TemporaryFolder::TemporaryFolder(const fs::path &parent) {
  std::string name = fs::absolute(parent / "normkiln-XXXXXX");
  if (mkdtemp(name.data()) == nullptr) fail_on(parent, "cannot hold a temporary folder");
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace normkiln::os

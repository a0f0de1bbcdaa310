#include "generators/output/kernel_cache.h"

#include <link.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>
#include <llvm/TargetParser/Host.h>
#include <unistd.h>

#include "generators/ir/files.h"
#include "generators/spec/knobs.h"

namespace normkiln::compiler {

namespace fs = std::filesystem;

namespace {

constexpr const char *kExtension = ".normkiln-kernel";

constexpr size_t kHashDigits = 16;

std::string hash_of(llvm::StringRef bytes) { return llvm::utohexstr(llvm::xxh3_64bits(bytes), false, kHashDigits); }

// This program, the libraries that it has loaded, Halide's environment variables, and the CPU that it calls "host".
std::string describe_compiler() {
  std::vector<std::string> files = {"/proc/self/exe"};
  const auto add_library = [](dl_phdr_info *library, size_t, void *list) {
    static_cast<std::vector<std::string> *>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add_library, &files);
  std::set<std::string> parts = {llvm::sys::getHostCPUName().str()};
  for (const std::string &file : files) {
    if (fs::is_regular_file(file)) parts.insert(hash_of(read_file(file)->getBuffer()));
  }
  for (char **variable = environ; *variable != nullptr; variable++) {
    if (std::string_view(*variable).starts_with("HL_")) parts.insert(*variable);
  }
  return llvm::join(parts, "\n");
}

// It covers the entry's name too, so that one entry cannot pass for another.
std::string checksum_of(const fs::path &entry, llvm::StringRef kernel) {
  return hash_of(entry.filename().string() + hash_of(kernel));
}

}  // namespace

KernelCache::KernelCache(fs::path folder) : folder_(std::move(folder)) {
  if (folder_.empty()) return;
  fs::create_directories(folder_);
  compiler_ = describe_compiler();
}

fs::path KernelCache::path_of(const KernelSpec &kernel) const {
  static_assert(std::has_unique_object_representations_v<Conditions>);
  const std::string conditions(reinterpret_cast<const char *>(&kernel.conditions), sizeof(Conditions));
  const Op *op = find_op(kernel.conditions.form.op);
  const std::string key = compiler_ + conditions + knob_text(kernel) + (op != nullptr ? op->description() : "");
  return folder_ / (kernel.name + "-" + hash_of(key) + kExtension);
}

bool KernelCache::fetch(const KernelSpec &kernel, const fs::path &file) {
  if (folder_.empty()) return false;
  const fs::path &entry = *wanted_.insert(path_of(kernel)).first;
  const auto kept = llvm::MemoryBuffer::getFile(entry.string());
  if (!kept) return false;
  const llvm::StringRef checksum = (*kept)->getBuffer().take_front(kHashDigits);
  const llvm::StringRef bytes = (*kept)->getBuffer().substr(kHashDigits);
  if (checksum != checksum_of(entry, bytes)) return false;
  write_file(file, bytes);
  return true;
}

void KernelCache::keep(const KernelSpec &kernel, const fs::path &file) const {
  if (folder_.empty()) return;
  const fs::path entry = path_of(kernel);
  const std::string bytes = read_file(file)->getBuffer().str();
  write_file(entry, checksum_of(entry, bytes) + bytes);
}

void KernelCache::prune() const {
  if (folder_.empty()) return;
  for (const fs::path &file : std::vector<fs::path>(fs::directory_iterator(folder_), {})) {
    if (file.extension() == kExtension && !wanted_.contains(file)) fs::remove(file);
  }
}

}  // namespace normkiln::compiler

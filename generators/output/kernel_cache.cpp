#include "generators/output/kernel_cache.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>

#include "generators/ir/files.h"

namespace normkiln::compiler {

namespace fs = std::filesystem;

namespace {

constexpr const char *kExtension = ".normkiln-kernel";

}  // namespace

KernelCache::KernelCache(fs::path folder) : folder_(std::move(folder)) {
  if (folder_.empty()) return;
  fs::create_directories(folder_);
  compiler_ = llvm::xxh3_64bits(read_file("/proc/self/exe")->getBuffer());
}

// The name spells out the conditions. The bindings fail to compile if a knob is missing from them.
fs::path KernelCache::path_of(const KernelSpec &kernel) const {
  const auto &[sum_rows, sweeps, write_rows, unroll, prefetch, ahead, bytes, early, output] = kernel.schedule;
  const auto &[threads, rows, blocks, shared, cuda_prefetch] = kernel.cuda;
  std::string key = std::to_string(compiler_);
  for (const int knob : {sum_rows, sweeps, write_rows, unroll, static_cast<int>(prefetch), ahead, bytes, early,
                         int{output}, threads, rows, blocks, shared, int{cuda_prefetch}}) {
    key += " " + std::to_string(knob);
  }
  return folder_ / (kernel.name + "-" + llvm::utohexstr(llvm::xxh3_64bits(key)) + kExtension);
}

bool KernelCache::fetch(const KernelSpec &kernel, const fs::path &file) {
  const fs::path &kept = *wanted_.insert(path_of(kernel)).first;
  return !folder_.empty() && fs::exists(kept) && fs::copy_file(kept, file);
}

void KernelCache::keep(const KernelSpec &kernel, const fs::path &file) const {
  if (!folder_.empty()) write_file(path_of(kernel), read_file(file)->getBuffer());
}

void KernelCache::prune() const {
  if (folder_.empty()) return;
  for (const fs::path &file : std::vector<fs::path>(fs::directory_iterator(folder_), {})) {
    if (file.extension() == kExtension && !wanted_.contains(file)) fs::remove(file);
  }
}

}  // namespace normkiln::compiler

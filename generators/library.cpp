#include "generators/library.h"

#include <llvm/ADT/SmallString.h>
#include <llvm/Object/ArchiveWriter.h>
#include <llvm/Support/FileSystem.h>

#include <set>

#include "generators/cpu_kernel.h"
#include "generators/machine_code.h"
#include "generators/processes.h"
#include "generators/table.h"

namespace normkiln::compiler {

namespace fs = std::filesystem;

namespace {

class TemporaryFolder {
 public:
  TemporaryFolder() {
    llvm::SmallString<256> name;
    if (const std::error_code error = llvm::sys::fs::createUniqueDirectory("normkiln", name)) {
      throw std::system_error(error, "cannot make a temporary folder");
    }
    path_ = name.c_str();
  }
  TemporaryFolder(const TemporaryFolder &) = delete;
  TemporaryFolder &operator=(const TemporaryFolder &) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  const fs::path &path() const { return path_; }

 private:
  fs::path path_;
};

std::vector<Support> support_for(normkiln_dtype dtype) {
  using enum Support;
  if (dtype == NORMKILN_F16) return {kAddToTotals, kF16ToF32, kF32ToF16};
  if (dtype != NORMKILN_BF16) return {kAddToTotals};
  return {kAddToTotals, kBf16ToF32, kF32ToBf16, kBf16ToPaired, kF32ToPaired, kPairedToBf16, kPairedToF32};
}

std::vector<SupportSpec> support_for(const std::vector<KernelSpec> &kernels) {
  std::set<std::pair<Target, Support>> seen;
  std::vector<SupportSpec> specs;
  for (const KernelSpec &kernel : kernels) {
    for (const Support kind : support_for(kernel.conditions.dtype)) {
      if (seen.emplace(kernel.conditions.target, kind).second) specs.push_back({kernel.conditions.target, kind});
    }
  }
  return specs;
}

void write_archive(const std::vector<std::string> &objects, const fs::path &output) {
  std::vector<llvm::NewArchiveMember> members;
  for (const std::string &object : objects) {
    members.push_back(value_or_throw(llvm::NewArchiveMember::getFile(object, /*Deterministic=*/true)));
    members.back().MemberName = llvm::StringRef(object).rsplit('/').second;
  }
  if (llvm::Error error = llvm::writeArchive(output.string(), members, llvm::SymtabWritingMode::NormalSymtab,
                                             llvm::object::Archive::K_GNU, /*Deterministic=*/true, /*Thin=*/false)) {
    throw std::runtime_error(output.string() + ": cannot be written: " + llvm::toString(std::move(error)));
  }
}

}  // namespace

void write_library(const std::vector<KernelSpec> &kernels, const LibraryOptions &options) {
  const TemporaryFolder temporary;
  const fs::path &folder = temporary.path();
  const bool listings = !options.listings.empty();
  if (listings) fs::create_directories(options.listings);
  const std::vector<SupportSpec> support = support_for(kernels);

  std::vector<Job> jobs;
  std::vector<std::string> objects = {folder / "normkiln_kernel_table.o"};
  for (const KernelSpec &kernel : kernels) {
    objects.push_back(folder / (kernel.name + ".o"));
    jobs.push_back({kernel.file + ": " + kernel.entry + ": " + kernel.name,
                    [&] { compile_kernel(kernel, symbol_of(kernel), folder / kernel.name, listings); }});
  }
  for (const SupportSpec &spec : support) {
    const std::string symbol = symbol_of(spec);
    objects.push_back(folder / (symbol + ".o"));
    jobs.push_back(
        {symbol, [&, symbol] { compile_support(spec.kind, spec.target, symbol, folder / symbol, listings); }});
  }
  run_in_processes(jobs, options.jobs);
  write_table(kernels, support, objects.front());
  write_archive(objects, options.output);

  for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
    const fs::path &file = entry.path();
    if (file.extension() != ".s" && file.extension() != ".stmt") continue;
    fs::copy_file(file, options.listings / file.filename(), fs::copy_options::overwrite_existing);
  }
}

}  // namespace normkiln::compiler

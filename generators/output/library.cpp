#include "generators/output/library.h"

#include <llvm/ADT/SmallString.h>
#include <llvm/Object/ArchiveWriter.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/xxhash.h>

#include <set>

#include "generators/cpu/cpu_kernel.h"
#include "generators/cuda/cuda_kernel.h"
#include "generators/ir/files.h"
#include "generators/output/kernel_cache.h"
#include "generators/output/processes.h"
#include "generators/output/table.h"
#include "generators/spec/schedule_file.h"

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

SupportList support_for(const std::vector<KernelSpec> &kernels) {
  std::set<std::pair<Target, Support>> seen;
  SupportList support;
  for (const KernelSpec &kernel : kernels) {
    const Conditions &c = kernel.conditions;
    if (c.target == Target::kCuda) {
      if (c.pass == Pass::kBackward) support.cuda_totals.insert(compute_dtype(c.dtype));
      continue;
    }
    for (const Support kind : support_for(c.dtype)) {
      if (seen.emplace(c.target, kind).second) support.cpu.push_back({c.target, kind});
    }
  }
  return support;
}

// Gives the files: an object for each CPU kernel, and PTX for each CUDA kernel.
std::vector<std::string> compile_all(const std::vector<KernelSpec> &kernels, const SupportList &support,
                                     const fs::path &folder, const LibraryOptions &options) {
  const bool listings = !options.listings.empty();
  KernelCache cache(options.cache);
  std::vector<Job> jobs;
  std::vector<std::string> files;
  for (const KernelSpec &kernel : kernels) {
    const bool cuda = kernel.conditions.target == Target::kCuda;
    const auto compile = cuda ? compile_cuda_kernel : compile_kernel;
    files.push_back(folder / (kernel.name + (cuda ? ".ptx" : ".o")));
    if (cache.fetch(kernel, files.back()) && !listings) continue;
    jobs.push_back({kernel.file + ": " + kernel.entry + ": " + kernel.name, [&, compile, file = files.back()] {
                      compile(kernel, symbol_of(kernel), folder / kernel.name, listings);
                      cache.keep(kernel, file);
                    }});
  }
  for (const SupportSpec &spec : support.cpu) {
    const std::string symbol = symbol_of(spec);
    files.push_back(folder / (symbol + ".o"));
    jobs.push_back(
        {symbol, [&, symbol] { compile_support(spec.kind, spec.target, symbol, folder / symbol, listings); }});
  }
  for (const normkiln_dtype sums : support.cuda_totals) {
    const std::string symbol = cuda_totals_symbol(sums);
    files.push_back(folder / (symbol + ".ptx"));
    jobs.push_back({symbol, [&, sums, symbol] { compile_cuda_totals(sums, symbol, folder / symbol, listings); }});
  }
  run_in_processes(jobs, options.jobs);
  cache.prune();
  return files;
}

std::unique_ptr<llvm::MemoryBuffer> archive_of(const std::vector<std::string> &objects) {
  std::vector<llvm::NewArchiveMember> members;
  for (const std::string &object : objects) {
    members.push_back(value_or_throw(llvm::NewArchiveMember::getFile(object, /*Deterministic=*/true)));
    members.back().MemberName = llvm::sys::path::filename(object);
  }
  return value_or_throw(llvm::writeArchiveToBuffer(members, llvm::SymtabWritingMode::NormalSymtab,
                                                   llvm::object::Archive::K_GNU, /*Deterministic=*/true,
                                                   /*Thin=*/false));
}

constexpr llvm::StringLiteral kHeaderMark = "/* Written by normkiln-gen. */\n";

std::string header_of(const std::string &name, const fs::path &interface_header) {
  const std::string symbol = library_symbol(name), guard = llvm::StringRef(symbol).upper() + "_H";
  return std::string(kHeaderMark) + read_file(interface_header)->getBuffer().str() +
         "\n/* Draws this library into the link, so that a second normkiln library there is reported. */\n#ifndef " +
         guard + "\n#define " + guard + "\nNORMKILN_API extern const char " + symbol + " __asm__(\"" + symbol +
         "\");\n__attribute__((used)) static const char *const " + symbol + "_is_wanted = &" + symbol + ";\n#endif\n";
}

}  // namespace

std::string library_name(const fs::path &library) {
  const std::string stem = library.stem();
  return stem.starts_with("lib") && stem != "lib" ? stem.substr(3) : stem;
}

std::vector<Target> targets_of_runtime(const fs::path &runtime) {
  const auto bytes = read_file(runtime);
  auto object = llvm::object::ObjectFile::createObjectFile(*bytes);
  if (!object) throw std::runtime_error(runtime.string() + ": " + llvm::toString(object.takeError()));
  const auto wants_table = [](const llvm::object::SymbolRef &symbol) {
    return value_or_throw(symbol.getName()) == NORMKILN_TABLE_SYMBOL;
  };
  if (!(*object)->isRelocatableObject() || llvm::none_of((*object)->symbols(), wants_table)) {
    throw std::runtime_error(runtime.string() + ": expected the runtime.o of this version of normkiln");
  }
  if ((*object)->getArch() == llvm::Triple::aarch64) return {Target::kNeon, Target::kCuda};
  if ((*object)->getArch() == llvm::Triple::x86_64)
    return {Target::kBaseline, Target::kAvx2, Target::kAvx512, Target::kCuda};
  throw std::runtime_error(runtime.string() + ": expected an object for x86-64 or AArch64");
}

void write_library(const std::vector<KernelSpec> &kernels, const LibraryOptions &options) {
  const std::string name = library_name(options.output);
  const std::string header = options.header.empty() ? "" : header_of(name, options.interface_header);
  if (fs::exists(options.header) && !read_file(options.header)->getBuffer().starts_with(kHeaderMark)) {
    throw std::runtime_error(options.header.string() +
                             " exists, and normkiln-gen did not write it; choose another --header");
  }
  for (const fs::path &output : {options.output, options.header}) {
    if (output.has_parent_path()) fs::create_directories(output.parent_path());
  }
  const TemporaryFolder temporary;
  const fs::path &folder = temporary.path();
  if (!options.listings.empty()) fs::create_directories(options.listings);
  const SupportList support = support_for(kernels);

  std::vector<std::string> objects = compile_all(kernels, support, folder, options);
  const Identity identity = {name, static_cast<uint32_t>(llvm::xxh3_64bits(archive_of(objects)->getBuffer()))};
  std::erase_if(objects, [](const std::string &file) { return file.ends_with(".ptx"); });
  objects.insert(objects.begin(), folder / "normkiln_kernel_table.o");
  write_table(kernels, support, identity, kernels.front().conditions.target, objects.front());
  if (!options.runtime.empty()) objects.insert(objects.begin(), options.runtime);
  write_file(options.output, archive_of(objects)->getBuffer());
  if (!header.empty()) write_file(options.header, header);

  if (options.listings.empty()) return;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
    const fs::path &file = entry.path();
    if (file.extension() != ".s" && file.extension() != ".ptx" && file.extension() != ".stmt") continue;
    fs::copy_file(file, options.listings / file.filename(), fs::copy_options::overwrite_existing);
  }
}

void write_modules(const std::vector<std::string> &schedule_files, Target cpu, size_t jobs) {
  std::vector<Job> work;
  for (const std::string &file : schedule_files) {
    const KernelSpec kernel = read_schedule_file(file).entries.at(0).kernels.at(0);
    const auto compile = [=] {
      const fs::path folder = fs::path(file).replace_extension(), stem = folder / kernel.name;
      fs::create_directory(folder);
      const bool cuda = kernel.conditions.target == Target::kCuda;
      (cuda ? compile_cuda_kernel : compile_kernel)(kernel, symbol_of(kernel), stem, false);
      std::vector<std::string> objects = {folder / "table.o"};
      write_table({kernel}, {}, std::nullopt, cpu, objects[0]);
      if (!cuda) objects.push_back(stem.string() + ".o");
      write_file(folder.string() + ".a", archive_of(objects)->getBuffer());
    };
    work.push_back({kernel.name, compile});
  }
  run_in_processes(work, jobs);
}

}  // namespace normkiln::compiler

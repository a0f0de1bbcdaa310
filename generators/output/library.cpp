#include "generators/output/library.h"

#include <llvm/Object/ArchiveWriter.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/xxhash.h>

#include <optional>

#include "generators/cpu/cpu_kernel.h"
#include "generators/cuda/cuda_kernel.h"
#include "generators/ir/files.h"
#include "generators/output/header.h"
#include "generators/output/kernel_cache.h"
#include "generators/output/linker.h"
#include "generators/output/processes.h"
#include "generators/output/symbols.h"
#include "tools/os/files.h"

namespace normkiln::compiler {

namespace fs = std::filesystem;

namespace {

std::vector<std::string> files_of(const std::string &stem, GpuSet gpus) {
  if (gpus == 0) return {stem + ".o"};
  std::vector<std::string> files;
  for (const Target gpu : kGpus) {
    if (has_gpu(gpus, gpu)) files.push_back(ptx_path(stem, gpu));
  }
  return files;
}

struct Binary {
  std::string symbol, stem;
  MachineCode kind;
};

// For those that the cache lacks.
std::vector<Job> assembly_of(const std::vector<Binary> &binaries, const Assembler &assembler,
                             const KernelCache &cache) {
  std::vector<Job> jobs;
  for (const Binary &b : binaries) {
    if (cache.fetch(assembler.recipe_of(b.symbol, b.stem, b.kind), b.kind.path(b.stem))) continue;
    jobs.push_back({b.symbol + " for " + b.kind.name(), [&] {
                      assembler.assemble(b.stem, b.kind);
                      cache.keep(assembler.recipe_of(b.symbol, b.stem, b.kind), b.kind.path(b.stem));
                    }});
  }
  return jobs;
}

// Gives the files: an object for each CPU kernel, and PTX and machine code for each CUDA kernel.
std::vector<std::string> compile_all(const std::vector<KernelSpec> &kernels, const fs::path &folder,
                                     const LibraryOptions &options) {
  const SupportList support = support_for(kernels);
  const bool listings = !options.listings.empty();
  const KernelCache cache(options.cache);
  std::optional<Assembler> assembler;
  if (!options.machine_code.empty()) assembler.emplace(options.ptxas);
  std::vector<Job> jobs;
  std::vector<std::string> files;
  std::vector<Binary> binaries;
  const auto add = [&](const std::string &title, const std::string &name, const Recipe &recipe, GpuSet gpus,
                       auto compile) {
    const std::string stem = folder / name;
    std::vector<std::string> made = files_of(stem, gpus);
    for (const MachineCode &kind : options.machine_code) {
      if (has_gpu(gpus, kind.source)) binaries.push_back({recipe.symbol, stem, kind});
    }
    files.insert(files.end(), made.begin(), made.end());
    if (listings) made.push_back(stem + ".stmt");
    if (listings && !recipe.is_for_cuda) made.push_back(stem + ".s");
    if (std::ranges::all_of(made, [&](const std::string &file) { return cache.fetch(recipe, file); })) return;
    jobs.push_back({title, [=, &cache] {
                      compile(recipe.symbol, stem, listings);
                      for (const std::string &file : made) cache.keep(recipe, file);
                    }});
  };
  for (const KernelSpec &kernel : kernels) {
    const auto compile = kernel.conditions.target == Target::kCuda ? compile_cuda_kernel : compile_kernel;
    add(kernel.file + ": " + kernel.entry + ": " + kernel.name, kernel.name, recipe_of(kernel, symbol_of(kernel)),
        kernel.conditions.gpus, std::bind_front(compile, std::cref(kernel)));
  }
  for (const SupportSpec &spec : support.cpu) {
    const std::string symbol = symbol_of(spec);
    add(symbol, symbol, {symbol, false}, 0, std::bind_front(compile_support, spec.kind, spec.target));
  }
  for (const normkiln_dtype sums : support.cuda_totals) {
    const std::string symbol = cuda_totals_symbol(sums);
    add(symbol, symbol, {symbol, true}, kAllGpus, std::bind_front(compile_cuda_totals, sums));
  }
  run_in_processes(jobs, options.jobs);
  const std::vector<Job> assembly = assembler ? assembly_of(binaries, *assembler, cache) : std::vector<Job>();
  run_in_processes(assembly, options.jobs);
  for (const Binary &binary : binaries) files.push_back(binary.kind.path(binary.stem));
  if (!jobs.empty() || !assembly.empty()) cache.prune(options.cache_mib << 20);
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

bool is_shared(const LibraryOptions &options) { return options.output.extension() == ".so"; }

std::string header_of(const std::vector<Table> &tables, const LibraryOptions &options) {
  if (fs::exists(options.header) && !read_file(options.header)->getBuffer().starts_with(kHeaderMark)) {
    throw std::runtime_error(options.header.string() +
                             " exists, and normkiln-gen did not write it; choose another --header");
  }
  HeaderOptions header;
  header.with_cpp = options.header.filename() != "normkiln.h";  // which the C++ headers themselves include
  if (!options.interface_header.empty()) {
    header.interface = read_file(options.interface_header)->getBuffer();
    if (!is_shared(options)) header.library_symbol = library_symbol(library_name(options.output));
  }
  std::vector<const Op *> ops;
  for (const Table &table : tables) {
    if (table.op != nullptr && !table.op->is_private() && !table.op->is_wide()) ops.push_back(table.op);
  }
  return header_text(ops, header);
}

void compile_library(const std::vector<Table> &tables, const fs::path &folder, const LibraryOptions &options) {
  std::optional<SharedLinker> linker;
  if (is_shared(options)) linker.emplace();
  std::vector<KernelSpec> kernels;
  for (const Table &table : tables) kernels.insert(kernels.end(), table.kernels.begin(), table.kernels.end());
  std::vector<std::string> compiled = compile_all(kernels, folder, options);
  std::string digests;
  for (const std::string &file : compiled) digests += symbol_in_object(fs::path(file).filename(), file);
  const Identity identity = {library_name(options.output), static_cast<uint32_t>(llvm::xxh3_64bits(digests))};
  const ObjectPlace place = {folder, options.cpu, options.machine_code};
  std::vector<std::string> objects =
      linker || options.exports ? write_shared_objects(tables, place) : write_static_objects(tables, identity, place);
  for (const std::string &file : compiled) {
    if (file.ends_with(".o")) objects.push_back(copy_with_digests(file));
  }
  if (!options.runtime.empty()) objects.insert(objects.begin(), options.runtime);
  std::unique_ptr<llvm::MemoryBuffer> library = archive_of(objects);
  if (linker) {
    write_file(folder / "library.a", library->getBuffer());
    linker->link(folder / "library.a", folder / "library.so");
    library = read_file(folder / "library.so");
  }
  write_file(options.output, library->getBuffer());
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
  const auto is_entry = [](const llvm::object::SymbolRef &symbol) {
    return value_or_throw(symbol.getName()) == NORMKILN_RUN_SYMBOL;
  };
  if (!(*object)->isRelocatableObject() || llvm::none_of((*object)->symbols(), is_entry)) {
    throw std::runtime_error(runtime.string() + ": expected the runtime.o of this version of normkiln");
  }
  std::vector<Target> targets;
  std::ranges::copy_if(kTargets, std::back_inserter(targets), [&](Target target) {
    return target == Target::kCuda || llvm::Triple(row_of(target).llvm_triple).getArch() == (*object)->getArch();
  });
  if (targets[0] != Target::kCuda) return targets;
  throw std::runtime_error(runtime.string() + ": expected an object for x86-64 or AArch64");
}

void write_library(const std::vector<Table> &tables, const LibraryOptions &options) {
  const std::string header = options.header.empty() ? "" : header_of(tables, options);
  for (const fs::path &output : {options.output, options.header}) {
    if (output.has_parent_path()) fs::create_directories(output.parent_path());
  }
  const os::TemporaryFolder temporary;
  const fs::path &folder = temporary.path();
  if (!options.listings.empty()) fs::create_directories(options.listings);
  if (!options.output.empty()) compile_library(tables, folder, options);
  if (!header.empty()) write_file(options.header, header);

  if (options.listings.empty()) return;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
    const fs::path &file = entry.path();
    if (file.extension() != ".s" && file.extension() != ".ptx" && file.extension() != ".stmt") continue;
    fs::copy_file(file, options.listings / file.filename(), fs::copy_options::overwrite_existing);
  }
}

void write_modules(const std::vector<ScheduleFile> &files, Target cpu, size_t jobs) {
  std::vector<Job> work;
  for (const ScheduleFile &file : files) {
    const KernelSpec kernel = file.entries.at(0).kernels.at(0);
    const auto compile = [=] {
      const fs::path folder = fs::path(file.path).replace_extension(), stem = folder / kernel.name;
      fs::create_directory(folder);
      const bool cuda = kernel.conditions.target == Target::kCuda;
      (cuda ? compile_cuda_kernel : compile_kernel)(kernel, symbol_of(kernel), stem, false);
      std::vector<std::string> objects = {write_module_object(kernel, {folder, cpu})};
      if (!cuda) objects.push_back(copy_with_digests(stem.string() + ".o"));
      write_file(folder.string() + ".a", archive_of(objects)->getBuffer());
    };
    work.push_back({kernel.name, compile});
  }
  run_in_processes(work, jobs);
}

}  // namespace normkiln::compiler

// normkiln-gen: compiles op files and schedule files into a library.
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/Support/Threading.h>
#include <llvm/TargetParser/Host.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "generators/contents.h"
#include "generators/output/library.h"
#include "generators/spec/kernel_list.h"
#include "generators/unused.h"
#include "tools/os/files.h"

namespace normkiln::compiler {
namespace {

namespace fs = std::filesystem;

// The best one whose features this CPU has.
Target native_target() {
  const llvm::StringMap<bool> present = llvm::sys::getHostCPUFeatures();
  const auto runs = [&](Target target) {
    const auto features = llvm::split(row_of(target).llvm_features, ',');
    return architecture_of(target) == Architecture::kX86 && llvm::all_of(features, [&](llvm::StringRef name) {
             return name.empty() || present.lookup(name.drop_front());
           });
  };
  return *std::find_if(kTargets.rbegin(), kTargets.rend(), runs);
}

// An option that takes some of `values`, by name, with commas between them.
template <typename T, size_t N, typename Name>
CLI::Option *add_subset(CLI::App &app, const std::string &flag, std::vector<T> &chosen, const std::array<T, N> &values,
                        Name name, const std::string &help) {
  std::vector<std::string> names;
  names.reserve(N);
  for (const T value : values) names.emplace_back(name(value));
  const auto choose = [&chosen, &values, name](const std::vector<std::string> &words) {
    chosen.clear();
    std::ranges::copy_if(values, std::back_inserter(chosen),
                         [&](T value) { return std::ranges::count(words, name(value)) > 0; });
  };
  return app.add_option_function<std::vector<std::string>>(flag, choose, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(names));
}

// Puts kCuda in the place of the GPUs, and gives those.
GpuSet take_gpus(std::vector<Target> &targets) {
  GpuSet gpus = 0;
  for (const Target target : targets) gpus |= gpus_of(target);
  if (targets.empty()) return kAllGpus;
  if (std::erase_if(targets, gpus_of) > 0) targets.push_back(Target::kCuda);
  return gpus;
}

// Without a runtime, the targets tell the architecture. Every library has a target for its CPU, and that comes first.
void choose_targets(std::vector<Target> &targets, const fs::path &runtime) {
  const auto cpus = std::ssize(targets) - std::ranges::count(targets, Target::kCuda);
  if (cpus > 1 && std::ranges::count(targets, Target::kNeon) > 0) {
    throw std::runtime_error("--targets: one library cannot hold both x86 and ARM");
  }
  if (runtime.empty()) {
    if (cpus == 0) throw std::runtime_error("--targets: without a runtime, expected a CPU target beside cuda");
    return;
  }
  const std::vector<Target> usable = targets_of_runtime(runtime);
  if (targets.empty()) targets = usable;
  if (targets[0] == Target::kCuda) targets.insert(targets.begin(), usable[0]);
  if (std::ranges::count(usable, targets[0]) > 0) return;
  throw std::runtime_error(runtime.string() + " is not for " + file_name_of(targets[0]) +
                           "; give --runtime the lib/normkiln/runtime.o of a build for that architecture");
}

// Without a runtime or a library, a header does not stand in for normkiln.h.
void choose_outputs(LibraryOptions &options, bool kernels_only) {
  const fs::path extension = options.output.extension();
  if (options.output.empty() && options.header.empty())
    throw std::runtime_error("--output is required; expected a name such as libmine.a or libmine.so");
  if (!options.output.empty() && extension != ".a" && (extension != ".so" || kernels_only)) {
    throw std::runtime_error("--output is " + options.output.string() + "; expected a name that ends in .a" +
                             (kernels_only ? "" : " or .so"));
  }
  if (!options.header.empty() && options.header.extension() != ".h")
    throw std::runtime_error("--header is " + options.header.string() + "; expected a name that ends in .h");
  if (options.runtime.empty()) throw std::runtime_error("--runtime is empty; expected the path of a runtime.o");
  if (kernels_only || options.output.empty()) {
    options.runtime.clear();
    options.interface_header.clear();
  } else if (options.header.empty()) {
    options.header = options.output.parent_path() / (library_name(options.output) + ".h");
  }
}

int run(int argc, char **argv) {
  const fs::path prefix = os::own_prefix();
  LibraryContents contents;
  contents.passes.assign(kPasses.begin(), kPasses.end());
  LibraryOptions options;
  options.runtime = prefix / "lib/normkiln/runtime.o";
  options.interface_header = prefix / "include/normkiln/normkiln.h";
  options.jobs = llvm::hardware_concurrency().compute_thread_count();
  fs::path defaults = prefix / "share/normkiln/schedules";
  // What `normkiln tune` asks for, which is no part of the interface.
  if (argc > 2 && argv[1] == std::string_view("--modules")) {
    write_modules(read_files({argv + 3, argv + argc}, defaults).schedules,
                  argv[2] == std::string_view("arm") ? Target::kNeon : Target::kBaseline, options.jobs);
    return 0;
  }
  std::vector<std::string> files, ops, architectures;
  bool kernels_only = false, list = false;

  CLI::App app("Compiles op files and schedule files into a library of kernels, and writes its header.",
               "normkiln-gen");
  app.set_version_flag("--version", NORMKILN_VERSION);
  app.add_option("files", files, "Your op files, and your schedule files; shipped kernels stand behind those");
  app.add_option("-o,--output", options.output, "The library to write, such as libmine.a or libmine.so");
  app.add_option("--header", options.header, "The header to write; by default mine.h beside the library");
  app.add_flag("--with-defaults", contents.all_shipped,
               "Add all shipped kernels of the norms and, without op files and --ops, the shipped ops");
  CLI::Option *targets =
      add_subset(app, "--targets", contents.targets, kTargetsAndGpus, file_name_of,
                 "Only these targets, where native is this CPU's; by default, all that suit the runtime");
  targets->transform([](const std::string &name) { return name == "native" ? file_name_of(native_target()) : name; });
  add_subset(
      app, "--dtypes", contents.dtypes, kDtypes, [](normkiln_dtype d) { return name_of(d); }, "Only these dtypes");
  app.add_option("--ops", ops, "Only these norms and shipped ops, beside those of your op files")
      ->delimiter(',')
      ->allow_extra_args(false);
  add_subset(app, "--passes", contents.passes, kPasses, [](Pass p) { return name_of(p); }, "Only these passes");
  CLI::Option *for_gpus =
      app.add_option("--cuda-arch", architectures, "Add machine code for these GPUs, such as sm_86,sm_90; needs ptxas")
          ->delimiter(',')
          ->allow_extra_args(false);
  app.add_option("--ptxas", options.ptxas, "By default that on PATH, or in the CUDA toolkit")->needs(for_gpus);
  app.add_option("--listings", options.listings, "Write each kernel's Halide statement and assembly into this folder");
  app.add_option("--cache", options.cache, "Keep kernels in this folder, and compile only those that it lacks")
      ->envname("NORMKILN_CACHE_DIR");
  app.add_option("--cache-mib", options.cache_mib, "The most MiB that the cache holds; by default 1024")
      ->envname("NORMKILN_CACHE_DIR_MIB")
      ->check(CLI::Range(1, 1 << 30));
  CLI::Option *runtime =
      app.add_option("--runtime", options.runtime, "The runtime.o of another build, such as one for ARM");
  app.add_flag("--kernels-only", kernels_only, "Write no runtime, and a header only with --header")
      ->needs(targets)
      ->excludes(runtime);
  app.add_flag("--exports", options.exports)->group("");  // for libnormkiln_shared.so; no part of the interface
  app.add_flag("--list", list, "Print the library's kernels, in the order of selection");
  app.add_option("--defaults", defaults, "Another folder of shipped schedules, with the folder ops beside it");
  app.add_option("-j,--jobs", options.jobs, "Kernels to compile at once")->check(CLI::Range(1, 1024));
  CLI11_PARSE(app, argc, argv);

  choose_outputs(options, kernels_only);
  const GivenFiles given = read_files(files, defaults);
  contents.own = given.schedules;
  contents.ops = choose_ops(given, ops, contents.all_shipped);
  if (options.output.empty()) {
    write_library(empty_tables(contents.ops), options);
    return 0;
  }
  contents.gpus = take_gpus(contents.targets);
  options.machine_code = machine_code_for(architectures, contents.gpus);
  choose_targets(contents.targets, options.runtime);
  for (const Target target : contents.targets) {
    contents.shipped.push_back(read_schedule_file(defaults / (std::string(file_name_of(target)) + ".json")));
  }
  options.cpu = contents.targets[0];
  const std::vector<Table> tables = list_tables(contents, given);
  std::vector<KernelSpec> kernels;
  for (const Table &table : tables) kernels.insert(kernels.end(), table.kernels.begin(), table.kernels.end());
  mention_unused(contents, kernels);
  write_library(tables, options);
  if (!list) return 0;
  for (const KernelSpec &kernel : kernels)
    std::cout << kernel.name << "  " << kernel.file << ": " << kernel.entry << "\n";
  return 0;
}

}  // namespace
}  // namespace normkiln::compiler

int main(int argc, char **argv) {
  try {
    return normkiln::compiler::run(argc, argv);
  } catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}

// normkiln-gen: compiles schedule files into a static library.
#include <llvm/Support/Threading.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "generators/cpu_target.h"
#include "generators/kernel_list.h"
#include "generators/library.h"

namespace normkiln::compiler {
namespace {

namespace fs = std::filesystem;

// An option that takes some of `values`, by name, with commas between them.
template <typename T, size_t N, typename Name>
void add_subset(CLI::App &app, const std::string &flag, std::vector<T> &chosen, const std::array<T, N> &values,
                Name name, const std::string &help) {
  std::vector<std::string> names;
  names.reserve(N);
  for (const T value : values) names.emplace_back(name(value));
  const auto choose = [&chosen, &values, name](const std::vector<std::string> &words) {
    chosen.clear();
    std::ranges::copy_if(values, std::back_inserter(chosen),
                         [&](T value) { return std::ranges::count(words, name(value)) > 0; });
  };
  app.add_option_function<std::vector<std::string>>(flag, choose, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(names));
}

int run(int argc, char **argv) {
  LibraryContents contents;
  contents.targets = {Target::kBaseline, Target::kAvx2, Target::kAvx512};
  contents.passes.assign(kPasses.begin(), kPasses.end());
  contents.dtypes.assign(kDtypes.begin(), kDtypes.end());
  LibraryOptions options;
  options.jobs = llvm::hardware_concurrency().compute_thread_count();
  std::vector<std::string> schedules;
  fs::path defaults;

  CLI::App app("Compiles schedule files into a static library of LayerNorm kernels.", "normkiln-gen");
  app.add_option("schedules", schedules, "Your schedule files; the shipped general kernels stand behind them");
  app.add_option("-o,--output", options.output, "The library to write")->required();
  app.add_flag("--with-defaults", contents.all_shipped, "Add all shipped kernels, not only the general ones");
  add_subset(
      app, "--targets", contents.targets, kTargets, [](Target t) { return cpu_target(t).name; },
      "Only these targets; by default, all for x86");
  add_subset(
      app, "--dtypes", contents.dtypes, kDtypes, [](normkiln_dtype d) { return name_of(d); }, "Only these dtypes");
  add_subset(app, "--passes", contents.passes, kPasses, [](Pass p) { return name_of(p); }, "Only these passes");
  app.add_option("--listings", options.listings, "Write each kernel's Halide statement and assembly into this folder");
  app.add_option("--defaults", defaults, "The folder of the shipped schedules")->required();
  app.add_option("-j,--jobs", options.jobs, "Kernels to compile at once")->check(CLI::Range(1, 1024));
  CLI11_PARSE(app, argc, argv);

  for (const std::string &path : schedules) contents.own.push_back(read_schedule_file(path));
  for (const Target target : contents.targets) {
    contents.shipped.push_back(read_schedule_file(defaults / (std::string(cpu_target(target).name) + ".json")));
  }
  write_library(list_kernels(contents), options);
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

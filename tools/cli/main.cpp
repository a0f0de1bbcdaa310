// The `normkiln` command.
#include <CLI/CLI.hpp>
#include <cmath>
#include <cstring>
#include <iostream>

#include "tools/bench/bench.h"
#include "tools/cli/inspect.h"
#include "tools/cli/tune_flags.h"
#include "tools/os/files.h"

namespace normkiln::tools {

namespace {

template <typename T, size_t N>
CLI::Option *add_names(CLI::App &command, const std::string &flag, std::vector<T> &chosen,
                       const std::array<T, N> &values, const std::string &help) {
  std::vector<std::string> names;
  names.reserve(N);
  for (const T value : values) names.emplace_back(name_of(value));
  const auto choose = [&chosen, &values, names](const std::vector<std::string> &words) {
    chosen.clear();
    for (const std::string &word : words) chosen.push_back(values[std::ranges::find(names, word) - names.begin()]);
  };
  return command.add_option_function<std::vector<std::string>>(flag, choose, help)
      ->delimiter(',')
      ->check(CLI::IsMember(names));
}

// CLI11 does not say which --shape a value came from, or what stood between two.
void refuse_ambiguous_flags(std::span<char *> words, bool channels_first) {
  std::vector<std::string> typed;
  bool is_shape = false;
  for (std::string word : words) {
    if (word.starts_with('-')) {
      is_shape = word == "--shape" || word.starts_with("--shape=");
      word.erase(0, std::strlen("--shape="));
      typed.emplace_back();
    }
    if (is_shape) typed.back() += " " + word;
  }
  for (const std::string &text : typed) refuse_ambiguous_shapes(text, channels_first);
}

// Fills in what the flags left open, from the library.
void choose(BenchOptions &options, const std::vector<std::string> &ops, bool every_op, bool one_dtype) {
  for (const std::string &name : ops) {
    const compiler::Op *file = compiler::find_op(options.ops.emplace_back(op_named(name)));
    if (every_op && file != nullptr && file->wide() != nullptr) options.ops.push_back(file->wide()->id());
  }
  if (ops.empty()) options.ops = library_ops(/*with_hidden=*/true);
  if (ops.empty() && !every_op) options.ops.resize(1);
  if (options.passes.empty()) options.passes = usual_passes(options.ops);
  if (options.dtypes.empty()) {
    options.dtypes = usual_dtypes(options.ops);
    if (one_dtype) options.dtypes.resize(1);
  }
}

std::string capability_in(const std::string &name) {
  if (name.starts_with("sm_") && name.find_first_not_of("0123456789", 3) == std::string::npos) return name.substr(3);
  throw CLI::ValidationError("expected sm_ and a number, such as sm_86");
}

int run(int argc, char **argv) {
  BenchOptions options;
  std::string library, ptx_folder;
  std::vector<std::string> ops;
  std::vector<std::string> shapes;
  bool channels_first = false;

  CLI::App app("Inspects, checks, times and tunes normkiln's kernels.", "normkiln");
  app.set_version_flag("--version", NORMKILN_VERSION);
  app.require_subcommand(0, 1);
  bool prints_prefix = false;
  app.add_flag("--prefix", prints_prefix, "Print the folder of the headers and libraries, for CMAKE_PREFIX_PATH");
  CLI::App &lister = *app.add_subcommand("list", "List the kernels");
  lister.add_option("--ptx", ptx_folder, "Write the PTX of the CUDA kernels into this folder instead");
  CLI::App &checker = *app.add_subcommand("check", "Check every kernel that this machine runs against the reference");

  CLI::App &explainer = *app.add_subcommand("explain", "Show which kernel runs, and why");
  explainer.add_option("--shape", shapes, "Rows and width, such as 8192x768")->required();
  add_names(explainer, "--dtype", options.dtypes, kDtypes, "By default f32")->expected(1);
  add_names(explainer, "--pass", options.passes, kPasses, "By default both");
  int capability = row_of(kGpus.back()).capability;
  explainer
      .add_option("--cuda-arch", capability,
                  "With --device cuda: that of the GPU, such as sm_86; by default sm_" + std::to_string(capability))
      ->type_name("sm_NN")
      ->transform(capability_in);
  explainer.add_option("--op", ops, "By default layer_norm, or the first op of --library")->expected(1);

  CLI::App &bencher = *app.add_subcommand("bench", "Verify, then time beside a copy, oneDNN and a plain loop");
  bencher.add_option("--shape", shapes, "Such as 8192x768; by default the device's suite")->delimiter(',');
  add_names(bencher, "--dtype", options.dtypes, kDtypes, "By default f32, bf16 and f16");
  add_names(bencher, "--pass", options.passes, kPasses, "By default both");
  bencher.add_option("--op", ops, "By default layer_norm, or the first op of --library")->delimiter(',');
  for (CLI::App *command : {&lister, &checker}) command->add_option("--op", ops, "By default all")->delimiter(',');
  for (CLI::App *command : {&lister, &checker, &explainer, &bencher})
    command->add_option("--library", library, "Your own library, such as libmine.so, in the place of the shipped one");
  for (CLI::App *command : {&explainer, &bencher}) {
    command->add_option("--threads", options.threads, "By default 1")->check(CLI::Range(1, 1024));
    command->add_flag("--residual", options.residual, "With a residual and its sum, or with dsum");
    command
        ->add_flag("--channels-first", channels_first, "Each shape is NCHW, such as 32x96x56x56, and C is normalised")
        ->needs("--shape");
    for (const Habit &habit : all_habits()) {
      const auto choose_value = [&](const std::string &word) {
        options.habits.*habit.member = static_cast<int>(std::ranges::find(habit.values, word) - habit.values.begin());
      };
      command
          ->add_option_function<std::string>(std::string("--") + habit.name, choose_value,
                                             std::string(habit.help) + "; by default " + habit.values[0])
          ->check(CLI::IsMember(habit.values));
    }
  }
  bencher.add_option("--mean", options.mean, "The mean of x, whose deviation is 1; by default 0")
      ->check(CLI::Range(-1e4, 1e4));
  bencher.add_option("--seconds", options.seconds, "The least time for each line; by default 0.5")
      ->check(CLI::Range(0.0, 3600.0));
  for (CLI::App *command : {&checker, &explainer, &bencher}) {
    const auto choose_device = [&](const std::string &name) {
      options.device = name == "cuda" ? NORMKILN_CUDA : NORMKILN_CPU;
    };
    command->add_option_function<std::string>("--device", choose_device, "By default cpu")
        ->check(CLI::IsMember({"cpu", "cuda"}));
  }
  bencher
      .add_flag("--read-after", options.read_after,
                "Read y or dx after each call, and compare with kernels that do not stream")
      ->excludes("--device");
  bencher.add_flag("--json", options.json, "Print JSON, and the table on standard error");

  tune::Options tuning;
  const CLI::App &tuner = tune::add_subcommand(app, tuning);
  CLI11_PARSE(app, argc, argv);

  if (prints_prefix) {
    if (!exists(os::own_prefix() / "include/normkiln"))
      throw std::runtime_error("this copy of the command has no headers and libraries beside it");
    return std::puts(os::own_prefix().c_str()) < 0 ? 1 : 0;
  }
  if (std::isnan(options.mean + options.seconds))
    throw std::runtime_error("--mean and --seconds take numbers, not NaN");
  if (options.device == NORMKILN_CUDA && options.threads != 1)
    throw std::runtime_error("--threads is for the CPU alone");
  refuse_ambiguous_flags({argv, argv + argc}, channels_first || tuning.channels_first);
  for (const std::string &shape : shapes) options.shapes.push_back(parse_shape(shape, channels_first));
  if (tuner.parsed()) return tune::tune(tuning);
  if (!library.empty()) use_library(library);
  choose(options, ops, lister.parsed() || checker.parsed(), explainer.parsed());
  if (lister.parsed()) return ptx_folder.empty() ? list(options.ops) : write_ptx(options.ops, ptx_folder);
  if (checker.parsed()) return check(options.ops, options.device);
  if (explainer.parsed()) {
    if (shapes.size() > 1) throw std::runtime_error("explain takes one --shape");
    require_form(options.ops[0], options.residual, options.passes);
    options.shapes[0].habits = options.habits;
    Case call = {options.shapes[0], options.dtypes[0], {}, options.ops[0], options.residual, options.device};
    call.threads = options.threads, call.capability = capability;
    return explain(call, options.passes);
  }
  if (bencher.parsed()) return bench(options);
  std::cerr << app.help();
  return 1;
}

}  // namespace
}  // namespace normkiln::tools

int main(int argc, char **argv) {
  try {
    return normkiln::tools::run(argc, argv);
  } catch (const std::exception &error) {
    std::cerr << "normkiln: " << error.what() << "\n";
    return 1;
  }
}

#include "tools/cli/tune_flags.h"

#include "tools/tune/jobs.h"

namespace normkiln::tune {
namespace {

constexpr double kLongestBudget = 7 * 24 * 3600;

double parse_budget(const std::string &text) {
  const std::map<std::string, double> units = {{"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}};
  char *unit = nullptr;
  const double number = std::strtod(text.c_str(), &unit), seconds = units.contains(unit) ? number * units.at(unit) : 0;
  if (seconds > 0 && seconds <= kLongestBudget) return seconds;
  throw std::runtime_error("--budget is \"" + text + "\"; expected a time such as 90s, 10m or 2h, of at most 168h");
}

}  // namespace

const CLI::App &add_subcommand(CLI::App &app, Options &options) {
  CLI::App &command = *app.add_subcommand("tune", "Find the fastest schedules for your shapes, and write their file");

  std::vector<CLI::Option *> workload = {
      command.add_option("--shape", options.shapes, "Such as 8192x768")->delimiter(','),
      command.add_flag("--residual", options.residual, "With a residual and its sum, or with dsum"),
      command.add_flag("--channels-first", options.channels_first, "Each --shape is NCHW, such as 32x96x56x56")
          ->needs("--shape"),
      command.add_option("--shapes-file", options.shapes_file, "A JSON file of shapes")};
  for (const CallKey &key : call_keys()) {
    CLI::Option *option = command.add_option("--" + key.name, options.choices[key.name], "By default " + key.usually);
    workload.push_back(option->delimiter(','));
    if (key.name != "op") option->check(CLI::IsMember(key.values));  // the ops are known once the library is loaded
  }
  workload.push_back(command.add_option("--library", options.library, "Your own library, which has the ops to tune"));
  workload.push_back(
      command.add_option("--width-range", options.width_ranges, "Such as 256-511: one entry for all of it")
          ->delimiter(','));
  const std::string gpu = file_name_of(lowest_target(Architecture::kGpu));
  const auto choose_device = [&options, gpu](const std::string &name) { options.target = name == gpu ? name : ""; };
  CLI::Option *device = command.add_option_function<std::string>("--device", choose_device, "By default cpu")
                            ->check(CLI::IsMember(std::vector<std::string>{"cpu", gpu}));
  workload.push_back(device);
  CLI::Option *threads = command.add_option("--threads", options.threads, "By default 1")->check(CLI::Range(1, 1024));
  command.add_option_function<std::string>(
      "--budget", [&options](const std::string &text) { options.budget = parse_budget(text); },
      "The time for the whole run, such as 90s, 10m or 2h; by default 60s");
  command.add_option("--out", options.out, "The schedule file to write, or to merge into")->required();

  CLI::Option *pack =
      command.add_option("--pack", options.pack, "Compile into this folder, for another machine to time");
  pack->excludes(threads);
  workload.push_back(pack);
  command.add_option("--target", options.target, "That machine's target; by default this one's")
      ->needs(pack)
      ->excludes(device);
  command.add_option("--runner", options.pack_command, "The normkiln that runs there; by default this one")
      ->needs(pack);
  CLI::Option *from = command.add_option("--from", options.from, "Time the candidates in a folder that --pack made");
  for (CLI::Option *option : workload) from->excludes(option);
  return command;
}

}  // namespace normkiln::tune

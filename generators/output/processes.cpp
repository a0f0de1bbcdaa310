#include "generators/output/processes.h"

#include <unistd.h>

#include <iostream>

#include "tools/os/child.h"

namespace normkiln::compiler {

void run_in_processes(const std::vector<Job> &jobs, size_t at_once) {
  const bool shows_progress = isatty(STDERR_FILENO) != 0 && !jobs.empty();
  const auto line = [&](size_t done) {
    return std::to_string(done) + " of " + std::to_string(jobs.size()) + " kernels compiled";
  };
  const std::string erase = shows_progress ? "\r" + std::string(line(jobs.size()).size(), ' ') + "\r" : "";
  const auto run = [&](size_t index) {
    try {
      jobs[index].run();
      return true;
    } catch (const std::exception &error) {
      std::cerr << erase + error.what() + "\n";
      return false;
    }
  };
  const auto show = [&](size_t done) {
    if (shows_progress) std::cerr << "\r" + line(done) + (done == jobs.size() ? "\n" : "");
  };
  const std::optional<os::Failure> failure = os::run_in_children(jobs.size(), at_once, run, show);
  if (!failure) return;
  std::cerr << erase;
  throw std::runtime_error(jobs[failure->index].name + " failed to compile" +
                           (failure->signal.empty() ? "" : ": " + failure->signal));
}

}  // namespace normkiln::compiler

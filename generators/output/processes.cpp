#include "generators/output/processes.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iostream>
#include <map>

namespace normkiln::compiler {
namespace {

[[noreturn]] void run_child(const Job &job) {
  try {
    job.run();
  } catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    _exit(1);
  }
  _exit(0);
}

}  // namespace

void run_in_processes(const std::vector<Job> &jobs, size_t at_once) {
  std::map<pid_t, const Job *> running;
  std::string failure;
  const auto wait_for_one = [&] {
    int status = 0;
    const auto finished = running.extract(wait(&status));
    if (finished.empty()) throw std::runtime_error(std::string("lost a child process: ") + std::strerror(errno));
    if (status == 0 || !failure.empty()) return;
    failure = finished.mapped()->name + " failed to compile";
    if (WIFSIGNALED(status)) failure += std::string(": ") + strsignal(WTERMSIG(status));
  };
  for (const Job &job : jobs) {
    if (running.size() >= at_once) wait_for_one();
    if (!failure.empty()) break;
    const pid_t child = fork();
    if (child == 0) run_child(job);
    if (child < 0) {
      failure = std::string("cannot start a process: ") + std::strerror(errno);
      break;
    }
    running[child] = &job;
  }
  while (!running.empty()) wait_for_one();
  if (!failure.empty()) throw std::runtime_error(failure);
}

}  // namespace normkiln::compiler

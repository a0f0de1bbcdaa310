// Runs jobs in child processes. Each starts from the same state, so the names that Halide makes up, and with them its
// output, do not depend on the order of the jobs.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace normkiln::compiler {

struct Job {
  std::string name;
  std::function<void()> run;
};

// A job that throws prints its error. The first failure ends the run with a std::runtime_error. If standard error is a
// terminal, it shows how many jobs are done.
void run_in_processes(const std::vector<Job> &jobs, size_t at_once);

}  // namespace normkiln::compiler

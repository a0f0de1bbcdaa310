// Compiled candidates. A module is a shared object that exports a table of one kernel.
#pragma once

#include <map>
#include <set>

#include "tools/os/files.h"
#include "tools/tune/document.h"

namespace normkiln::tune {

// All that an op file's kernels depend on beside their schedules; nothing for a norm.
std::string description_of(normkiln_op op);

class Modules {
 public:
  // Without a compiler, there are only the modules that the folder holds. `is_for_arm` is about the machine that loads.
  Modules(const fs::path &folder, Target target, fs::path compiler = {}, bool is_for_arm = false);

  fs::path path_of(const Part &part) const;

  // Compiles what is missing, in one run of the compiler if all goes well. False if it was stopped.
  bool build(const std::vector<Plan> &plans, double deadline);

  // Why the plan cannot run, or nothing.
  std::string failure_of(const Plan &plan) const;

 private:
  bool compile(const std::vector<fs::path> &modules, double deadline);

  fs::path folder_;
  Target target_;
  fs::path compiler_;
  bool is_for_arm_;
  std::set<fs::path> op_files_;
  std::map<fs::path, std::string> failures_;
};

}  // namespace normkiln::tune

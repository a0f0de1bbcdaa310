// From the command line to the ops of a library, and the kernels of each.
#pragma once

#include <filesystem>
#include <map>

#include "generators/output/table.h"
#include "generators/spec/kernel_list.h"

namespace normkiln::compiler {

struct GivenFiles {
  std::map<std::string, const Op *> ops;  // the user's, by name
  std::vector<ScheduleFile> schedules;
};

// Makes the ops beside the shipped schedules known, and then those among `files`. A schedule may name any.
GivenFiles read_files(const std::vector<std::string> &files, const std::filesystem::path &shipped_schedules);

// The given ops and the named ones. Without either, the norms, and for `all` the shipped ops too.
std::vector<normkiln_op> choose_ops(const GivenFiles &given, const std::vector<std::string> &names, bool all);

std::vector<Table> empty_tables(const std::vector<normkiln_op> &ops);

// Without dtypes in `contents`, each op gets its usual ones. A private op never gets more than f16 and bf16.
std::vector<Table> list_tables(const LibraryContents &contents, const GivenFiles &given);

}  // namespace normkiln::compiler

// Compiles a list of kernels into a static or a shared library.
#pragma once

#include <filesystem>
#include <vector>

#include "generators/output/table.h"
#include "generators/spec/schedule_file.h"

namespace normkiln::compiler {

// What has an empty path is left out.
struct LibraryOptions {
  std::filesystem::path output;            // shared if it ends in .so
  std::filesystem::path runtime;           // an object to put beside the kernels
  std::filesystem::path header;            // to write
  std::filesystem::path interface_header;  // normkiln.h, for that one to repeat
  std::filesystem::path listings;          // a folder for each kernel's Halide statement and assembly
  std::filesystem::path cache;             // a folder that keeps the kernels for the next build
  Target cpu = Target::kBaseline;          // any of the architecture
  std::vector<MachineCode> machine_code;
  std::filesystem::path ptxas;
  uint64_t cache_mib = 1024;
  size_t jobs = 1;
  bool exports = false;  // the public functions of an archive, for a shared library that is linked from it
};

// my_norms, of libmy_norms.a.
std::string library_name(const std::filesystem::path &library);

// The targets that a runtime object can call.
std::vector<Target> targets_of_runtime(const std::filesystem::path &runtime);

// Each output is replaced whole or not at all.
void write_library(const std::vector<Table> &tables, const LibraryOptions &options);

// For `normkiln tune`: beside each schedule file, an archive of its one kernel and an exported table, to be linked into
// a shared object. Those that were finished before a failure stay.
void write_modules(const std::vector<ScheduleFile> &files, Target cpu, size_t jobs);

}  // namespace normkiln::compiler

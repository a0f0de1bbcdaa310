// A folder that takes compiled candidates to a machine that has no compiler.
#pragma once

#include "tools/os/files.h"
#include "tools/tune/document.h"
#include "tools/tune/run/modules.h"
#include "tools/tune/tune.h"

namespace normkiln::tune {

// What a run tunes, and where its kernels come from.
struct Workload {
  std::vector<json> calls;
  std::vector<std::string> width_ranges;
  Document shipped;
  std::string compiler_id;
  fs::path compiler;                        // here, or
  fs::path modules;                         // in a pack,
  std::map<json, std::vector<json>> pools;  // which has these schedules for each pool_key()
};

// The cache of the other machine is unknown, and the code does not depend on it.
inline json pool_key(json entry) {
  entry.erase("exceeds_cache");
  return entry;
}

// The folder appears whole or not at all.
void write_pack(const Workload &workload, const Options &options, double deadline);
Workload read_pack(const fs::path &folder);

// The runner may not have a job's op file, so a pack holds the shipped schedules' kernels for it. This makes them the
// library's.
void use_packed_kernels(const Job &job, const Workload &workload, const Modules &modules);

}  // namespace normkiln::tune

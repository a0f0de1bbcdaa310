// Decides which kernels a library holds, and in which order the runtime tries them.
#pragma once

#include "generators/spec/schedule_file.h"

namespace normkiln::compiler {

struct LibraryContents {
  std::vector<ScheduleFile> own;
  std::vector<ScheduleFile> shipped;
  bool all_shipped = false;  // otherwise only their general entries
  std::vector<Target> targets;
  std::vector<Pass> passes;
  std::vector<normkiln_dtype> dtypes;
  std::vector<normkiln_op> ops;  // each with those of the passes that it has
  GpuSet gpus = kAllGpus;        // if the targets have kCuda
};

// One of the earlier kernels, if together they take every call that the entry would in this family.
const KernelSpec *find_cover(const Entry &entry, int64_t family, const std::vector<KernelSpec> &earlier);

// In the order of selection. Refuses an entry that could never be chosen.
std::vector<KernelSpec> order_kernels(const LibraryContents &contents);

// The same, sorted by family. Also refuses a list that leaves a valid call without a kernel.
std::vector<KernelSpec> list_kernels(const LibraryContents &contents);

}  // namespace normkiln::compiler

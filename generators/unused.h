// One list of files can serve several builds, so a kernel that cannot run is no error. It should be no secret either.
#pragma once

#include "generators/spec/kernel_list.h"

namespace normkiln::compiler {

// Prints which of the user's entries a library of these kernels leaves out, and which files a CPU would pass over.
void mention_unused(const LibraryContents &contents, const std::vector<KernelSpec> &kernels);

}  // namespace normkiln::compiler

// The part of a schedule entry that is particular to CUDA.
#pragma once

#include "generators/spec/json_file.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// Completes a kernel whose width, pass and dtype are known.
void read_cuda_entry(const JsonPlace &entry, KernelSpec &spec);

}  // namespace normkiln::compiler

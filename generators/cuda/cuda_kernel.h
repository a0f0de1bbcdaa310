// Takes one CUDA kernel from the formulas to PTX.
#pragma once

#include <filesystem>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// Each writes the ptx_path() of each of its GPUs and, with `listings`, the Halide statement of a thread in STEM.stmt.
void compile_cuda_kernel(const KernelSpec &spec, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings);

// The kernel that adds up a backward's partial sums, which are of f32 or f64.
void compile_cuda_totals(normkiln_dtype sums, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings);

}  // namespace normkiln::compiler

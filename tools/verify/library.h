// The kernels that this process lists, checks and times: those that it was linked with, or a user's library's.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "generators/spec/op.h"
#include "runtime/call/select.h"

namespace normkiln::verify {

using namespace normkiln::internal;

// Takes a shared library, or a static one if there is a C compiler to link it, in the place of the present one.
void use_library(const std::filesystem::path &path);

// Takes the table of one op file, in the place of any of that name.
void use_table(const KernelTable &table);

// Those that have kernels. Their op files are known to generators/spec/op.h.
const std::vector<const KernelTable *> &library_tables();

inline std::span<const Kernel> all_kernels(const KernelTable &table) {
  return {table.kernels, table.kernels + table.family_start.back()};
}
std::vector<const Kernel *> library_kernels(const std::vector<normkiln_op> &ops = {});  // none: all

// The norms that have kernels, and then the op files.
std::vector<normkiln_op> library_ops(bool with_private = false);

// The commands' defaults. A library can be built without some dtypes and passes, so these are what it has for the ops.
std::vector<normkiln_dtype> usual_dtypes(const std::vector<normkiln_op> &ops);
std::vector<Pass> usual_passes(const std::vector<normkiln_op> &ops);

// These throw if the library has no such op.
normkiln_op op_named(const std::string &name);
const KernelTable &table_of(normkiln_op op);

// The best target of CUDA is Target::kCuda.
Machine machine_for(normkiln_device device = NORMKILN_CPU);

inline Dispatch library_dispatch(normkiln_op op = NORMKILN_LAYER_NORM, normkiln_device device = NORMKILN_CPU) {
  return {&table_of(op), machine_for(device)};
}

}  // namespace normkiln::verify

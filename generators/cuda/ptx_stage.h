// Takes the statement of one CUDA thread through LLVM to PTX.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

struct PtxEntry {
  std::string symbol;
  size_t argument_bytes;
  int most_threads;  // of a block; these two bound the registers of a thread
  int blocks_at_once;
  std::vector<Routine> routines = {};
};

// LLVM writes the same for every GPU, so it runs once, and the second function finishes its text for one of them.
std::string write_ptx(const Halide::Internal::Stmt &thread, const PtxEntry &entry, const std::string &scratch_path);
std::string ptx_for(Target gpu, std::string text);

}  // namespace normkiln::compiler

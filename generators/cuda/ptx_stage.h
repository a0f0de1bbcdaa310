// Takes the statement of one CUDA thread through LLVM to PTX.
//
// Halide's own PTX back end cannot keep the numerical promises: it has LLVM assume that nothing is NaN, use
// approximations, and fuse products where it likes.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

struct PtxEntry {
  std::string symbol;
  size_t argument_bytes;
  int most_threads;  // of a block; these two bound the registers of a thread
  int blocks_at_once;
};

void write_ptx(const Halide::Internal::Stmt &thread, const PtxEntry &entry, const std::string &path);

}  // namespace normkiln::compiler

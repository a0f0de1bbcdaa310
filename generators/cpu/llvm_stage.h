// The LLVM stage: adds to Halide's optimised bitcode what Halide 21 cannot say, and compiles it.
#pragma once

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// (a * b) * kFuseTag() + c * kAddendTag() becomes one fused multiply-add.
constexpr const char *kFuseTag = "normkiln_fuse";
constexpr const char *kAddendTag = "normkiln_addend";

struct Finishing {
  std::string symbol;
  Target target;
  int streaming_alignment;  // of the output, or 0 for normal stores
  Prefetch prefetch;
  int rows_together = 1;
  bool is_op_file = false;
};

// Writes an object file and, unless its path is empty, the assembly.
void finish(const std::string &bitcode_path, const Finishing &finishing, const std::string &object_path,
            const std::string &assembly_path);

}  // namespace normkiln::compiler

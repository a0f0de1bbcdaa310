// Takes the statement of a CPU kernel through LLVM, and arranges its stores on the way.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// What the statement calls the pointer to its KernelArguments.
constexpr const char *kArgumentsName = "arguments";

struct Finishing {
  std::string symbol;
  Target target;
  int streaming_alignment;  // of the output, or 0 for normal stores
  Prefetch prefetch;
  int rows_together = 1;
  bool may_round_natively = false;  // its arguments say whether the CPU can
  int result = 0;
  std::vector<Routine> routines = {};
};

// Writes an object file and, unless its path is empty, the assembly.
void finish(const Halide::Internal::Stmt &body, const Finishing &finishing, const std::string &object_path,
            const std::string &assembly_path);

}  // namespace normkiln::compiler

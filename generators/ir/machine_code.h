// LLVM's back end.
#pragma once

#include <llvm/IR/Module.h>
#include <llvm/Support/CodeGen.h>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// Runs a pipeline, spelt as for `opt -passes`.
void optimise(llvm::Module &module, Target target, const char *passes);

void write_machine_code(llvm::Module &module, Target target, llvm::CodeGenFileType type, const std::string &path);

}  // namespace normkiln::compiler

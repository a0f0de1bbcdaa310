// LLVM's back end.
#pragma once

#include <llvm/IR/Module.h>
#include <llvm/Support/CodeGen.h>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

void write_machine_code(llvm::Module &module, Target target, llvm::CodeGenFileType type, const std::string &path);

}  // namespace normkiln::compiler

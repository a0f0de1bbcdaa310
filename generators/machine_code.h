// LLVM's back end.
#pragma once

#include <llvm/IR/Module.h>
#include <llvm/Support/CodeGen.h>
#include <llvm/Support/Error.h>

#include <stdexcept>

#include "generators/kernel_spec.h"

namespace normkiln::compiler {

template <typename T>
T value_or_throw(llvm::Expected<T> result) {
  if (!result) throw std::runtime_error(llvm::toString(result.takeError()));
  return std::move(*result);
}

void write_machine_code(llvm::Module &module, Target target, llvm::CodeGenFileType type, const std::string &path);

}  // namespace normkiln::compiler

#include "generators/ir/machine_code.h"

#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

#include "generators/ir/files.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {
namespace {

std::unique_ptr<llvm::TargetMachine> machine_for(Target target) {
  // No other, so that a static LLVM brings no other along.
  for (const auto initialise :
       {LLVMInitializeX86TargetInfo, LLVMInitializeX86Target, LLVMInitializeX86TargetMC, LLVMInitializeX86AsmPrinter,
        LLVMInitializeX86AsmParser, LLVMInitializeAArch64TargetInfo, LLVMInitializeAArch64Target,
        LLVMInitializeAArch64TargetMC, LLVMInitializeAArch64AsmPrinter, LLVMInitializeAArch64AsmParser,
        LLVMInitializeNVPTXTargetInfo, LLVMInitializeNVPTXTarget, LLVMInitializeNVPTXTargetMC,
        LLVMInitializeNVPTXAsmPrinter})
    initialise();

  const bool cuda = target == Target::kCuda;
  const TargetRow &row = row_of(target);
  const llvm::Triple triple(row.llvm_triple);
  std::string problem;
  const llvm::Target *back_end = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (back_end == nullptr) throw std::runtime_error(problem);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  options.FunctionSections = true;
  options.MCOptions.AsmVerbose = !cuda;  // marks loops and spills; PTX is shipped as text, and stays short
  return std::unique_ptr<llvm::TargetMachine>(
      back_end->createTargetMachine(triple, row.llvm_cpu, row.llvm_features, options, llvm::Reloc::PIC_,
                                    llvm::CodeModel::Small, llvm::CodeGenOptLevel::Aggressive));
}

}  // namespace

void optimise(llvm::Module &module, Target target, const char *passes) {
  const std::unique_ptr<llvm::TargetMachine> machine = machine_for(target);
  std::string problem;
  module.setTargetTriple(machine->getTargetTriple());
  module.setDataLayout(machine->createDataLayout());
  if (llvm::raw_string_ostream report(problem); llvm::verifyModule(module, &report)) throw std::runtime_error(problem);
  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  LLVMPassBuilderOptionsSetLoopUnrolling(options, 0);
  LLVMPassBuilderOptionsSetLoopVectorization(options, 0);
  LLVMPassBuilderOptionsSetLoopInterleaving(options, 0);
  LLVMPassBuilderOptionsSetSLPVectorization(options, 1);
  LLVMErrorRef error =
      LLVMRunPasses(llvm::wrap(&module), passes, reinterpret_cast<LLVMTargetMachineRef>(machine.get()), options);
  LLVMDisposePassBuilderOptions(options);
  if (error != nullptr) throw std::runtime_error(llvm::toString(llvm::unwrap(error)));
}

void write_machine_code(llvm::Module &module, Target target, llvm::CodeGenFileType type, const std::string &path) {
  const std::unique_ptr<llvm::TargetMachine> machine = machine_for(target);
  std::string problem;
  module.setTargetTriple(machine->getTargetTriple());
  module.setDataLayout(machine->createDataLayout());
  if (llvm::raw_string_ostream report(problem); llvm::verifyModule(module, &report)) throw std::runtime_error(problem);

  llvm::SmallString<0> code;
  llvm::raw_svector_ostream stream(code);
  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr, type))
    throw std::runtime_error("LLVM cannot write " + path);
  passes.run(module);
  write_file(path, code);
}

}  // namespace normkiln::compiler

#include "generators/machine_code.h"

#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

#include "generators/cpu_target.h"
#include "generators/files.h"

namespace normkiln::compiler {

void write_machine_code(llvm::Module &module, Target target, llvm::CodeGenFileType type, const std::string &path) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();

  const llvm::Triple triple(target == Target::kNeon ? "aarch64-unknown-linux-gnu" : "x86_64-unknown-linux-gnu");
  std::string problem;
  const llvm::Target *back_end = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (back_end == nullptr) throw std::runtime_error(problem);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  options.FunctionSections = true;
  options.MCOptions.AsmVerbose = true;  // marks loops and spills
  const CpuTarget cpu = cpu_target(target);
  const std::unique_ptr<llvm::TargetMachine> machine(
      back_end->createTargetMachine(triple, cpu.llvm_cpu, cpu.llvm_features, options, llvm::Reloc::PIC_,
                                    llvm::CodeModel::Small, llvm::CodeGenOptLevel::Aggressive));
  module.setTargetTriple(triple);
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

#include "generators/output/assembler.h"

#include <llvm/Support/Program.h>
#include <llvm/Support/xxhash.h>

#include <cmath>
#include <set>

#include "generators/ir/files.h"
#include "tools/os/child.h"

namespace normkiln::compiler {

std::vector<MachineCode> machine_code_for(const std::vector<std::string> &names, GpuSet gpus) {
  std::set<int16_t> capabilities;
  for (const std::string &name : names) {
    llvm::StringRef digits = name;
    int16_t capability = 0;
    if (!digits.consume_front("sm_") || digits.getAsInteger(10, capability) ||
        best_gpu(kAllGpus, capability) == Target::kCuda)
      throw std::runtime_error("--cuda-arch has \"" + name +
                               "\"; expected sm_80 or later with no letter after it, such as sm_86 or sm_90");
    if (best_gpu(gpus, capability) == Target::kCuda)
      throw std::runtime_error("--cuda-arch has " + name + ", but --targets has nothing that runs there; add cuda");
    capabilities.insert(capability);
  }
  std::vector<MachineCode> kinds;
  kinds.reserve(capabilities.size());
  for (const int capability : capabilities) kinds.push_back({capability, best_gpu(gpus, capability)});
  return kinds;
}

Assembler::Assembler(const std::filesystem::path &ptxas) : program_(ptxas) {
  const char *home = std::getenv("CUDA_HOME");
  const std::string toolkit = std::string(home != nullptr ? home : "/usr/local/cuda") + "/bin";
  if (ptxas.empty()) {
    auto found = llvm::sys::findProgramByName("ptxas");
    if (!found) found = llvm::sys::findProgramByName("ptxas", {toolkit});
    if (!found) {
      throw std::runtime_error("--cuda-arch needs ptxas, which is neither on PATH nor in " + toolkit +
                               "; install the CUDA toolkit, or give --ptxas");
    }
    program_ = *found;
  }
  if (!llvm::sys::fs::can_execute(program_))
    throw std::runtime_error("--ptxas is " + program_ + "; expected a program");
  version_ = std::to_string(llvm::xxh3_64bits(read_file(program_)->getBuffer()));
}

Recipe Assembler::recipe_of(const std::string &symbol, const std::string &stem, const MachineCode &kind) const {
  return {symbol, true, version_ + kind.name() + read_file(ptx_path(stem, kind.source))->getBuffer().str()};
}

void Assembler::assemble(const std::string &stem, const MachineCode &kind) const {
  const os::Ending ending = os::run_program(
      {program_, "--gpu-name", kind.name(), "--output-file", kind.path(stem), ptx_path(stem, kind.source)}, INFINITY,
      INFINITY);
  if (ending.kind != os::Ending::Kind::kDone) throw std::runtime_error(program_ + ": " + ending.text);
}

}  // namespace normkiln::compiler

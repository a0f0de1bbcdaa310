// Turns a library's PTX into machine code with NVIDIA's ptxas, so that no driver has to compile it.
#pragma once

#include "generators/output/kernel_cache.h"

namespace normkiln::compiler {

// For the devices of one compute capability, from the PTX that they would be given.
struct MachineCode {
  int32_t capability;
  Target source;

  std::string name() const { return "sm_" + std::to_string(capability); }
  std::string path(const std::string &stem) const { return stem + "." + name() + ".cubin"; }
};

// Of names such as sm_90, in rising order. Throws if one is no such name, or if none of `gpus` runs there.
std::vector<MachineCode> machine_code_for(const std::vector<std::string> &names, GpuSet gpus);

class Assembler {
 public:
  // An empty path is looked for on PATH, and then in the toolkit's usual places. Throws if there is none.
  explicit Assembler(const std::filesystem::path &ptxas);

  Recipe recipe_of(const std::string &symbol, const std::string &stem, const MachineCode &kind) const;
  void assemble(const std::string &stem, const MachineCode &kind) const;

 private:
  std::string program_, version_;
};

}  // namespace normkiln::compiler

// Writes the object that holds a library's KernelTable.
#pragma once

#include <vector>

#include "generators/kernel_spec.h"

namespace normkiln::compiler {

struct SupportSpec {
  Target target;
  Support kind;
};

std::string symbol_of(const KernelSpec &kernel);
std::string symbol_of(const SupportSpec &support);

void write_table(const std::vector<KernelSpec> &kernels, const std::vector<SupportSpec> &support,
                 const std::string &object_path);

}  // namespace normkiln::compiler

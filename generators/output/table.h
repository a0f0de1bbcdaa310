// Writes the object that holds a library's KernelTable.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <vector>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

struct SupportSpec {
  Target target;
  Support kind;
};

// The small kernels that the main ones need.
struct SupportList {
  std::vector<SupportSpec> cpu;
  std::set<normkiln_dtype> cuda_totals;  // the dtypes of the partial sums
};

std::string symbol_of(const KernelSpec &kernel);
std::string symbol_of(const SupportSpec &support);
std::string cuda_totals_symbol(normkiln_dtype sums);

// A linker takes the first of two libraries that define a name, and never looks into the second. Two things make it
// look, and so report the clash: a build that asks for library_symbol(), which each library spells differently, and for
// GNU ld the library's fingerprint, whose bits are symbols that a library with another fingerprint completes.
struct Identity {
  std::string name;
  uint32_t fingerprint;
};
std::string library_symbol(const std::string &name);

// The object is for the architecture of `cpu`. It holds the PTX of the CUDA kernels, which it finds in its own folder
// under their names. Without an identity the table is for a module, which exports it.
void write_table(const std::vector<KernelSpec> &kernels, const SupportList &support,
                 const std::optional<Identity> &identity, Target cpu, const std::filesystem::path &object_path);

}  // namespace normkiln::compiler

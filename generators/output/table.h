// Writes the objects of a library that are not kernels. Each is a member of the archive, so that a program links only
// what it calls.
#pragma once

#include <filesystem>
#include <set>
#include <vector>

#include "generators/output/assembler.h"

namespace normkiln::compiler {

// The kernels of the two norms, or of one op file, sorted by family. In a list of tables, that of a wide op follows
// that of its plain one.
struct Table {
  const Op *op;  // null for the norms
  std::vector<KernelSpec> kernels;
};

struct SupportSpec {
  Target target;
  Support kind;
  auto operator<=>(const SupportSpec &) const = default;
};

// The small kernels that the main ones need.
struct SupportList {
  std::set<SupportSpec> cpu;
  std::set<normkiln_dtype> cuda_totals;  // the dtypes of the partial sums
};
SupportList support_for(const std::vector<KernelSpec> &kernels);

// What a kernel is compiled as. In a library, a digest follows; see symbols.h.
std::string symbol_of(const KernelSpec &kernel);
std::string symbol_of(const SupportSpec &support);
std::string cuda_totals_symbol(normkiln_dtype sums);

// A linker takes the first of two libraries that define a name, and never looks into the second. If both hold the
// norms, two things make it look, and so report the clash: a build that asks for library_symbol(), which each library
// spells differently, and for GNU ld the library's fingerprint, whose bits are symbols that a library with another
// fingerprint completes.
struct Identity {
  std::string name;
  uint32_t fingerprint;
};
std::string library_symbol(const std::string &name);

// These write into `folder`, for the architecture of `cpu`, and give the files. They find the kernels' objects and PTX
// there under their names, and refer to the objects' copy_with_digests().
struct ObjectPlace {
  std::filesystem::path folder;
  Target cpu;
  std::vector<MachineCode> machine_code = {};
};
std::vector<std::string> write_static_objects(const std::vector<Table> &tables, const Identity &identity,
                                              const ObjectPlace &place);
// They export the public functions, the list of tables and the graphs.
std::vector<std::string> write_shared_objects(const std::vector<Table> &tables, const ObjectPlace &place);
// It exports a table of this one kernel.
std::string write_module_object(const KernelSpec &kernel, const ObjectPlace &place);

}  // namespace normkiln::compiler

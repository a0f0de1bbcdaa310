// Tells from its bytes whether a file is a library whose tables this runtime can use, since loading it runs its code.
#pragma once

#include <elf.h>

#include <string_view>

#include "runtime/abi/kernel.h"

namespace normkiln::internal {

inline bool is_static_library(std::string_view bytes) { return bytes.starts_with("!<arch>\n"); }

// Null if there is none.
inline const char *problem_with_library(std::string_view bytes) {
  constexpr const char *kForeign = "it is not a library that normkiln-gen wrote";
  if (!is_static_library(bytes)) {
    if (!bytes.starts_with(ELFMAG) || bytes.size() < sizeof(Elf64_Ehdr)) return kForeign;
    // The loader would die of a file that is cut short. A linker writes the table of sections last.
    const auto header = read_field<Elf64_Ehdr>(bytes.data(), 0);
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_ident[EI_DATA] != ELFDATA2LSB) return kForeign;
    if (header.e_shoff > bytes.size() || size_t{header.e_shentsize} * header.e_shnum > bytes.size() - header.e_shoff)
      return "it is cut short; generate it again";
  }
  const auto names = [&](const char *symbol) { return bytes.find(symbol) != std::string_view::npos; };
  if (names(NORMKILN_TABLES_SYMBOL)) return nullptr;
  if (!names(NORMKILN_TABLE_SYMBOL) && names("normkiln_kernel_table_"))
    return "it is from another version of normkiln; generate it again with the normkiln-gen of this one";
  if (!names("normkiln_last_error")) return kForeign;
  return "it has no list of its kernels; expected a library that normkiln-gen wrote";
}

}  // namespace normkiln::internal

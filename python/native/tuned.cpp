#include "python/native/tuned.h"

#include <atomic>
#include <map>
#include <stdexcept>

#include "python/native/shipped.h"

namespace normkiln::python {
namespace {

using internal::Kernel, internal::KernelTable;

struct Merged {
  KernelTable table;
  std::vector<Kernel> kernels;
};

// By the shipped table.
using MergedTables = std::map<const KernelTable *, Merged>;
std::atomic<const MergedTables *> tuned = nullptr;

std::span<const Kernel> family_in(const KernelTable &table, int family) {
  return {table.kernels + table.family_start[family], table.kernels + table.family_start[family + 1]};
}

std::string_view description_in(const KernelTable &table) {
  return table.description != nullptr ? table.description : "";
}

// The order is that of a library with the shipped kernels behind the user's. A family that the shipped table lacks
// stays empty, since its small kernels would be missing too.
Merged merge(const KernelTable &own, const KernelTable &shipped, std::vector<const char *> &names) {
  Merged merged = {shipped, {}};
  for (int family = 0; family < internal::kFamilies; family++) {
    const std::span behind = family_in(shipped, family);
    for (const Kernel &kernel : family_in(own, family)) {
      const auto is_the_same = [&](const Kernel &other) {
        return std::string_view(kernel.name) == other.name && std::string_view(kernel.origin) == other.origin;
      };
      if (behind.empty() || std::ranges::any_of(behind, is_the_same)) continue;
      merged.kernels.push_back(kernel);
      names.push_back(kernel.name);
    }
    merged.kernels.insert(merged.kernels.end(), behind.begin(), behind.end());
    merged.table.family_start[family + 1] = static_cast<int32_t>(merged.kernels.size());
  }
  merged.table.kernels = merged.kernels.data();
  return merged;
}

struct TunedLibrary {
  MergedTables tables;
  std::vector<const char *> names;
};

// Each is made once, under the GIL, and stays, since a call on another thread may be in it.
const TunedLibrary &tuned_library(const KernelTable *const *tables) {
  static auto *const kKnown = new std::map<const KernelTable *const *, TunedLibrary>;
  if (const auto found = kKnown->find(tables); found != kKnown->end()) return found->second;
  TunedLibrary library;
  for (const auto *own = tables; *own != nullptr; own++) {
    for (const auto *shipped = tables_in(shipped_library()); *shipped != nullptr; shipped++) {
      if (description_in(**own) == description_in(**shipped))
        library.tables.emplace(*shipped, merge(**own, **shipped, library.names));
    }
  }
  for (auto &[shipped, merged] : library.tables) {
    if (library.tables.contains(shipped->wide)) merged.table.wide = &library.tables.at(shipped->wide).table;
  }
  return kKnown->emplace(tables, std::move(library)).first->second;
}

}  // namespace

const KernelTable *table_in_use(const KernelTable *table) {
  if (table == nullptr) table = shipped_norms();
  const MergedTables *tables = tuned.load(std::memory_order_acquire);
  if (tables == nullptr) return table;
  const auto found = tables->find(table);
  return found != tables->end() ? &found->second.table : table;
}

std::vector<const char *> put_in_front(const KernelTable *const *tables) {
  if (tables == nullptr) {
    tuned.store(nullptr, std::memory_order_release);
    return {};
  }
  const TunedLibrary &library = tuned_library(tables);
  if (library.names.empty()) {
    throw std::runtime_error(
        "it has no kernel of your own for a norm or a shipped op; give normkiln-gen the file that normkiln tune wrote, "
        "under another name than a shipped one. For an op of your own, use load");
  }
  tuned.store(&library.tables, std::memory_order_release);
  return library.names;
}

}  // namespace normkiln::python

#include "python/native/shipped.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace normkiln::python {
namespace {

const internal::KernelTable *const *all_shipped = nullptr;
const internal::KernelTable *norms_shipped = nullptr;

}  // namespace

// By its path. If it were linked, LD_LIBRARY_PATH or a library that is loaded already could put other kernels in its
// place.
void load_shipped() {
  Dl_info own{};
  dladdr(static_cast<const void *>(&all_shipped), &own);
  std::string path = own.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "prefix/lib/libnormkiln_shared.so");
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *list = library != nullptr ? dlsym(library, NORMKILN_TABLES_SYMBOL) : nullptr;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it for each thread
  if (list == nullptr) throw std::runtime_error(std::string(dlerror()) + "; install normkiln again");
  all_shipped = static_cast<const internal::KernelTable *const *>(list);
  for (const auto *table = all_shipped; *table != nullptr; table++) {
    if ((*table)->description == nullptr) norms_shipped = *table;
  }
  if (norms_shipped == nullptr)
    throw std::runtime_error(path + " has no norm; build normkiln with layer_norm or rms_norm in NORMKILN_OPS");
}

const internal::KernelTable *const *shipped_tables() { return all_shipped; }
const internal::KernelTable *shipped_norms() { return norms_shipped; }

}  // namespace normkiln::python

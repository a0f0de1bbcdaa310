#include "python/native/shipped.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace normkiln::python {
namespace {

void *library_shipped = nullptr;
const internal::KernelTable *norms_shipped = nullptr;

}  // namespace

// By its path. If it were linked, LD_LIBRARY_PATH or a library that is loaded already could put other kernels in its
// place.
void load_shipped() {
  Dl_info own{};
  dladdr(static_cast<const void *>(&library_shipped), &own);
  std::string path = own.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "prefix/lib/libnormkiln_shared.so");
  library_shipped = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library_shipped == nullptr || tables_in(library_shipped) == nullptr)
    throw std::runtime_error(std::string(dlerror()) + "; install normkiln again");  // NOLINT(concurrency-mt-unsafe)
  for (const auto *table = tables_in(library_shipped); *table != nullptr; table++) {
    if ((*table)->description == nullptr) norms_shipped = *table;
  }
  if (norms_shipped == nullptr)
    throw std::runtime_error(path + " has no norm; build normkiln with layer_norm or rms_norm in NORMKILN_OPS");
}

void *shipped_library() { return library_shipped; }
const internal::KernelTable *shipped_norms() { return norms_shipped; }

const internal::KernelTable *const *tables_in(void *library) {
  return static_cast<const internal::KernelTable *const *>(dlsym(library, NORMKILN_TABLES_SYMBOL));
}

}  // namespace normkiln::python

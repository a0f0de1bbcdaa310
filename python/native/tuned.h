// Tuned kernels of a loaded library, in front of the shipped ones.
#pragma once

#include <vector>

#include "runtime/abi/kernel.h"

namespace normkiln::python {

// For an op file's table, or null for that of the norms. It needs no GIL.
const internal::KernelTable *table_in_use(const internal::KernelTable *table);

// Takes a library's list of tables, or null for none, in the place of the last. Gives the names of the kernels.
std::vector<const char *> put_in_front(const internal::KernelTable *const *tables);

}  // namespace normkiln::python

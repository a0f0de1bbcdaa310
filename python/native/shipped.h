// The shipped kernels, which lie in libnormkiln_shared.so so that a wheel holds them once. The module takes only their
// tables from there. It has a runtime of its own, so a call passes through no other library on its way to a kernel.
#pragma once

#include "runtime/abi/kernel.h"

namespace normkiln::python {

// It comes before the other two.
void load_shipped();

void *shipped_library();
const internal::KernelTable *shipped_norms();

// Of any library that dlopen gave, with a null behind them.
const internal::KernelTable *const *tables_in(void *library);

}  // namespace normkiln::python

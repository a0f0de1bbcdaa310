// The shipped kernels, which lie in libnormkiln_shared.so so that a wheel holds them once. The module takes only their
// tables from there. It has a runtime of its own, so a call passes through no other library on its way to a kernel.
#pragma once

#include "runtime/abi/kernel.h"

namespace normkiln::python {

// It comes before the other two.
void load_shipped();

// With a null behind them.
const internal::KernelTable *const *shipped_tables();
const internal::KernelTable *shipped_norms();

}  // namespace normkiln::python

#include "runtime/call/select.h"

#include "runtime/call/error.h"

namespace normkiln::internal {

normkiln_status Dispatch::choose_target(Pass pass, normkiln_dtype dtype, const Form &form, Target &target) const {
  if (find_target(pass, dtype, form, target)) return NORMKILN_OK;
  for (const Target other : kTargets) {
    if (other == Target::kCuda || family(other, pass, dtype, form).empty()) continue;
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                         "this library's kernels need %s, but the CPU or NORMKILN_MAX_ISA allows only %s",
                         name_of(other), name_of(machine.best_target));
  }
  return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "this library was built without %s kernels for %s %s", name_of(pass),
                       name_of(dtype), name_of(form.op));
}

}  // namespace normkiln::internal

#include "runtime/call/select.h"

#include "runtime/call/error.h"

namespace normkiln::internal {

normkiln_status Dispatch::choose_target(const Signature &signature, normkiln_dtype dtype, const Form &form,
                                        Target &target) const {
  if (find_target(signature.pass, dtype, form, target)) return NORMKILN_OK;
  for (const Target other : kTargets) {
    if (other == Target::kCuda || family(other, signature.pass, dtype, form).empty()) continue;
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                         "this library's kernels need %s, but the CPU or NORMKILN_MAX_ISA allows only %s",
                         name_of(other), name_of(machine.best_target));
  }
  return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "this library was built without %s kernels for %s %s",
                       name_of(signature.pass), name_of(dtype), signature.name);
}

}  // namespace normkiln::internal

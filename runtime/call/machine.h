// What selection needs to know about the machine.
#pragma once

#include "runtime/abi/kernel.h"

namespace normkiln::internal {

struct Machine {
  Target best_target;
  int64_t cache_bytes;
  Vendor vendor = Vendor::kIntel;
  bool rounds_bf16 = false;

  bool runs(Target target) const {
    return target == best_target || (target < best_target && architecture_of(target) == architecture_of(best_target));
  }
};

// This machine, as NORMKILN_MAX_ISA and NORMKILN_CACHE_BYTES amend it. They are read until a call succeeds.
normkiln_status this_machine(Machine &machine);

}  // namespace normkiln::internal

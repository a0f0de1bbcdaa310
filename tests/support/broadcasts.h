// Ways for an op file's columns and row inputs to broadcast.
#pragma once

#include "tests/support/strided.h"

namespace normkiln::tests {

// Each column and row input gets a shape of its own: plain, or with 1 in the place of any leading size.
inline Variant random_broadcast(normkiln_op op, const Sizes &leading, Random &random) {
  Variant variant = {.op = op, .leading = leading};
  const Signature &signature = signature_of(op, Pass::kForward);
  for (const int i : signature.broadcasting) {
    if (random.below(4) == 0) continue;
    Sizes own = leading;
    for (int64_t &size : own) size = random.below(2) == 0 ? 1 : size;
    while (signature.columns.has(i) && !own.empty() && own[0] == 1 && random.below(2) == 0) own.erase(own.begin());
    variant.leading_of[signature.tensors[i].name] = own;
  }
  return variant;
}

}  // namespace normkiln::tests

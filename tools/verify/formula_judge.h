// compare() and set_statistics() for an op file. Only the forward's formula is used, and it is differentiated here, in
// numbers, so that the derived backward is checked too.
#pragma once

#include "tools/verify/reference.h"

namespace normkiln::verify {

Worst compare_with_formula(const Problem &problem, Pass pass);
void set_outputs_that_backward_reads(Problem &problem);

}  // namespace normkiln::verify

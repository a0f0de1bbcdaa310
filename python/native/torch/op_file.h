// The one kernel behind the operators that normkiln/torch/_ops.py defines for the passes of op files.
#pragma once

#include "python/native/torch/api.h"

namespace normkiln::python {

// It takes an entry's number, normalized_rank, a bit for each output that is wanted, and the entry's inputs. It gives
// the entry's outputs. A forward's tensor is a `Tensor?` if it is optional, and a backward's always.
void run_op_file(Value *values, uint64_t arguments, uint64_t results);

}  // namespace normkiln::python

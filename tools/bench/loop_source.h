// Writes a forward's formula out as the loops that someone would write by hand, in C.
#pragma once

#include "generators/spec/op.h"
#include "tools/verify/problem.h"

namespace normkiln::tools {

// It has the tensors and scalars in the signature's order. The scratch memory has a row of floats for each node that
// the source keeps.
using PlainLoop = void (*)(void *const *tensors, const double *scalars, float *scratch, int64_t rows, int64_t width);
constexpr const char *kPlainLoopName = "plain_loop";

struct LoopSource {
  std::string text;
  int kept_rows;
};

// For the tensors that the problem has, and their dtypes. No name of an op file gets into the text.
LoopSource loop_source(const verify::Problem &problem);

}  // namespace normkiln::tools

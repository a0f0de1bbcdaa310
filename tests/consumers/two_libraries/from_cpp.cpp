// As from_c.c. Unoptimised, the inline functions and templates of both headers are symbols that a linker folds.
#ifdef HEADER
#include HEADER
#define AFTER_X \
  0, {}
#else
#include <normkiln/ops.h>
#define CALLER shipped
#define AFTER_X {}, 0
#endif

extern "C" float CALLER() {  // NOLINT(readability-identifier-naming)
  const float x = 4;
  return *normkiln::ops::rms_norm_gemma(normkiln::View(&x, {1}), AFTER_X).data<float>();
}

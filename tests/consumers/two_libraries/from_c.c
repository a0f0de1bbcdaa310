/* CALLER gives y for x = 4, from the rms_norm_gemma of HEADER. */
#ifdef HEADER
#include HEADER
#else
#include <normkiln/ops.h>
#define CALLER shipped
#endif

float CALLER(void) {
  const int64_t shape[] = {1};
  float x = 4, y = 0;
  const normkiln_rms_norm_gemma_args args = {
      .struct_size = sizeof(args), .x = {&x, NORMKILN_F32, 1, shape, NULL}, .y = {&y, NORMKILN_F32, 1, shape, NULL}};
  size_t size = 0;
  if (normkiln_rms_norm_gemma_workspace_size(&args, NULL, &size) != NORMKILN_OK) return -1;
  return normkiln_rms_norm_gemma(&args, NULL) == NORMKILN_OK ? y : -1;
}

#include <normkiln/ops.h>

int main(void) {
  const int64_t shape[] = {2};
  float x[] = {-4, 4};
  const normkiln_rms_norm_gemma_args args = {
      .struct_size = sizeof(args), .x = {x, NORMKILN_F32, 1, shape, NULL}, .y = {x, NORMKILN_F32, 1, shape, NULL}};
  return normkiln_rms_norm_gemma(&args, NULL) == NORMKILN_OK && x[0] == -1 && x[1] == 1 ? 0 : 1;
}

/* Runs both passes of my_op.json, whose header is written by the build. */
#include <math.h>
#include <stdio.h>

#include "mine.h"

static int shows(const char *name, const float *values, const float *expected) {
  int right = 1;
  printf("%-8s", name);
  for (int i = 0; i < 4; i++) {
    printf("%9.5f", values[i]);
    right = right && fabsf(values[i] - expected[i]) < 1e-4F;
  }
  printf("\n");
  return right;
}

int main(void) {
  const int64_t shape[] = {1, 4};
  const float x[] = {0, 1, 2, 3}, residual[] = {1, 1, 1, 1}, gate[] = {0, 0, 0, 0}, weight[] = {2, 2, 4, 4};
  const float dy[] = {1, 0, 0, 0};
  float sum[4], y[4], dx[4], dweight[4];

  const normkiln_add_norm_gate_args forward = {.struct_size = sizeof(forward),
                                               .x = {x, NORMKILN_F32, 2, shape, NULL},
                                               .residual = {residual, NORMKILN_F32, 2, shape, NULL},
                                               .gate = {gate, NORMKILN_F32, 2, shape, NULL},
                                               .weight = {weight, NORMKILN_F32, 1, &shape[1], NULL},
                                               .eps = 1e-6,
                                               .sum = {sum, NORMKILN_F32, 2, shape, NULL},
                                               .y = {y, NORMKILN_F32, 2, shape, NULL}};
  /* The backward reads the sum, so x and the residual need not be kept. */
  const normkiln_add_norm_gate_backward_args backward = {.struct_size = sizeof(backward),
                                                         .gate = forward.gate,
                                                         .weight = forward.weight,
                                                         .eps = forward.eps,
                                                         .sum = {sum, NORMKILN_F32, 2, shape, NULL},
                                                         .dy = {dy, NORMKILN_F32, 2, shape, NULL},
                                                         .dx = {dx, NORMKILN_F32, 2, shape, NULL},
                                                         .dweight = {dweight, NORMKILN_F32, 1, &shape[1], NULL}};
  if (normkiln_add_norm_gate(&forward, NULL) != NORMKILN_OK ||
      normkiln_add_norm_gate_backward(&backward, NULL) != NORMKILN_OK) {
    fprintf(stderr, "%s\n", normkiln_last_error());
    return 1;
  }

  int right = shows("y", y, (const float[]){0.36515F, 0.73030F, 2.19089F, 2.92119F});
  right &= shows("dx", dx, (const float[]){0.35298F, -0.02434F, -0.03651F, -0.04869F});
  right &= shows("dweight", dweight, (const float[]){0.18257F, 0, 0, 0});
  return right ? 0 : 1;
}

/* Normalises two rows through the C interface. */
#include <math.h>
#include <normkiln/normkiln.h>
#include <stdio.h>

int main(void) {
  const float x[2][4] = {{1, 2, 3, 4}, {40000, 40001, 40002, 40003}};
  const float expected[4] = {-1.34164F, -0.44721F, 0.44721F, 1.34164F};
  const int64_t shape[] = {2, 4};
  float y[2][4];

  const normkiln_forward_args args = {.struct_size = sizeof(args),
                                      .eps = 1e-5,
                                      .x = {x, NORMKILN_F32, 2, shape, NULL},
                                      .y = {y, NORMKILN_F32, 2, shape, NULL}};
  if (normkiln_forward(&args, NULL) != NORMKILN_OK) {
    fprintf(stderr, "%s\n", normkiln_last_error());
    return 1;
  }

  int right = 1;
  for (int row = 0; row < 2; row++) {
    for (int column = 0; column < 4; column++) {
      printf("%9.5f%s", y[row][column], column == 3 ? "\n" : "");
      right = right && fabsf(y[row][column] - expected[column]) < 1e-4F;
    }
  }
  return right ? 0 : 1;
}

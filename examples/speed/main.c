/* Times the f32 forward beside the loop that one would write, and a copy. `normkiln bench` does this thoroughly. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(clang-diagnostic-reserved-*) */
#include <math.h>
#include <normkiln/normkiln.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { kWidth = 768, kMostRows = 16384, kTurns = 21, kContenders = 3 };

static float x[kMostRows][kWidth] __attribute__((aligned(64))), y[kMostRows][kWidth] __attribute__((aligned(64)));
static float weight[kWidth], bias[kWidth];

static void with_normkiln(int rows) {
  const int64_t shape[] = {rows, kWidth};
  const normkiln_forward_args args = {.struct_size = sizeof(args),
                                      .eps = 1e-5,
                                      .x = {x, NORMKILN_F32, 2, shape, NULL},
                                      .weight = {weight, NORMKILN_F32, 1, shape + 1, NULL},
                                      .bias = {bias, NORMKILN_F32, 1, shape + 1, NULL},
                                      .y = {y, NORMKILN_F32, 2, shape, NULL}};
  if (normkiln_forward(&args, NULL) == NORMKILN_OK) return;
  fprintf(stderr, "%s\n", normkiln_last_error());
  exit(1);
}

static void with_a_loop(int rows) {
  for (int row = 0; row < rows; row++) {
    float mean = 0, variance = 0;
    for (int i = 0; i < kWidth; i++) mean += x[row][i];
    mean /= kWidth;
    for (int i = 0; i < kWidth; i++) variance += (x[row][i] - mean) * (x[row][i] - mean);
    const float rstd = 1 / sqrtf((variance / kWidth) + 1e-5F);
    for (int i = 0; i < kWidth; i++) y[row][i] = ((x[row][i] - mean) * rstd * weight[i]) + bias[i];
  }
}

static void with_a_copy(int rows) { memcpy(y, x, rows * sizeof(x[0])); }

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return ((double)now.tv_sec * 1e6) + ((double)now.tv_nsec * 1e-3);
}

static int by_size(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void) {
  void (*const volatile contenders[kContenders])(int) = {with_normkiln, with_a_loop, with_a_copy};
  for (unsigned i = 0; i < kMostRows * kWidth; i++) x[i / kWidth][i % kWidth] = (float)(int)(i * 2654435761U) * 1e-9F;
  for (int i = 0; i < kWidth; i++) weight[i] = 1 + (bias[i] = x[0][i] / 8);

  float expected[kWidth];
  with_a_loop(1);
  memcpy(expected, y, sizeof(expected));
  with_normkiln(1);
  for (int i = 0; i < kWidth; i++) {
    if (fabsf(y[0][i] - expected[i]) > 1e-4F) return fprintf(stderr, "the two differ in column %d\n", i) > 0;
  }

  printf("%12s %12s %12s %12s   (microseconds, the median of %d turns)\n", "shape", "normkiln", "plain loop", "memcpy",
         kTurns);
  for (int rows = 16; rows <= kMostRows; rows *= 32) {
    double times[kContenders][kTurns];
    const int calls = 1 + (8192 / rows);
    for (int turn = 0; turn < kTurns * kContenders; turn++) {
      contenders[turn % kContenders](rows);
      const double start = microseconds();
      for (int call = 0; call < calls; call++) contenders[turn % kContenders](rows);
      times[turn % kContenders][turn / kContenders] = (microseconds() - start) / calls;
    }
    printf("%8dx%d", rows, kWidth);
    for (int i = 0; i < kContenders; i++) {
      qsort(times[i], kTurns, sizeof(double), by_size);
      printf(" %12.1f", times[i][kTurns / 2]);
    }
    printf("\n");
  }
  return 0;
}

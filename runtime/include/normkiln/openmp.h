/* Runs normkiln's tasks on OpenMP's threads. Compile and link with -fopenmp. */
#ifndef NORMKILN_OPENMP_H
#define NORMKILN_OPENMP_H

#include <omp.h>

#include "normkiln/normkiln.h"

#ifndef _OPENMP
#error "normkiln/openmp.h needs OpenMP; compile with -fopenmp"
#endif

static inline void normkiln_openmp_parallel_for(void *pool, int32_t tasks, normkiln_task task, void *closure) {
  (void)pool;
#pragma omp parallel for num_threads(tasks) schedule(static, 1)
  for (int32_t i = 0; i < tasks; i++) task(closure, i);
}

/* Makes a context use up to `threads` threads; 0: as many as OpenMP would. */
static inline void normkiln_use_openmp(normkiln_context *context, int threads) {
  context->struct_size = sizeof(*context);
  context->parallel_for = normkiln_openmp_parallel_for;
  context->threads = threads == 0 ? omp_get_max_threads() : threads;
}

#endif

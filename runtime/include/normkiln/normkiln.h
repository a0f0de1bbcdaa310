/* The C interface of normkiln. Zero a struct, set its struct_size, and write only what you use. */
#ifndef NORMKILN_NORMKILN_H
#define NORMKILN_NORMKILN_H

#include <stddef.h>
#include <stdint.h>

/* Inline C++ is hidden, as a static library's functions are, so that each shared object keeps its own kernels. */
#ifndef NORMKILN_API
#define NORMKILN_API __attribute__((visibility("hidden")))
#endif

#define NORMKILN_VERSION_MAJOR 0
#define NORMKILN_VERSION_MINOR 1
#define NORMKILN_VERSION_PATCH 0

#define NORMKILN_MAX_RANK 64
#define NORMKILN_MAX_WIDTH 268435456 /* 2^28 squares of 1e15 still add up to a finite f32 */

#ifdef __cplusplus
extern "C" {
#endif

/* The enums' last members make room for values that this release does not know, so that it can refuse them. */

typedef enum {
  NORMKILN_OK = 0,
  NORMKILN_INVALID_ARGUMENT,
  NORMKILN_SHAPE_MISMATCH,
  NORMKILN_UNSUPPORTED, /* a valid call that this library, or this machine, has no kernel for */
  NORMKILN_OUT_OF_MEMORY,
  NORMKILN_DEVICE_ERROR, /* the CUDA driver reported a failure */
  NORMKILN_STATUS_MAX_ENUM = 0x7fffffff
} normkiln_status;

typedef enum {
  NORMKILN_F32 = 1,
  NORMKILN_F16,
  NORMKILN_BF16,
  NORMKILN_F64,
  NORMKILN_I8,     /* these four are for the operands of op files that name them */
  NORMKILN_F8E4M3, /* has no infinity, and is at most 448 */
  NORMKILN_BOOL,   /* one byte, which reads as 1 unless it is 0 */
  NORMKILN_E8M0,   /* the byte e stands for 2^(e - 127), and 255 for NaN */
  NORMKILN_DTYPE_MAX_ENUM = 0x7fffffff
} normkiln_dtype;

typedef enum {
  NORMKILN_LAYER_NORM = 0,
  NORMKILN_RMS_NORM, /* has no bias, mean or dbias */
  NORMKILN_OP_MAX_ENUM = 0x7fffffff
} normkiln_op;

typedef enum { NORMKILN_CPU = 0, NORMKILN_CUDA, NORMKILN_DEVICE_MAX_ENUM = 0x7fffffff } normkiln_device;

typedef struct {
  const void *data;
  normkiln_dtype dtype; /* 0, with no data: the tensor is absent */
  int32_t rank;
  const int64_t *shape;
  const int64_t *strides; /* in elements; NULL: dense, row-major */
} normkiln_input;

typedef struct {
  void *data;
  normkiln_dtype dtype;
  int32_t rank;
  const int64_t *shape;
  const int64_t *strides;
} normkiln_output;

typedef struct {
  size_t struct_size;
  normkiln_op op;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  double eps;              /* has no default, and is taken as given */
  normkiln_input x, weight, bias;
  normkiln_output y, mean, rstd;
  normkiln_input residual; /* optional: x + residual, rounded to the dtype, is normalised in place of x */
  normkiln_output sum;     /* optional: that sum, which is the backward's x */
} normkiln_forward_args;

typedef struct {
  size_t struct_size;
  normkiln_op op;
  int32_t normalized_rank;
  double eps; /* used when mean or rstd is absent and is computed again */
  normkiln_input dy, x, weight, mean, rstd;
  normkiln_output dx, dweight, dbias; /* each optional */
  normkiln_input dsum; /* optional: the gradient that arrives through the forward's sum, to add into dx */
  int32_t accumulate;  /* if not 0, dweight and dbias are added to what they hold */
} normkiln_backward_args;

/* Calls task(closure, i) once for each i from 0 to tasks - 1, in any order and on any threads, and returns when all
 * have finished. `tasks` is never more than the context's `threads`. */
typedef void (*normkiln_task)(void *closure, int32_t index);
typedef void (*normkiln_parallel_for)(void *pool, int32_t tasks, normkiln_task task, void *closure);

/* Where a call runs. A NULL context means the CPU, this thread, and scratch memory allocated for the call. */
typedef struct {
  size_t struct_size;
  normkiln_device device;
  int32_t device_index;               /* as in cudaSetDevice(); the CPU ignores it */
  void *stream;                       /* a cudaStream_t of that device; the CPU ignores it */
  normkiln_parallel_for parallel_for; /* CUDA ignores it and the next two */
  void *pool;                         /* handed to parallel_for */
  int64_t threads;                    /* how many tasks parallel_for runs at once; 0: one */
  void *workspace; /* on the device, of any alignment, for one call at a time; with one, a call allocates nothing */
  size_t workspace_size;
} normkiln_context;

/* These return NORMKILN_OK, or an error that normkiln_last_error() describes. A refused call writes nothing. */
normkiln_status normkiln_forward(const normkiln_forward_args *args, const normkiln_context *context);
normkiln_status normkiln_backward(const normkiln_backward_args *args, const normkiln_context *context);

/* The bytes of workspace that the call needs. These look at no data pointer, and not at the context's workspace. */
normkiln_status normkiln_forward_workspace_size(const normkiln_forward_args *args, const normkiln_context *context,
                                                size_t *size);
normkiln_status normkiln_backward_workspace_size(const normkiln_backward_args *args, const normkiln_context *context,
                                                 size_t *size);

/* Describes this thread's latest error, in whichever library. The text lasts until the thread's next error. */
const char *normkiln_last_error(void);

#ifdef __cplusplus
}
#endif

#endif

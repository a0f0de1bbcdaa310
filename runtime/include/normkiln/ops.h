/* Written by normkiln-gen. */
#include <normkiln/normkiln.h>

/* clang-format off */
#ifdef __cplusplus
extern "C" {
#endif

/* adaptive_layer_norm: LayerNorm with a scale and a shift for each sample, as in diffusion transformers. */
#ifndef NORMKILN_DECLARED_A565D3FF4926206A
#define NORMKILN_DECLARED_A565D3FF4926206A
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input scale;    /* column, the op's dtype or f32; 0 if absent */
  normkiln_input shift;    /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_adaptive_layer_norm_args;
normkiln_status normkiln_adaptive_layer_norm(
    const normkiln_adaptive_layer_norm_args *args, const normkiln_context *context);
normkiln_status normkiln_adaptive_layer_norm_workspace_size(
    const normkiln_adaptive_layer_norm_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input scale;    /* column, the op's dtype or f32; read; 0 if absent */
  normkiln_input shift;    /* column, the op's dtype or f32; not read, and may be absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dscale;  /* column, the op's dtype or f32; optional, shaped as scale */
  normkiln_output dshift;  /* column, the op's dtype or f32; optional, shaped as shift */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_adaptive_layer_norm_backward_args;
normkiln_status normkiln_adaptive_layer_norm_backward(
    const normkiln_adaptive_layer_norm_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_adaptive_layer_norm_backward_workspace_size(
    const normkiln_adaptive_layer_norm_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* add_rms_norm_f32: Adds x to a residual stream that is kept in f32, and normalises the sum. */
#ifndef NORMKILN_DECLARED_BF4FFFEC58D5D198
#define NORMKILN_DECLARED_BF4FFFEC58D5D198
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input residual; /* element, f32 */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output sum;     /* element, f32 */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_add_rms_norm_f32_args;
normkiln_status normkiln_add_rms_norm_f32(
    const normkiln_add_rms_norm_f32_args *args, const normkiln_context *context);
normkiln_status normkiln_add_rms_norm_f32_workspace_size(
    const normkiln_add_rms_norm_f32_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank;   /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;          /* element, the op's dtype; read only in f64 */
  normkiln_input residual;   /* element, f32; read only in f64 */
  normkiln_input weight;     /* column, the op's dtype or f32; read; 1 if absent */
  double eps;                /* scalar */
  normkiln_input sum;        /* element, f32; read only in f32, f16, bf16 */
  normkiln_input y;          /* element, the op's dtype; not read, and may be absent */
  normkiln_input dsum;       /* element, f32; 0 if absent */
  normkiln_input dy;         /* element, the op's dtype; 0 if absent */
  normkiln_output dx;        /* element, the op's dtype; optional */
  normkiln_output dresidual; /* element, f32; optional */
  normkiln_output dweight;   /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;        /* if not 0, the gradients of columns are added to what they hold */
} normkiln_add_rms_norm_f32_backward_args;
normkiln_status normkiln_add_rms_norm_f32_backward(
    const normkiln_add_rms_norm_f32_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_add_rms_norm_f32_backward_workspace_size(
    const normkiln_add_rms_norm_f32_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* add_rms_norm_f8: Adds the residual, normalises, and quantises each row for an fp8 matmul. */
/* No backward: its output q is f8e4m3 */
#ifndef NORMKILN_DECLARED_BCE4C9BA9A250E72
#define NORMKILN_DECLARED_BCE4C9BA9A250E72
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input residual; /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output sum;     /* element, the op's dtype */
  normkiln_output q;       /* element, f8e4m3 */
  normkiln_output scale;   /* row, f32 (f64 for f64) */
} normkiln_add_rms_norm_f8_args;
normkiln_status normkiln_add_rms_norm_f8(
    const normkiln_add_rms_norm_f8_args *args, const normkiln_context *context);
normkiln_status normkiln_add_rms_norm_f8_workspace_size(
    const normkiln_add_rms_norm_f8_args *args, const normkiln_context *context, size_t *size);
#endif

/* add_rms_norm_i8: Adds the residual, normalises, and quantises each row for an int8 matmul. */
/* No backward: its output q is i8 */
#ifndef NORMKILN_DECLARED_FC583DDD56FDC4D2
#define NORMKILN_DECLARED_FC583DDD56FDC4D2
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input residual; /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output sum;     /* element, the op's dtype */
  normkiln_output q;       /* element, i8 */
  normkiln_output scale;   /* row, f32 (f64 for f64) */
} normkiln_add_rms_norm_i8_args;
normkiln_status normkiln_add_rms_norm_i8(
    const normkiln_add_rms_norm_i8_args *args, const normkiln_context *context);
normkiln_status normkiln_add_rms_norm_i8_workspace_size(
    const normkiln_add_rms_norm_i8_args *args, const normkiln_context *context, size_t *size);
#endif

/* gated_rms_norm: RMSNorm times the SiLU of a gate, as in linear attention. */
#ifndef NORMKILN_DECLARED_89D34C92B9BF1DD8
#define NORMKILN_DECLARED_89D34C92B9BF1DD8
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input gate;     /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_gated_rms_norm_args;
normkiln_status normkiln_gated_rms_norm(
    const normkiln_gated_rms_norm_args *args, const normkiln_context *context);
normkiln_status normkiln_gated_rms_norm_workspace_size(
    const normkiln_gated_rms_norm_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input gate;     /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dgate;   /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_gated_rms_norm_backward_args;
normkiln_status normkiln_gated_rms_norm_backward(
    const normkiln_gated_rms_norm_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_gated_rms_norm_backward_workspace_size(
    const normkiln_gated_rms_norm_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* gated_rms_norm_mamba: RMSNorm of x times the SiLU of a gate, rounded before the weight, as in Mamba 2. */
#ifndef NORMKILN_DECLARED_6657C218BB5450C3
#define NORMKILN_DECLARED_6657C218BB5450C3
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input gate;     /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_gated_rms_norm_mamba_args;
normkiln_status normkiln_gated_rms_norm_mamba(
    const normkiln_gated_rms_norm_mamba_args *args, const normkiln_context *context);
normkiln_status normkiln_gated_rms_norm_mamba_workspace_size(
    const normkiln_gated_rms_norm_mamba_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input gate;     /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dgate;   /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_gated_rms_norm_mamba_backward_args;
normkiln_status normkiln_gated_rms_norm_mamba_backward(
    const normkiln_gated_rms_norm_mamba_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_gated_rms_norm_mamba_backward_workspace_size(
    const normkiln_gated_rms_norm_mamba_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* gated_rms_norm_qwen: RMSNorm that rounds before and after the weight, times the SiLU of a gate, as in
 * Qwen3-Next. */
#ifndef NORMKILN_DECLARED_D90E8F6ADF570A41
#define NORMKILN_DECLARED_D90E8F6ADF570A41
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input gate;     /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_gated_rms_norm_qwen_args;
normkiln_status normkiln_gated_rms_norm_qwen(
    const normkiln_gated_rms_norm_qwen_args *args, const normkiln_context *context);
normkiln_status normkiln_gated_rms_norm_qwen_workspace_size(
    const normkiln_gated_rms_norm_qwen_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input gate;     /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dgate;   /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_gated_rms_norm_qwen_backward_args;
normkiln_status normkiln_gated_rms_norm_qwen_backward(
    const normkiln_gated_rms_norm_qwen_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_gated_rms_norm_qwen_backward_workspace_size(
    const normkiln_gated_rms_norm_qwen_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* layer_norm_heads: LayerNorm whose weight and bias may differ from head to head, as in Command R. */
#ifndef NORMKILN_DECLARED_95FD43F32BF6DAE5
#define NORMKILN_DECLARED_95FD43F32BF6DAE5
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  normkiln_input bias;     /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_layer_norm_heads_args;
normkiln_status normkiln_layer_norm_heads(
    const normkiln_layer_norm_heads_args *args, const normkiln_context *context);
normkiln_status normkiln_layer_norm_heads_workspace_size(
    const normkiln_layer_norm_heads_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  normkiln_input bias;     /* column, the op's dtype or f32; not read, and may be absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  normkiln_output dbias;   /* column, the op's dtype or f32; optional, shaped as bias */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_layer_norm_heads_backward_args;
normkiln_status normkiln_layer_norm_heads_backward(
    const normkiln_layer_norm_heads_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_layer_norm_heads_backward_workspace_size(
    const normkiln_layer_norm_heads_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* layer_norm_i8: LayerNorm that quantises each row for an int8 matmul. */
/* No backward: its output q is i8 */
#ifndef NORMKILN_DECLARED_6899ABF02F8E0176
#define NORMKILN_DECLARED_6899ABF02F8E0176
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  normkiln_input bias;     /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output q;       /* element, i8 */
  normkiln_output scale;   /* row, f32 (f64 for f64) */
} normkiln_layer_norm_i8_args;
normkiln_status normkiln_layer_norm_i8(
    const normkiln_layer_norm_i8_args *args, const normkiln_context *context);
normkiln_status normkiln_layer_norm_i8_workspace_size(
    const normkiln_layer_norm_i8_args *args, const normkiln_context *context, size_t *size);
#endif

/* rms_norm_gemma: RMSNorm that scales by one plus the weight, as Gemma does. */
#ifndef NORMKILN_DECLARED_80C306DD0EF5A072
#define NORMKILN_DECLARED_80C306DD0EF5A072
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_rms_norm_gemma_args;
normkiln_status normkiln_rms_norm_gemma(
    const normkiln_rms_norm_gemma_args *args, const normkiln_context *context);
normkiln_status normkiln_rms_norm_gemma_workspace_size(
    const normkiln_rms_norm_gemma_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 0 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_rms_norm_gemma_backward_args;
normkiln_status normkiln_rms_norm_gemma_backward(
    const normkiln_rms_norm_gemma_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_rms_norm_gemma_backward_workspace_size(
    const normkiln_rms_norm_gemma_backward_args *args, const normkiln_context *context, size_t *size);
#endif

/* rms_norm_llama: RMSNorm that rounds before it applies the weight, as Llama, Qwen, Mistral and T5 do. */
#ifndef NORMKILN_DECLARED_356C5634FAEE96CD
#define NORMKILN_DECLARED_356C5634FAEE96CD
typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_rms_norm_llama_args;
normkiln_status normkiln_rms_norm_llama(
    const normkiln_rms_norm_llama_args *args, const normkiln_context *context);
normkiln_status normkiln_rms_norm_llama_workspace_size(
    const normkiln_rms_norm_llama_args *args, const normkiln_context *context, size_t *size);

typedef struct {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; 0 if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_rms_norm_llama_backward_args;
normkiln_status normkiln_rms_norm_llama_backward(
    const normkiln_rms_norm_llama_backward_args *args, const normkiln_context *context);
normkiln_status normkiln_rms_norm_llama_backward_workspace_size(
    const normkiln_rms_norm_llama_backward_args *args, const normkiln_context *context, size_t *size);
#endif

#ifdef __cplusplus
}
#endif

#if defined(__cplusplus) && __cplusplus >= 201703L && defined(__cpp_exceptions)
#if __has_include(<normkiln/op.hpp>)
extern "C++" {
#include <normkiln/op.hpp>

namespace normkiln::ops {

#ifndef NORMKILN_DECLARED_B5BFF181688BD05D
#define NORMKILN_DECLARED_B5BFF181688BD05D
// Gives y.
NORMKILN_API inline auto adaptive_layer_norm(
    const normkiln::View &x,
    const normkiln::View &scale,
    const normkiln::View &shift,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_adaptive_layer_norm_args, 1> _call("adaptive_layer_norm", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.scale, scale);
  _call.read(_call.args.shift, shift);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_adaptive_layer_norm);
}

// Gives dx, dscale, dshift.
NORMKILN_API inline auto adaptive_layer_norm_backward(
    const normkiln::View &x,
    const normkiln::View &scale,
    const normkiln::View &shift,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_adaptive_layer_norm_backward_args, 3> _call("adaptive_layer_norm", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.scale, scale);
  _call.read(_call.args.shift, shift);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_like(_call.args.dscale, scale);
  _call.write_like(_call.args.dshift, shift);
  return _call.run(::normkiln_adaptive_layer_norm_backward);
}
#endif

#ifndef NORMKILN_DECLARED_F96F19AFBACB83DC
#define NORMKILN_DECLARED_F96F19AFBACB83DC
// Gives sum, y.
NORMKILN_API inline auto add_rms_norm_f32(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_f32_args, 2> _call("add_rms_norm_f32", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.residual, residual, NORMKILN_F32);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.sum, NORMKILN_F32);
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_add_rms_norm_f32);
}

// Gives dx, dresidual, dweight.
NORMKILN_API inline auto add_rms_norm_f32_backward(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &sum,
    const normkiln::View &y,
    const normkiln::View &dsum,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_f32_backward_args, 3> _call("add_rms_norm_f32", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.residual, residual, NORMKILN_F32);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_element(_call.args.sum, sum, NORMKILN_F32);
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dsum, dsum, NORMKILN_F32);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_element(_call.args.dresidual, NORMKILN_F32);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_add_rms_norm_f32_backward);
}
#endif

#ifndef NORMKILN_DECLARED_BFDD9364B931DE76
#define NORMKILN_DECLARED_BFDD9364B931DE76
// Gives sum, q, scale.
NORMKILN_API inline auto add_rms_norm_f8(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_f8_args, 3> _call("add_rms_norm_f8", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.residual, residual);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.sum);
  _call.write_element(_call.args.q, NORMKILN_F8E4M3);
  _call.write_row(_call.args.scale);
  return _call.run(::normkiln_add_rms_norm_f8);
}
#endif

#ifndef NORMKILN_DECLARED_D85269AF8B4EAEB9
#define NORMKILN_DECLARED_D85269AF8B4EAEB9
// Gives sum, q, scale.
NORMKILN_API inline auto add_rms_norm_i8(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_i8_args, 3> _call("add_rms_norm_i8", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.residual, residual);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.sum);
  _call.write_element(_call.args.q, NORMKILN_I8);
  _call.write_row(_call.args.scale);
  return _call.run(::normkiln_add_rms_norm_i8);
}
#endif

#ifndef NORMKILN_DECLARED_318FDCE970C837B5
#define NORMKILN_DECLARED_318FDCE970C837B5
// Gives y.
NORMKILN_API inline auto gated_rms_norm(
    const normkiln::View &x,
    const normkiln::View &gate,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_gated_rms_norm_args, 1> _call("gated_rms_norm", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.gate, gate);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_gated_rms_norm);
}

// Gives dx, dgate, dweight.
NORMKILN_API inline auto gated_rms_norm_backward(
    const normkiln::View &x,
    const normkiln::View &gate,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_gated_rms_norm_backward_args, 3> _call("gated_rms_norm", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.gate, gate);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_element(_call.args.dgate);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_gated_rms_norm_backward);
}
#endif

#ifndef NORMKILN_DECLARED_4AE23B4DC16ABB6E
#define NORMKILN_DECLARED_4AE23B4DC16ABB6E
// Gives y.
NORMKILN_API inline auto gated_rms_norm_mamba(
    const normkiln::View &x,
    const normkiln::View &gate,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_gated_rms_norm_mamba_args, 1> _call("gated_rms_norm_mamba", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.gate, gate);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_gated_rms_norm_mamba);
}

// Gives dx, dgate, dweight.
NORMKILN_API inline auto gated_rms_norm_mamba_backward(
    const normkiln::View &x,
    const normkiln::View &gate,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_gated_rms_norm_mamba_backward_args, 3> _call("gated_rms_norm_mamba", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.gate, gate);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_element(_call.args.dgate);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_gated_rms_norm_mamba_backward);
}
#endif

#ifndef NORMKILN_DECLARED_E42DBB43268217AF
#define NORMKILN_DECLARED_E42DBB43268217AF
// Gives y.
NORMKILN_API inline auto gated_rms_norm_qwen(
    const normkiln::View &x,
    const normkiln::View &gate,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_gated_rms_norm_qwen_args, 1> _call("gated_rms_norm_qwen", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.gate, gate);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_gated_rms_norm_qwen);
}

// Gives dx, dgate, dweight.
NORMKILN_API inline auto gated_rms_norm_qwen_backward(
    const normkiln::View &x,
    const normkiln::View &gate,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_gated_rms_norm_qwen_backward_args, 3> _call("gated_rms_norm_qwen", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.gate, gate);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_element(_call.args.dgate);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_gated_rms_norm_qwen_backward);
}
#endif

#ifndef NORMKILN_DECLARED_65C5065F6342B097
#define NORMKILN_DECLARED_65C5065F6342B097
// Gives y.
NORMKILN_API inline auto layer_norm_heads(
    const normkiln::View &x,
    const normkiln::View &weight,
    const normkiln::View &bias,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_layer_norm_heads_args, 1> _call("layer_norm_heads", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.read(_call.args.bias, bias);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_layer_norm_heads);
}

// Gives dx, dweight, dbias.
NORMKILN_API inline auto layer_norm_heads_backward(
    const normkiln::View &x,
    const normkiln::View &weight,
    const normkiln::View &bias,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_layer_norm_heads_backward_args, 3> _call("layer_norm_heads", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.read(_call.args.bias, bias);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_like(_call.args.dweight, weight);
  _call.write_like(_call.args.dbias, bias);
  return _call.run(::normkiln_layer_norm_heads_backward);
}
#endif

#ifndef NORMKILN_DECLARED_D69262F598EC874B
#define NORMKILN_DECLARED_D69262F598EC874B
// Gives q, scale.
NORMKILN_API inline auto layer_norm_i8(
    const normkiln::View &x,
    const normkiln::View &weight,
    const normkiln::View &bias,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_layer_norm_i8_args, 2> _call("layer_norm_i8", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.read(_call.args.bias, bias);
  _call.args.eps = eps;
  _call.write_element(_call.args.q, NORMKILN_I8);
  _call.write_row(_call.args.scale);
  return _call.run(::normkiln_layer_norm_i8);
}
#endif

#ifndef NORMKILN_DECLARED_6711C04B7C055AE4
#define NORMKILN_DECLARED_6711C04B7C055AE4
// Gives y.
NORMKILN_API inline auto rms_norm_gemma(
    const normkiln::View &x,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_rms_norm_gemma_args, 1> _call("rms_norm_gemma", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_rms_norm_gemma);
}

// Gives dx, dweight.
NORMKILN_API inline auto rms_norm_gemma_backward(
    const normkiln::View &x,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_rms_norm_gemma_backward_args, 2> _call("rms_norm_gemma", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_rms_norm_gemma_backward);
}
#endif

#ifndef NORMKILN_DECLARED_B5559CF5EAF6AA1E
#define NORMKILN_DECLARED_B5559CF5EAF6AA1E
// Gives y.
NORMKILN_API inline auto rms_norm_llama(
    const normkiln::View &x,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_rms_norm_llama_args, 1> _call("rms_norm_llama", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_rms_norm_llama);
}

// Gives dx, dweight.
NORMKILN_API inline auto rms_norm_llama_backward(
    const normkiln::View &x,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_rms_norm_llama_backward_args, 2> _call("rms_norm_llama", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_rms_norm_llama_backward);
}
#endif

}  // namespace normkiln::ops
}
#endif
#endif

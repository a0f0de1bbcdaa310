/* Written by normkiln-gen. */
#include <normkiln/normkiln.h>

/* clang-format off */
#ifdef __cplusplus
extern "C" {
#endif

/* adaptive_layer_norm: LayerNorm with a scale and a shift for each sample, as in diffusion transformers. */
#ifndef NORMKILN_DECLARED_8C53638B0524C09B
#define NORMKILN_DECLARED_8C53638B0524C09B
typedef struct normkiln_adaptive_layer_norm_args_203e32c4f54ff50b {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input scale;    /* column, the op's dtype or f32; 0 if absent */
  normkiln_input shift;    /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_adaptive_layer_norm_args;
normkiln_status normkiln_adaptive_layer_norm(
    const normkiln_adaptive_layer_norm_args *args, const normkiln_context *context)
    __asm__("normkiln_adaptive_layer_norm_203e32c4f54ff50b");
normkiln_status normkiln_adaptive_layer_norm_workspace_size(
    const normkiln_adaptive_layer_norm_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_adaptive_layer_norm_workspace_size_203e32c4f54ff50b");

typedef struct normkiln_adaptive_layer_norm_backward_args_203e32c4f54ff50b {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input scale;    /* column, the op's dtype or f32; read; 0 if absent */
  normkiln_input shift;    /* column, the op's dtype or f32; not read, and may be absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dscale;  /* column, the op's dtype or f32; optional, shaped as scale */
  normkiln_output dshift;  /* column, the op's dtype or f32; optional, shaped as shift */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_adaptive_layer_norm_backward_args;
normkiln_status normkiln_adaptive_layer_norm_backward(
    const normkiln_adaptive_layer_norm_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_adaptive_layer_norm_backward_203e32c4f54ff50b");
normkiln_status normkiln_adaptive_layer_norm_backward_workspace_size(
    const normkiln_adaptive_layer_norm_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_adaptive_layer_norm_backward_workspace_size_203e32c4f54ff50b");
#endif

/* add_adaptive_layer_norm: A diffusion transformer's gated add to the residual, which may be f32, and its
 * modulated LayerNorm. */
#ifndef NORMKILN_DECLARED_969D611296D09734
#define NORMKILN_DECLARED_969D611296D09734
typedef struct normkiln_add_adaptive_layer_norm_args_519ec1a78fc411ab {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input residual; /* element, "either": all such have the op's dtype, or all f32 */
  normkiln_input gate;     /* column, the op's dtype or f32; 1 if absent */
  normkiln_input scale;    /* column, the op's dtype or f32; 0 if absent */
  normkiln_input shift;    /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output sum;     /* element, "either": all such have the op's dtype, or all f32 */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_add_adaptive_layer_norm_args;
normkiln_status normkiln_add_adaptive_layer_norm(
    const normkiln_add_adaptive_layer_norm_args *args, const normkiln_context *context)
    __asm__("normkiln_add_adaptive_layer_norm_519ec1a78fc411ab");
normkiln_status normkiln_add_adaptive_layer_norm_workspace_size(
    const normkiln_add_adaptive_layer_norm_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_adaptive_layer_norm_workspace_size_519ec1a78fc411ab");

typedef struct normkiln_add_adaptive_layer_norm_backward_args_519ec1a78fc411ab {
  size_t struct_size;
  int32_t normalized_rank;   /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;          /* element, the op's dtype; read */
  normkiln_input residual;   /* element, "either": all such have the op's dtype, or all f32; read */
  normkiln_input gate;       /* column, the op's dtype or f32; read; 1 if absent */
  normkiln_input scale;      /* column, the op's dtype or f32; read; 0 if absent */
  normkiln_input shift;      /* column, the op's dtype or f32; not read, and may be absent */
  double eps;                /* scalar */
  normkiln_input sum;        /* element, "either": all such have the op's dtype, or all f32; not read, and may be absent */
  normkiln_input y;          /* element, the op's dtype; not read, and may be absent */
  normkiln_input dsum;       /* element, "either": all such have the op's dtype, or all f32; adds nothing if absent */
  normkiln_input dy;         /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;        /* element, the op's dtype; optional */
  normkiln_output dresidual; /* element, "either": all such have the op's dtype, or all f32; optional */
  normkiln_output dgate;     /* column, the op's dtype or f32; optional, shaped as gate */
  normkiln_output dscale;    /* column, the op's dtype or f32; optional, shaped as scale */
  normkiln_output dshift;    /* column, the op's dtype or f32; optional, shaped as shift */
  int32_t accumulate;        /* if not 0, the gradients of columns are added to what they hold */
} normkiln_add_adaptive_layer_norm_backward_args;
normkiln_status normkiln_add_adaptive_layer_norm_backward(
    const normkiln_add_adaptive_layer_norm_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_add_adaptive_layer_norm_backward_519ec1a78fc411ab");
normkiln_status normkiln_add_adaptive_layer_norm_backward_workspace_size(
    const normkiln_add_adaptive_layer_norm_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_adaptive_layer_norm_backward_workspace_size_519ec1a78fc411ab");
#endif

/* add_rms_norm_f32: Adds x to a residual stream that is kept in f32, and normalises the sum. */
#ifndef NORMKILN_DECLARED_968B47DF49423F7F
#define NORMKILN_DECLARED_968B47DF49423F7F
typedef struct normkiln_add_rms_norm_f32_args_8a37739e466bce2a {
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
    const normkiln_add_rms_norm_f32_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_f32_8a37739e466bce2a");
normkiln_status normkiln_add_rms_norm_f32_workspace_size(
    const normkiln_add_rms_norm_f32_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_f32_workspace_size_8a37739e466bce2a");

typedef struct normkiln_add_rms_norm_f32_backward_args_8a37739e466bce2a {
  size_t struct_size;
  int32_t normalized_rank;   /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;          /* element, the op's dtype; read only in f64 */
  normkiln_input residual;   /* element, f32; read only in f64 */
  normkiln_input weight;     /* column, the op's dtype or f32; read; 1 if absent */
  double eps;                /* scalar */
  normkiln_input sum;        /* element, f32; read only in f32, f16, bf16 */
  normkiln_input y;          /* element, the op's dtype; not read, and may be absent */
  normkiln_input dsum;       /* element, f32; adds nothing if absent */
  normkiln_input dy;         /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;        /* element, the op's dtype; optional */
  normkiln_output dresidual; /* element, f32; optional */
  normkiln_output dweight;   /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;        /* if not 0, the gradients of columns are added to what they hold */
} normkiln_add_rms_norm_f32_backward_args;
normkiln_status normkiln_add_rms_norm_f32_backward(
    const normkiln_add_rms_norm_f32_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_f32_backward_8a37739e466bce2a");
normkiln_status normkiln_add_rms_norm_f32_backward_workspace_size(
    const normkiln_add_rms_norm_f32_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_f32_backward_workspace_size_8a37739e466bce2a");
#endif

/* add_rms_norm_f8: Adds the residual, normalises, and quantises each row for an fp8 matmul. */
/* No backward: its output q is f8e4m3 */
#ifndef NORMKILN_DECLARED_AA37CF422EFD2432
#define NORMKILN_DECLARED_AA37CF422EFD2432
typedef struct normkiln_add_rms_norm_f8_args_f207ff489b2eacfe {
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
    const normkiln_add_rms_norm_f8_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_f8_f207ff489b2eacfe");
normkiln_status normkiln_add_rms_norm_f8_workspace_size(
    const normkiln_add_rms_norm_f8_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_f8_workspace_size_f207ff489b2eacfe");
#endif

/* add_rms_norm_f8_blocks: Adds the residual, normalises, and quantises each block of 128 columns for an fp8
 * matmul. */
/* No backward: its output q is f8e4m3 */
#ifndef NORMKILN_DECLARED_213ADBF8E7E9F5DD
#define NORMKILN_DECLARED_213ADBF8E7E9F5DD
typedef struct normkiln_add_rms_norm_f8_blocks_args_a962c92bb503a272 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input residual; /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output sum;     /* element, the op's dtype */
  normkiln_output q;       /* element, f8e4m3 */
  normkiln_output scale;   /* group of 128 columns, f32 (f64 for f64) */
} normkiln_add_rms_norm_f8_blocks_args;
normkiln_status normkiln_add_rms_norm_f8_blocks(
    const normkiln_add_rms_norm_f8_blocks_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_f8_blocks_a962c92bb503a272");
normkiln_status normkiln_add_rms_norm_f8_blocks_workspace_size(
    const normkiln_add_rms_norm_f8_blocks_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_f8_blocks_workspace_size_a962c92bb503a272");
#endif

/* add_rms_norm_i8: Adds the residual, normalises, and quantises each row for an int8 matmul. */
/* No backward: its output q is i8 */
#ifndef NORMKILN_DECLARED_A5D00BF8D4412277
#define NORMKILN_DECLARED_A5D00BF8D4412277
typedef struct normkiln_add_rms_norm_i8_args_bd0e2fb4b0052361 {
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
    const normkiln_add_rms_norm_i8_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_i8_bd0e2fb4b0052361");
normkiln_status normkiln_add_rms_norm_i8_workspace_size(
    const normkiln_add_rms_norm_i8_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_i8_workspace_size_bd0e2fb4b0052361");
#endif

/* add_rms_norm_llama: Adds the residual, which may be f32, and normalises the sum as Llama does. */
#ifndef NORMKILN_DECLARED_F557CD8A321779BA
#define NORMKILN_DECLARED_F557CD8A321779BA
typedef struct normkiln_add_rms_norm_llama_args_2aa5d626126cd6e9 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input residual; /* element, "either": all such have the op's dtype, or all f32 */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output sum;     /* element, "either": all such have the op's dtype, or all f32 */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_add_rms_norm_llama_args;
normkiln_status normkiln_add_rms_norm_llama(
    const normkiln_add_rms_norm_llama_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_llama_2aa5d626126cd6e9");
normkiln_status normkiln_add_rms_norm_llama_workspace_size(
    const normkiln_add_rms_norm_llama_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_llama_workspace_size_2aa5d626126cd6e9");

typedef struct normkiln_add_rms_norm_llama_backward_args_2aa5d626126cd6e9 {
  size_t struct_size;
  int32_t normalized_rank;   /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;          /* element, the op's dtype; not read, and may be absent */
  normkiln_input residual;   /* element, "either": all such have the op's dtype, or all f32; not read, and may be absent */
  normkiln_input weight;     /* column, the op's dtype or f32; read; 1 if absent */
  double eps;                /* scalar */
  normkiln_input sum;        /* element, "either": all such have the op's dtype, or all f32; read */
  normkiln_input y;          /* element, the op's dtype; not read, and may be absent */
  normkiln_input dsum;       /* element, "either": all such have the op's dtype, or all f32; adds nothing if absent */
  normkiln_input dy;         /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;        /* element, the op's dtype; optional */
  normkiln_output dresidual; /* element, "either": all such have the op's dtype, or all f32; optional */
  normkiln_output dweight;   /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;        /* if not 0, the gradients of columns are added to what they hold */
} normkiln_add_rms_norm_llama_backward_args;
normkiln_status normkiln_add_rms_norm_llama_backward(
    const normkiln_add_rms_norm_llama_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_add_rms_norm_llama_backward_2aa5d626126cd6e9");
normkiln_status normkiln_add_rms_norm_llama_backward_workspace_size(
    const normkiln_add_rms_norm_llama_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_add_rms_norm_llama_backward_workspace_size_2aa5d626126cd6e9");
#endif

/* gated_rms_norm: RMSNorm times the SiLU of a gate, as in linear attention. */
#ifndef NORMKILN_DECLARED_6E743BA2B3FCD0E0
#define NORMKILN_DECLARED_6E743BA2B3FCD0E0
typedef struct normkiln_gated_rms_norm_args_163b655cb8e719db {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input gate;     /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_gated_rms_norm_args;
normkiln_status normkiln_gated_rms_norm(
    const normkiln_gated_rms_norm_args *args, const normkiln_context *context)
    __asm__("normkiln_gated_rms_norm_163b655cb8e719db");
normkiln_status normkiln_gated_rms_norm_workspace_size(
    const normkiln_gated_rms_norm_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_gated_rms_norm_workspace_size_163b655cb8e719db");

typedef struct normkiln_gated_rms_norm_backward_args_163b655cb8e719db {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input gate;     /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dgate;   /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_gated_rms_norm_backward_args;
normkiln_status normkiln_gated_rms_norm_backward(
    const normkiln_gated_rms_norm_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_gated_rms_norm_backward_163b655cb8e719db");
normkiln_status normkiln_gated_rms_norm_backward_workspace_size(
    const normkiln_gated_rms_norm_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_gated_rms_norm_backward_workspace_size_163b655cb8e719db");
#endif

/* gated_rms_norm_mamba: RMSNorm of x times the SiLU of a gate, rounded before the weight, as in Mamba 2. */
#ifndef NORMKILN_DECLARED_DEF6A29137FEF6DB
#define NORMKILN_DECLARED_DEF6A29137FEF6DB
typedef struct normkiln_gated_rms_norm_mamba_args_f5c608e505bc2e99 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input gate;     /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_gated_rms_norm_mamba_args;
normkiln_status normkiln_gated_rms_norm_mamba(
    const normkiln_gated_rms_norm_mamba_args *args, const normkiln_context *context)
    __asm__("normkiln_gated_rms_norm_mamba_f5c608e505bc2e99");
normkiln_status normkiln_gated_rms_norm_mamba_workspace_size(
    const normkiln_gated_rms_norm_mamba_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_gated_rms_norm_mamba_workspace_size_f5c608e505bc2e99");

typedef struct normkiln_gated_rms_norm_mamba_backward_args_f5c608e505bc2e99 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input gate;     /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dgate;   /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_gated_rms_norm_mamba_backward_args;
normkiln_status normkiln_gated_rms_norm_mamba_backward(
    const normkiln_gated_rms_norm_mamba_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_gated_rms_norm_mamba_backward_f5c608e505bc2e99");
normkiln_status normkiln_gated_rms_norm_mamba_backward_workspace_size(
    const normkiln_gated_rms_norm_mamba_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_gated_rms_norm_mamba_backward_workspace_size_f5c608e505bc2e99");
#endif

/* gated_rms_norm_qwen: RMSNorm that rounds before and after the weight, times the SiLU of a gate, as in
 * Qwen3-Next. */
#ifndef NORMKILN_DECLARED_3F61C37F3AE069D5
#define NORMKILN_DECLARED_3F61C37F3AE069D5
typedef struct normkiln_gated_rms_norm_qwen_args_875bf0afee0c9bc7 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input gate;     /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_gated_rms_norm_qwen_args;
normkiln_status normkiln_gated_rms_norm_qwen(
    const normkiln_gated_rms_norm_qwen_args *args, const normkiln_context *context)
    __asm__("normkiln_gated_rms_norm_qwen_875bf0afee0c9bc7");
normkiln_status normkiln_gated_rms_norm_qwen_workspace_size(
    const normkiln_gated_rms_norm_qwen_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_gated_rms_norm_qwen_workspace_size_875bf0afee0c9bc7");

typedef struct normkiln_gated_rms_norm_qwen_backward_args_875bf0afee0c9bc7 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input gate;     /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dgate;   /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_gated_rms_norm_qwen_backward_args;
normkiln_status normkiln_gated_rms_norm_qwen_backward(
    const normkiln_gated_rms_norm_qwen_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_gated_rms_norm_qwen_backward_875bf0afee0c9bc7");
normkiln_status normkiln_gated_rms_norm_qwen_backward_workspace_size(
    const normkiln_gated_rms_norm_qwen_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_gated_rms_norm_qwen_backward_workspace_size_875bf0afee0c9bc7");
#endif

/* layer_norm_heads: LayerNorm whose weight and bias may differ from head to head, as in Command R. */
#ifndef NORMKILN_DECLARED_239FAC996BE4A1B8
#define NORMKILN_DECLARED_239FAC996BE4A1B8
typedef struct normkiln_layer_norm_heads_args_92fc66777ad72d19 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  normkiln_input bias;     /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_layer_norm_heads_args;
normkiln_status normkiln_layer_norm_heads(
    const normkiln_layer_norm_heads_args *args, const normkiln_context *context)
    __asm__("normkiln_layer_norm_heads_92fc66777ad72d19");
normkiln_status normkiln_layer_norm_heads_workspace_size(
    const normkiln_layer_norm_heads_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_layer_norm_heads_workspace_size_92fc66777ad72d19");

typedef struct normkiln_layer_norm_heads_backward_args_92fc66777ad72d19 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  normkiln_input bias;     /* column, the op's dtype or f32; not read, and may be absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  normkiln_output dbias;   /* column, the op's dtype or f32; optional, shaped as bias */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_layer_norm_heads_backward_args;
normkiln_status normkiln_layer_norm_heads_backward(
    const normkiln_layer_norm_heads_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_layer_norm_heads_backward_92fc66777ad72d19");
normkiln_status normkiln_layer_norm_heads_backward_workspace_size(
    const normkiln_layer_norm_heads_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_layer_norm_heads_backward_workspace_size_92fc66777ad72d19");
#endif

/* layer_norm_i8: LayerNorm that quantises each row for an int8 matmul. */
/* No backward: its output q is i8 */
#ifndef NORMKILN_DECLARED_4FE3DEEB10186F50
#define NORMKILN_DECLARED_4FE3DEEB10186F50
typedef struct normkiln_layer_norm_i8_args_008612006643c741 {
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
    const normkiln_layer_norm_i8_args *args, const normkiln_context *context)
    __asm__("normkiln_layer_norm_i8_008612006643c741");
normkiln_status normkiln_layer_norm_i8_workspace_size(
    const normkiln_layer_norm_i8_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_layer_norm_i8_workspace_size_008612006643c741");
#endif

/* rms_norm_gemma: RMSNorm that scales by one plus the weight, as Gemma does. */
#ifndef NORMKILN_DECLARED_EC08F1DC3079A729
#define NORMKILN_DECLARED_EC08F1DC3079A729
typedef struct normkiln_rms_norm_gemma_args_c109e4a04ce7b67a {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 0 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_rms_norm_gemma_args;
normkiln_status normkiln_rms_norm_gemma(
    const normkiln_rms_norm_gemma_args *args, const normkiln_context *context)
    __asm__("normkiln_rms_norm_gemma_c109e4a04ce7b67a");
normkiln_status normkiln_rms_norm_gemma_workspace_size(
    const normkiln_rms_norm_gemma_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_rms_norm_gemma_workspace_size_c109e4a04ce7b67a");

typedef struct normkiln_rms_norm_gemma_backward_args_c109e4a04ce7b67a {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 0 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_rms_norm_gemma_backward_args;
normkiln_status normkiln_rms_norm_gemma_backward(
    const normkiln_rms_norm_gemma_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_rms_norm_gemma_backward_c109e4a04ce7b67a");
normkiln_status normkiln_rms_norm_gemma_backward_workspace_size(
    const normkiln_rms_norm_gemma_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_rms_norm_gemma_backward_workspace_size_c109e4a04ce7b67a");
#endif

/* rms_norm_llama: RMSNorm that rounds before it applies the weight, as Llama, Qwen, Mistral and T5 do. */
#ifndef NORMKILN_DECLARED_A427E7361D21FA69
#define NORMKILN_DECLARED_A427E7361D21FA69
typedef struct normkiln_rms_norm_llama_args_edf9fb124f828a62 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_rms_norm_llama_args;
normkiln_status normkiln_rms_norm_llama(
    const normkiln_rms_norm_llama_args *args, const normkiln_context *context)
    __asm__("normkiln_rms_norm_llama_edf9fb124f828a62");
normkiln_status normkiln_rms_norm_llama_workspace_size(
    const normkiln_rms_norm_llama_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_rms_norm_llama_workspace_size_edf9fb124f828a62");

typedef struct normkiln_rms_norm_llama_backward_args_edf9fb124f828a62 {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_rms_norm_llama_backward_args;
normkiln_status normkiln_rms_norm_llama_backward(
    const normkiln_rms_norm_llama_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_rms_norm_llama_backward_edf9fb124f828a62");
normkiln_status normkiln_rms_norm_llama_backward_workspace_size(
    const normkiln_rms_norm_llama_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_rms_norm_llama_backward_workspace_size_edf9fb124f828a62");
#endif

/* rms_norm_rope: Normalises each head as Qwen3 does, and applies its rotary position embedding. */
#ifndef NORMKILN_DECLARED_ED71DAEC7DB8C020
#define NORMKILN_DECLARED_ED71DAEC7DB8C020
typedef struct normkiln_rms_norm_rope_args_5869aec53d4409fa {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype */
  normkiln_input weight;   /* column, the op's dtype or f32; 1 if absent */
  normkiln_input cos;      /* column, the op's dtype or f32 */
  normkiln_input sin;      /* column, the op's dtype or f32 */
  double eps;              /* scalar */
  normkiln_output y;       /* element, the op's dtype */
} normkiln_rms_norm_rope_args;
normkiln_status normkiln_rms_norm_rope(
    const normkiln_rms_norm_rope_args *args, const normkiln_context *context)
    __asm__("normkiln_rms_norm_rope_5869aec53d4409fa");
normkiln_status normkiln_rms_norm_rope_workspace_size(
    const normkiln_rms_norm_rope_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_rms_norm_rope_workspace_size_5869aec53d4409fa");

typedef struct normkiln_rms_norm_rope_backward_args_5869aec53d4409fa {
  size_t struct_size;
  int32_t normalized_rank; /* how many trailing dimensions are normalised; 0: one */
  normkiln_input x;        /* element, the op's dtype; read */
  normkiln_input weight;   /* column, the op's dtype or f32; read; 1 if absent */
  normkiln_input cos;      /* column, the op's dtype or f32; read */
  normkiln_input sin;      /* column, the op's dtype or f32; read */
  double eps;              /* scalar */
  normkiln_input y;        /* element, the op's dtype; not read, and may be absent */
  normkiln_input dy;       /* element, the op's dtype; adds nothing if absent */
  normkiln_output dx;      /* element, the op's dtype; optional */
  normkiln_output dweight; /* column, the op's dtype or f32; optional, shaped as weight */
  normkiln_output dcos;    /* column, the op's dtype or f32; optional, shaped as cos */
  normkiln_output dsin;    /* column, the op's dtype or f32; optional, shaped as sin */
  int32_t accumulate;      /* if not 0, the gradients of columns are added to what they hold */
} normkiln_rms_norm_rope_backward_args;
normkiln_status normkiln_rms_norm_rope_backward(
    const normkiln_rms_norm_rope_backward_args *args, const normkiln_context *context)
    __asm__("normkiln_rms_norm_rope_backward_5869aec53d4409fa");
normkiln_status normkiln_rms_norm_rope_backward_workspace_size(
    const normkiln_rms_norm_rope_backward_args *args, const normkiln_context *context, size_t *size)
    __asm__("normkiln_rms_norm_rope_backward_workspace_size_5869aec53d4409fa");
#endif

#ifdef __cplusplus
}
#endif

#if defined(__cplusplus) && __cplusplus >= 201703L && defined(__cpp_exceptions)
#if __has_include(<normkiln/op.hpp>)
extern "C++" {
#include <normkiln/op.hpp>

namespace normkiln::ops {

#ifndef NORMKILN_DECLARED_E5FA6CE8A89AD1DB
#define NORMKILN_DECLARED_E5FA6CE8A89AD1DB
inline namespace op_203e32c4f54ff50b {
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
}
#endif

#ifndef NORMKILN_DECLARED_7993764B84D92473
#define NORMKILN_DECLARED_7993764B84D92473
inline namespace op_519ec1a78fc411ab {
// Gives sum, y.
NORMKILN_API inline auto add_adaptive_layer_norm(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &gate,
    const normkiln::View &scale,
    const normkiln::View &shift,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_adaptive_layer_norm_args, 2> _call("add_adaptive_layer_norm", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_either(_call.args.residual, residual);
  _call.read(_call.args.gate, gate);
  _call.read(_call.args.scale, scale);
  _call.read(_call.args.shift, shift);
  _call.args.eps = eps;
  _call.write_either(_call.args.sum);
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_add_adaptive_layer_norm);
}

// Gives dx, dresidual, dgate, dscale, dshift.
NORMKILN_API inline auto add_adaptive_layer_norm_backward(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &gate,
    const normkiln::View &scale,
    const normkiln::View &shift,
    double eps,
    const normkiln::View &sum,
    const normkiln::View &y,
    const normkiln::View &dsum,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_adaptive_layer_norm_backward_args, 5> _call("add_adaptive_layer_norm", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_either(_call.args.residual, residual);
  _call.read(_call.args.gate, gate);
  _call.read(_call.args.scale, scale);
  _call.read(_call.args.shift, shift);
  _call.args.eps = eps;
  _call.read_either(_call.args.sum, sum);
  _call.read_element(_call.args.y, y);
  _call.read_either(_call.args.dsum, dsum);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_either(_call.args.dresidual);
  _call.write_like(_call.args.dgate, gate);
  _call.write_like(_call.args.dscale, scale);
  _call.write_like(_call.args.dshift, shift);
  return _call.run(::normkiln_add_adaptive_layer_norm_backward);
}
}
#endif

#ifndef NORMKILN_DECLARED_9AA664E0881B7F87
#define NORMKILN_DECLARED_9AA664E0881B7F87
inline namespace op_8a37739e466bce2a {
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
}
#endif

#ifndef NORMKILN_DECLARED_DDDA46938448F5F8
#define NORMKILN_DECLARED_DDDA46938448F5F8
inline namespace op_f207ff489b2eacfe {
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
}
#endif

#ifndef NORMKILN_DECLARED_194B7570CA47C94F
#define NORMKILN_DECLARED_194B7570CA47C94F
inline namespace op_a962c92bb503a272 {
// Gives sum, q, scale.
NORMKILN_API inline auto add_rms_norm_f8_blocks(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_f8_blocks_args, 3> _call("add_rms_norm_f8_blocks", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_element(_call.args.residual, residual);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_element(_call.args.sum);
  _call.write_element(_call.args.q, NORMKILN_F8E4M3);
  _call.write_groups(_call.args.scale, 128);
  return _call.run(::normkiln_add_rms_norm_f8_blocks);
}
}
#endif

#ifndef NORMKILN_DECLARED_B2B5410BE376E561
#define NORMKILN_DECLARED_B2B5410BE376E561
inline namespace op_bd0e2fb4b0052361 {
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
}
#endif

#ifndef NORMKILN_DECLARED_1E97834FE472BD26
#define NORMKILN_DECLARED_1E97834FE472BD26
inline namespace op_2aa5d626126cd6e9 {
// Gives sum, y.
NORMKILN_API inline auto add_rms_norm_llama(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_llama_args, 2> _call("add_rms_norm_llama", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_either(_call.args.residual, residual);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.write_either(_call.args.sum);
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_add_rms_norm_llama);
}

// Gives dx, dresidual, dweight.
NORMKILN_API inline auto add_rms_norm_llama_backward(
    const normkiln::View &x,
    const normkiln::View &residual,
    const normkiln::View &weight,
    double eps,
    const normkiln::View &sum,
    const normkiln::View &y,
    const normkiln::View &dsum,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_add_rms_norm_llama_backward_args, 3> _call("add_rms_norm_llama", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read_either(_call.args.residual, residual);
  _call.read(_call.args.weight, weight);
  _call.args.eps = eps;
  _call.read_either(_call.args.sum, sum);
  _call.read_element(_call.args.y, y);
  _call.read_either(_call.args.dsum, dsum);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_either(_call.args.dresidual);
  _call.write_like(_call.args.dweight, weight);
  return _call.run(::normkiln_add_rms_norm_llama_backward);
}
}
#endif

#ifndef NORMKILN_DECLARED_1AAD4614AB666998
#define NORMKILN_DECLARED_1AAD4614AB666998
inline namespace op_163b655cb8e719db {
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
}
#endif

#ifndef NORMKILN_DECLARED_68F1EF7519CC937E
#define NORMKILN_DECLARED_68F1EF7519CC937E
inline namespace op_f5c608e505bc2e99 {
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
}
#endif

#ifndef NORMKILN_DECLARED_91A0E1B23492DAB9
#define NORMKILN_DECLARED_91A0E1B23492DAB9
inline namespace op_875bf0afee0c9bc7 {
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
}
#endif

#ifndef NORMKILN_DECLARED_38606476ADA5591E
#define NORMKILN_DECLARED_38606476ADA5591E
inline namespace op_92fc66777ad72d19 {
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
}
#endif

#ifndef NORMKILN_DECLARED_68C81032D7BDAFE0
#define NORMKILN_DECLARED_68C81032D7BDAFE0
inline namespace op_008612006643c741 {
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
}
#endif

#ifndef NORMKILN_DECLARED_EF74E8D82B25F3F8
#define NORMKILN_DECLARED_EF74E8D82B25F3F8
inline namespace op_c109e4a04ce7b67a {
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
}
#endif

#ifndef NORMKILN_DECLARED_E60885D7D6E3A56A
#define NORMKILN_DECLARED_E60885D7D6E3A56A
inline namespace op_edf9fb124f828a62 {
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
}
#endif

#ifndef NORMKILN_DECLARED_26378A8C876BBA60
#define NORMKILN_DECLARED_26378A8C876BBA60
inline namespace op_5869aec53d4409fa {
// Gives y.
NORMKILN_API inline auto rms_norm_rope(
    const normkiln::View &x,
    const normkiln::View &weight,
    const normkiln::View &cos,
    const normkiln::View &sin,
    double eps,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_rms_norm_rope_args, 1> _call("rms_norm_rope", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.read(_call.args.cos, cos);
  _call.read(_call.args.sin, sin);
  _call.args.eps = eps;
  _call.write_element(_call.args.y);
  return _call.run(::normkiln_rms_norm_rope);
}

// Gives dx, dweight, dcos, dsin.
NORMKILN_API inline auto rms_norm_rope_backward(
    const normkiln::View &x,
    const normkiln::View &weight,
    const normkiln::View &cos,
    const normkiln::View &sin,
    double eps,
    const normkiln::View &y,
    const normkiln::View &dy,
    int normalized_rank = 1, const normkiln_context *_context = nullptr) {
  normkiln::detail::OpCall<::normkiln_rms_norm_rope_backward_args, 4> _call("rms_norm_rope", normalized_rank, _context);
  _call.read_element(_call.args.x, x);
  _call.read(_call.args.weight, weight);
  _call.read(_call.args.cos, cos);
  _call.read(_call.args.sin, sin);
  _call.args.eps = eps;
  _call.read_element(_call.args.y, y);
  _call.read_element(_call.args.dy, dy);
  _call.write_element(_call.args.dx);
  _call.write_like(_call.args.dweight, weight);
  _call.write_like(_call.args.dcos, cos);
  _call.write_like(_call.args.dsin, sin);
  return _call.run(::normkiln_rms_norm_rope_backward);
}
}
#endif

}  // namespace normkiln::ops
}
#endif
#endif

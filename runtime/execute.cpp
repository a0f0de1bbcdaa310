#include "runtime/execute.h"

#include <cstdlib>

#include "runtime/call/error.h"
#include "runtime/call/scratch.h"
#include "runtime/cpu/passes.h"
#include "runtime/cuda/passes.h"

namespace normkiln::internal {
namespace {

constexpr size_t kStackScratch = 16 << 10;

bool is_empty(const Call &call) { return call.x.last == 0; }

// Flattened into one function, which shortens the time that a call adds to its kernel. What is rare is marked noinline.
template <typename Pass, typename Args>
[[gnu::flatten, gnu::noinline]] normkiln_status run_pass(const Args *args, const normkiln_context *context,
                                                         const Dispatch &dispatch) {
  Call call;
  NORMKILN_TRY(describe(args, context, call));
  if (call.context.device == NORMKILN_CUDA) return run_on_cuda(call, dispatch);
  if (is_empty(call)) {
    NORMKILN_TRY(check_memory(call, 0));
    fill_empty_outputs(call);
    return NORMKILN_OK;
  }
  RowRunner rows;
  NORMKILN_TRY(rows.plan(call, dispatch));
  const Pass pass(call, rows);
  const size_t bytes = workspace_for(pass.scratch_bytes());
  NORMKILN_TRY(check_memory(call, bytes));

  std::array<std::byte, kStackScratch> on_stack;
  void *memory = call.context.workspace != nullptr ? call.context.workspace : on_stack.data();
  void *allocated = nullptr;
  if (call.context.workspace == nullptr && bytes > on_stack.size()) {
    memory = allocated = std::malloc(bytes);
    if (allocated == nullptr)
      return NORMKILN_FAIL(NORMKILN_OUT_OF_MEMORY, "cannot allocate %zu bytes of scratch memory", bytes);
  }
  pass.run(aligned(memory));
  if (allocated != nullptr) std::free(allocated);
  return NORMKILN_OK;
}

normkiln_status library_dispatch(Dispatch &dispatch) {
  dispatch.table = &normkiln_kernel_table;
  return this_machine(dispatch.machine);
}

template <typename Args>
normkiln_status run_in_library(const Args *args, const normkiln_context *context) {
  Dispatch dispatch;
  NORMKILN_TRY(library_dispatch(dispatch));
  return execute(args, context, dispatch);
}

template <typename Args>
normkiln_status named(normkiln_status status, const Args *args) {
  if (status == NORMKILN_OK) [[likely]]
    return status;
  const bool has_op = args != nullptr && args->struct_size >= offsetof(Args, normalized_rank);
  name_error_after(name_of(has_op ? args->op : NORMKILN_LAYER_NORM));
  return status;
}

template <typename Pass, typename Args>
[[gnu::cold]] normkiln_status measure_workspace(const Args *args, const normkiln_context *context, size_t *size) {
  if (size == nullptr) return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "size is null; expected a place for the result");
  Dispatch dispatch;
  NORMKILN_TRY(library_dispatch(dispatch));
  Call call;
  NORMKILN_TRY(describe(args, context, call));
  if (call.context.device == NORMKILN_CUDA) return cuda_workspace_size(call, dispatch, *size);
  RowRunner rows;
  if (!is_empty(call)) NORMKILN_TRY(rows.plan(call, dispatch));
  *size = is_empty(call) ? 0 : workspace_for(Pass(call, rows).scratch_bytes());
  return NORMKILN_OK;
}

}  // namespace

normkiln_status execute(const normkiln_forward_args *args, const normkiln_context *context, const Dispatch &dispatch) {
  return run_pass<Forward>(args, context, dispatch);
}

normkiln_status execute(const normkiln_backward_args *args, const normkiln_context *context, const Dispatch &dispatch) {
  return run_pass<Backward>(args, context, dispatch);
}

}  // namespace normkiln::internal

using namespace normkiln::internal;

normkiln_status normkiln_forward(const normkiln_forward_args *args, const normkiln_context *context) {
  return named(run_in_library(args, context), args);
}

normkiln_status normkiln_backward(const normkiln_backward_args *args, const normkiln_context *context) {
  return named(run_in_library(args, context), args);
}

normkiln_status normkiln_forward_workspace_size(const normkiln_forward_args *args, const normkiln_context *context,
                                                size_t *size) {
  return named(measure_workspace<Forward>(args, context, size), args);
}

normkiln_status normkiln_backward_workspace_size(const normkiln_backward_args *args, const normkiln_context *context,
                                                 size_t *size) {
  return named(measure_workspace<Backward>(args, context, size), args);
}

#include "runtime/execute.h"

#include <cstdlib>

#include "runtime/call/error.h"
#include "runtime/call/regroup.h"
#include "runtime/cpu/dense.h"
#include "runtime/cpu/passes.h"
#include "runtime/cuda/passes.h"

namespace normkiln::internal {
namespace {

// `call` is `given`, or that regrouped.
normkiln_status plan_and_run(const Call &given, const Call &call, const Dispatch &dispatch, size_t *workspace_size,
                             std::span<std::byte> on_stack) {
  if (call.context.device == NORMKILN_CUDA) return run_on_cuda(given, call, dispatch, workspace_size);
  CpuCall cpu(call);
  NORMKILN_TRY(cpu.plan(dispatch));
  const size_t bytes = cpu.workspace_bytes();
  if (workspace_size != nullptr) {
    *workspace_size = bytes;
    return NORMKILN_OK;
  }
  NORMKILN_TRY(check_memory(given, bytes));

  void *memory = call.context.workspace != nullptr ? call.context.workspace : on_stack.data();
  void *allocated = nullptr;
  if (call.context.workspace == nullptr && bytes > on_stack.size()) {
    memory = allocated = std::malloc(bytes);
    if (allocated == nullptr)
      return NORMKILN_FAIL(NORMKILN_OUT_OF_MEMORY, "cannot allocate %zu bytes of scratch memory", bytes);
  }
  cpu.run(aligned(memory));
  if (allocated != nullptr) std::free(allocated);
  return NORMKILN_OK;
}

// Apart, since it takes much stack.
[[gnu::noinline]] normkiln_status regroup_and_run(const Call &given, uint64_t differs, const Dispatch &dispatch,
                                                  size_t *workspace_size, std::span<std::byte> on_stack) {
  Regrouped regrouped;
  NORMKILN_TRY(regrouped.regroup(given, differs));
  return plan_and_run(given, regrouped.call(), dispatch, workspace_size, on_stack);
}

[[gnu::noinline]] normkiln_status check_and_run(const Signature &signature, const void *args,
                                                const normkiln_context *context, const Dispatch &dispatch,
                                                size_t *workspace_size, std::span<std::byte> on_stack) {
  Call call;
  NORMKILN_TRY(describe(signature, args, context, call));
  const uint64_t differs = call.first().last == 0 ? 0 : dimensions_of_short_runs(call);
  if ((call.broadcast.empty() && differs == 0) || call.first().last == 0)
    return plan_and_run(call, call, dispatch, workspace_size, on_stack);
  return regroup_and_run(call, differs, dispatch, workspace_size, on_stack);
}

}  // namespace

normkiln_status execute(const Signature &signature, const void *args, const normkiln_context *context,
                        const Dispatch &dispatch, size_t *workspace_size) {
  alignas(kScratchAlignment) std::array<std::byte, 16 << 10> on_stack;
  if (workspace_size == nullptr && run_if_dense(signature, args, context, dispatch, on_stack)) return NORMKILN_OK;
  return check_and_run(signature, args, context, dispatch, workspace_size, on_stack);
}

}  // namespace normkiln::internal

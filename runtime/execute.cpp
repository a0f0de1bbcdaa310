#include "runtime/execute.h"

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
  const size_t bytes = workspace_for(cpu.scratch_bytes());
  if (workspace_size != nullptr) {
    *workspace_size = bytes;
    return NORMKILN_OK;
  }
  NORMKILN_TRY(check_memory(given, bytes));

  const bool has_workspace = call.context.workspace != nullptr;
  const Scratch scratch(on_stack, has_workspace ? 0 : cpu.scratch_bytes());
  if (scratch.start() == nullptr)
    return NORMKILN_FAIL(NORMKILN_OUT_OF_MEMORY, "cannot allocate %zu bytes of scratch memory", bytes);
  cpu.run(has_workspace ? aligned(call.context.workspace) : scratch.start());
  return NORMKILN_OK;
}

// Apart, since it takes much stack.
[[gnu::noinline]] normkiln_status regroup_and_run(const Call &given, uint64_t differs, const Dispatch &dispatch,
                                                  size_t *workspace_size, std::span<std::byte> on_stack) {
  Regrouped regrouped;
  NORMKILN_TRY(regrouped.regroup(given, differs));
  return plan_and_run(given, regrouped.call(), dispatch, workspace_size, on_stack);
}

[[gnu::noinline]] normkiln_status run_the_long_way(Call &call, const Dispatch &dispatch, size_t *workspace_size,
                                                   std::span<std::byte> on_stack) {
  NORMKILN_TRY(call.lay_out());
  const uint64_t differs = call.first().last == 0 ? 0 : dimensions_of_short_runs(call);
  if ((call.broadcast.empty() && differs == 0) || call.first().last == 0)
    return plan_and_run(call, call, dispatch, workspace_size, on_stack);
  return regroup_and_run(call, differs, dispatch, workspace_size, on_stack);
}

[[gnu::flatten, gnu::noinline, gnu::hot]] normkiln_status execute_any(const Signature &signature, const void *args,
                                                                      const normkiln_context *context,
                                                                      const Dispatch &dispatch, size_t *workspace_size,
                                                                      std::span<std::byte> on_stack) {
  Call call;
  KernelArguments arguments;
  call.signature = &signature, call.args = static_cast<const char *>(args), call.given_context = context;
  if (const Fault fault = describe<Unknown>(call); fault != Fault::kNone) return refuse(fault, call);
  if (workspace_size == nullptr && DenseCall<Unknown>(call, dispatch, arguments).run(on_stack)) return NORMKILN_OK;
  return run_the_long_way(call, dispatch, workspace_size, on_stack);
}

// The start of that, for a norm. Its description stays in registers, since nothing else is given it.
template <typename K>
[[gnu::flatten, gnu::noinline, gnu::hot]] bool run_if_dense(const void *args, const normkiln_context *context,
                                                            const Dispatch &dispatch, std::span<std::byte> on_stack) {
  Description call{};
  KernelArguments arguments;
  call.args = static_cast<const char *>(args), call.given_context = context;
  return describe<K>(call) == Fault::kNone && DenseCall<K>(call, dispatch, arguments).run(on_stack);
}

}  // namespace

normkiln_status execute(const Signature &signature, const void *args, const normkiln_context *context,
                        const Dispatch &dispatch, size_t *workspace_size) {
  using namespace norms;
  alignas(kScratchAlignment) std::array<std::byte, kScratchOnStack> on_stack;
  decltype(&run_if_dense<Known<&kLayerForward>>) run = nullptr;
  if (&signature == &kLayerForward) run = run_if_dense<Known<&kLayerForward>>;
  if (&signature == &kRmsForward) run = run_if_dense<Known<&kRmsForward>>;
#ifndef NORMKILN_SMALL_RUNTIME  // these take 12 KB, and save a backward about 50 ns
  if (&signature == &kLayerBackward) run = run_if_dense<Known<&kLayerBackward>>;
  if (&signature == &kRmsBackward) run = run_if_dense<Known<&kRmsBackward>>;
#endif
  if (run != nullptr && workspace_size == nullptr && run(args, context, dispatch, on_stack)) return NORMKILN_OK;
  return execute_any(signature, args, context, dispatch, workspace_size, on_stack);
}

}  // namespace normkiln::internal

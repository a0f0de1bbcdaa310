// normkiln_forward and normkiln_backward, which find the signature of their op and join the path of every call.
#include "runtime/call/call.h"
#include "runtime/call/error.h"
#include "runtime/execute.h"

namespace normkiln::internal {
namespace {

constexpr size_t kOpOffset = offsetof(normkiln_forward_args, op);
static_assert(kOpOffset == offsetof(normkiln_backward_args, op));

// The structs have LayerNorm's fields.
normkiln_status refuse_what_rms_norm_lacks(Pass pass, const void *args) {
  static constexpr auto kLacking = [] {
    std::array<TensorSet, kPasses.size()> sets;
    for (const Pass each : kPasses) {
      const Signature &all = signature_of(NORMKILN_LAYER_NORM, each);
      for (const int i : all.all())
        sets[static_cast<int>(each)].add(i, signature_of(NORMKILN_RMS_NORM, each).index_of(all.tensors[i].name) < 0);
    }
    return sets;
  }();
  for (const int i : kLacking[static_cast<int>(pass)]) {
    const Operand &operand = signature_of(NORMKILN_LAYER_NORM, pass).tensors[i];
    const normkiln_input tensor = read_field(args, operand.offset);
    if (tensor.dtype == 0 && tensor.data == nullptr) continue;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is given, but RMSNorm has none; expected it to be absent",
                         operand.name);
  }
  return NORMKILN_OK;
}

normkiln_status run_norm(Pass pass, const void *args, const normkiln_context *context, size_t *const *workspace_size) {
  if (workspace_size != nullptr && *workspace_size == nullptr)
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "size is null; expected a place for the result");
  Dispatch dispatch;
  dispatch.table = &normkiln_kernel_table;
  NORMKILN_TRY(this_machine(dispatch.machine));
  constexpr std::array kSizes = {sizeof(normkiln_forward_args), sizeof(normkiln_backward_args)};
  alignas(void *) std::array<std::byte, std::ranges::max(kSizes)> resized;
  NORMKILN_TRY(read_struct(args, resized.data(), kSizes[static_cast<int>(pass)]));
  const auto op = read_field<normkiln_op>(args, kOpOffset);
  if (op == NORMKILN_RMS_NORM) {
    NORMKILN_TRY(refuse_what_rms_norm_lacks(pass, args));
  } else if (op != NORMKILN_LAYER_NORM) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "op is %d; expected NORMKILN_LAYER_NORM or NORMKILN_RMS_NORM", op);
  }
  return execute(signature_of(op, pass), args, context, dispatch,
                 workspace_size != nullptr ? *workspace_size : nullptr);
}

[[gnu::flatten, gnu::noinline]] normkiln_status enter(Pass pass, const void *args, const normkiln_context *context,
                                                      size_t *const *workspace_size = nullptr) {
  const normkiln_status status = run_norm(pass, args, context, workspace_size);
  if (status == NORMKILN_OK) [[likely]]
    return status;
  const bool has_op = args != nullptr && read_field<size_t>(args, 0) >= kOpOffset + sizeof(normkiln_op);
  const bool is_rms = has_op && read_field<normkiln_op>(args, kOpOffset) == NORMKILN_RMS_NORM;
  name_error_after(name_of(is_rms ? NORMKILN_RMS_NORM : NORMKILN_LAYER_NORM));
  return status;
}

}  // namespace
}  // namespace normkiln::internal

using namespace normkiln::internal;

normkiln_status normkiln_forward(const normkiln_forward_args *args, const normkiln_context *context) {
  return enter(Pass::kForward, args, context);
}

normkiln_status normkiln_backward(const normkiln_backward_args *args, const normkiln_context *context) {
  return enter(Pass::kBackward, args, context);
}

normkiln_status normkiln_forward_workspace_size(const normkiln_forward_args *args, const normkiln_context *context,
                                                size_t *size) {
  return enter(Pass::kForward, args, context, &size);
}

normkiln_status normkiln_backward_workspace_size(const normkiln_backward_args *args, const normkiln_context *context,
                                                 size_t *size) {
  return enter(Pass::kBackward, args, context, &size);
}

// Where the public functions, which the compiler writes, come in. It finds their signature.
#include "runtime/call/description.h"
#include "runtime/call/error.h"
#include "runtime/execute.h"

namespace normkiln::internal {
namespace {

constexpr size_t kOpOffset = offsetof(normkiln_forward_args, op);
static_assert(kOpOffset == offsetof(normkiln_backward_args, op));

// The structs have LayerNorm's fields.
template <Pass kPass>
normkiln_status refuse_what_rms_norm_lacks(const void *args) {
  constexpr const Signature &kAll = norm_signature(NORMKILN_LAYER_NORM, kPass);
  constexpr TensorSet kLacking = [&] {
    TensorSet set;
    for (const int i : kAll.all())
      set.add(i, norm_signature(NORMKILN_RMS_NORM, kPass).index_of(kAll.tensors[i].name) < 0);
    return set;
  }();
  constexpr int kCount = kAll.tensors.size();
#pragma GCC unroll 32
  for (int i = 0; i < kCount; i++) {
    if (!kLacking.has(i) || !is_given(kAll.tensors[i], args)) continue;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is given, but RMSNorm has none; expected it to be absent",
                         kAll.tensors[i].name);
  }
  return NORMKILN_OK;
}

// The tensors that are "either" have the op's dtype in the plain signature, and f32 in the wide one. What else is wrong
// with a call is left to the usual checks.
[[gnu::noinline]] normkiln_status is_wide_call(const Signature &plain, const Signature &wide, const void *args,
                                               bool &is_wide) {
  const auto dtype_of = [&](int i) { return read_field(args, plain.tensors[i].offset).dtype; };
  TensorSet usual, either;
  for (const int i : plain.elements) {
    if (plain.tensors[i].dtype != DtypeRule::kOp || !is_given(plain.tensors[i], args)) continue;
    (wide.tensors[i].dtype == DtypeRule::kOp ? usual : either).add(i);
  }
  if (usual.empty() || either.empty()) return NORMKILN_OK;
  const int lead = *usual, first = *either;
  const normkiln_dtype dtype = dtype_of(lead);
  if (dtype != NORMKILN_F16 && dtype != NORMKILN_BF16) return NORMKILN_OK;
  is_wide = dtype_of(first) == NORMKILN_F32;
  for (const int i : either) {
    const normkiln_dtype own = dtype_of(i);
    if (own < NORMKILN_F32 || own > kLastDtype) break;
    if (own != dtype_of(first)) {
      return NORMKILN_FAIL(
          NORMKILN_INVALID_ARGUMENT, "%s has dtype %s, but %s has dtype %s; expected both to be %s, or both f32",
          plain.tensors[i].name, name_of(own), plain.tensors[first].name, name_of(dtype_of(first)), name_of(dtype));
    }
    if (own != dtype && !is_wide) {
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected %s or f32, since %s is %s",
                           plain.tensors[i].name, name_of(own), name_of(dtype), plain.tensors[lead].name,
                           name_of(dtype));
    }
  }
  return NORMKILN_OK;
}

normkiln_status run_table(const void *args, const normkiln_context *context, size_t *const *workspace_size,
                          const KernelTable *table, Pass pass) {
  if (workspace_size != nullptr && *workspace_size == nullptr)
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "size is null; expected a place for the result");
  Dispatch dispatch;
  dispatch.table = table;
  NORMKILN_TRY(this_machine(dispatch.machine));
  const bool is_for_norms = table->description == nullptr;
  const Signature *signature =
      is_for_norms ? &norm_signature(NORMKILN_LAYER_NORM, pass) : table->signatures[static_cast<int>(pass)];
  if (signature == nullptr) return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "this op has no backward");
  if (args == nullptr) return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "args is null");
  if (const auto size = read_field<size_t>(args, 0); size != signature->layout.size)
    return refuse_struct_size("args", size, signature->layout.size);
  if (table->wide != nullptr) {
    const Signature *wide = table->wide->signatures[static_cast<int>(pass)];
    bool is_wide = false;
    NORMKILN_TRY(is_wide_call(*signature, *wide, args, is_wide));
    if (is_wide) signature = wide, dispatch.table = table->wide;
  }
  const auto op = is_for_norms ? read_field<normkiln_op>(args, kOpOffset) : NORMKILN_LAYER_NORM;
  if (op == NORMKILN_RMS_NORM) {
    NORMKILN_TRY(pass == Pass::kForward ? refuse_what_rms_norm_lacks<Pass::kForward>(args)
                                        : refuse_what_rms_norm_lacks<Pass::kBackward>(args));
    signature = &norm_signature(op, pass);
  } else if (op != NORMKILN_LAYER_NORM) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "op is %d; expected NORMKILN_LAYER_NORM or NORMKILN_RMS_NORM", op);
  }
  return execute(*signature, args, context, dispatch, workspace_size != nullptr ? *workspace_size : nullptr);
}

[[gnu::flatten, gnu::noinline]] normkiln_status enter(const void *args, const normkiln_context *context,
                                                      size_t *const *workspace_size, const KernelTable *table,
                                                      Pass pass) {
  const normkiln_status status = run_table(args, context, workspace_size, table, pass);
  if (status == NORMKILN_OK) [[likely]]
    return status;
  const bool has_op = args != nullptr && read_field<size_t>(args, 0) >= kOpOffset + sizeof(normkiln_op);
  const bool is_rms = has_op && read_field<normkiln_op>(args, kOpOffset) == NORMKILN_RMS_NORM;
  const Signature &norm = norm_signature(is_rms ? NORMKILN_RMS_NORM : NORMKILN_LAYER_NORM, pass);
  name_error_after((table->description != nullptr ? *table->signatures[0] : norm).name);
  return status;
}

}  // namespace
}  // namespace normkiln::internal

using namespace normkiln::internal;

[[gnu::used]] normkiln_status normkiln_run(const void *args, const normkiln_context *context, const KernelTable *table,
                                           Pass pass) {
  return enter(args, context, nullptr, table, pass);
}

[[gnu::used]] normkiln_status normkiln_measure(const void *args, const normkiln_context *context,
                                               size_t *workspace_size, const KernelTable *table, Pass pass) {
  return enter(args, context, &workspace_size, table, pass);
}

#include "runtime/call/check_memory.h"

#include "runtime/call/error.h"
#include "runtime/call/overlap.h"

namespace normkiln::internal {
namespace {

bool same_elements(const Matrix &a, const Matrix &b) {
  if (a.data != b.data || a.dtype != b.dtype) return false;
  if (a.strides == nullptr || b.strides == nullptr) return a.contiguous() && b.contiguous();
  for (int d = 0; d < a.rank; d++) {
    if (a.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

[[gnu::cold, gnu::noinline]] normkiln_status refuse_pointer(const Matrix &m) {
  if (m.data == nullptr) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has shape %s, but its data is null", m.name,
                         ShapeText(m.shape, m.rank).c_str());
  }
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is at %p; expected a multiple of %d, the size of %s", m.name,
                       static_cast<void *>(m.data), m.element_size, name_of(m.dtype));
}

[[gnu::noinline]] normkiln_status check_output_strides(const Matrix &output) {
  const Overlap overlap = overlap_within(output);
  if (overlap == Overlap::kNone) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT,
                       "%s has strides %s, so its elements %soverlap; expected separate ones", output.name,
                       ShapeText(output.strides, output.rank).c_str(), overlap == Overlap::kSome ? "" : "may ");
}

// For tensors whose spans meet.
[[gnu::cold, gnu::noinline]] normkiln_status check_overlap(const Matrix &output, const Matrix &other,
                                                           bool may_be_in_place) {
  const Overlap overlap = may_be_in_place && same_elements(output, other) ? Overlap::kNone : overlap_of(output, other);
  if (overlap == Overlap::kNone) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s %s %s; expected separate memory%s", output.name,
                       overlap == Overlap::kSome ? "overlaps" : "may overlap", other.name,
                       may_be_in_place ? ", or the very same elements" : "");
}

[[gnu::noinline]] normkiln_status check_workspace(const Call &call, size_t bytes) {
  const normkiln_context &context = call.context;
  if (context.workspace == nullptr) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "the workspace is null, but workspace_size is %zu",
                         context.workspace_size);
  }
  if (context.workspace_size < bytes) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "the workspace has %zu bytes, but this call needs %zu",
                         context.workspace_size, bytes);
  }
  if (bytes == 0) return NORMKILN_OK;
  Matrix workspace{};
  workspace.name = "the workspace";
  workspace.data = static_cast<std::byte *>(context.workspace);
  workspace.dense_rows = true;
  workspace.last = static_cast<int64_t>(bytes);
  for (const int i : call.present) {
    const Matrix &m = call.tensors[i];
    if (m.last != 0 && m.span().meets(workspace.span())) NORMKILN_TRY(check_overlap(workspace, m, false));
  }
  return NORMKILN_OK;
}

}  // namespace

normkiln_status check_memory(const Call &call, size_t workspace_bytes) {
  TensorSet filled;
  for (const int i : call.present) {
    const Matrix &m = call.tensors[i];
    if (m.last == 0) continue;
    if (!is_usable(m.data, m.dtype)) return refuse_pointer(m);
    if (!call.signature->inputs.has(i) && !m.contiguous()) NORMKILN_TRY(check_output_strides(m));
    filled.add(i);
  }
  const auto span_of = [&](int i) { return call.tensors[i].span(); };
  const auto may_meet = [&](int i, int other, bool may_be_in_place) {
    return check_overlap(call.tensors[i], call.tensors[other], may_be_in_place) == NORMKILN_OK;
  };
  if (!outputs_lie_apart<Unknown>(*call.signature, filled, span_of, may_meet)) return NORMKILN_INVALID_ARGUMENT;
  const bool has_workspace = call.context.workspace != nullptr || call.context.workspace_size != 0;
  return has_workspace ? check_workspace(call, workspace_bytes) : NORMKILN_OK;
}

}  // namespace normkiln::internal

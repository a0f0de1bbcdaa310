// Checks a call's pointers. An overlap is refused only where it is certain, so that interleaved views keep working.
#include <algorithm>
#include <cstdlib>

#include "runtime/call/call.h"
#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

uintptr_t address(const Matrix &matrix) { return reinterpret_cast<uintptr_t>(matrix.data); }

struct Span {
  uintptr_t begin, end;

  bool meets(const Span &other) const { return begin < other.end && other.begin < end; }
};

Span span_of(const Matrix &m) { return {address(m) + m.first, address(m) + m.last}; }

// Equal blocks of bytes at even distances, as in a slice of columns.
struct Stripes {
  int64_t length, pitch;

  explicit Stripes(const Matrix &m) : length(m.width * m.element_size), pitch(std::abs(m.row_stride) * m.element_size) {
    if (m.contiguous() || pitch <= length) length = pitch = m.last - m.first;
  }
  bool solid() const { return length == pitch; }
};

bool surely_overlap(const Matrix &a, const Matrix &b) {
  const auto fills_span = [](const Matrix &m) { return m.last - m.first == m.rows * m.width * m.element_size; };
  if (a.data == b.data || (fills_span(a) && fills_span(b))) return true;
  const auto is_striped = [](const Matrix &m) { return m.dense_rows && m.run == m.rows; };
  if (!is_striped(a) || !is_striped(b)) return false;
  const uintptr_t a_begin = span_of(a).begin, b_begin = span_of(b).begin;
  const Stripes earlier(a_begin <= b_begin ? a : b), later(a_begin <= b_begin ? b : a);
  // The later tensor starts inside a stripe of the earlier one, or runs into the next.
  const int64_t phase = std::abs(static_cast<int64_t>(b_begin - a_begin)) % earlier.pitch;
  return earlier.solid() || phase < earlier.length || phase + later.length > earlier.pitch;
}

bool same_elements(const Matrix &a, const Matrix &b) {
  if (a.data != b.data) return false;
  if (a.strides == nullptr || b.strides == nullptr) return a.contiguous() && b.contiguous();
  for (int d = 0; d < a.rank; d++) {
    if (a.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

bool overlaps_itself(const Matrix &m) {
  for (int d = 0; d < m.rank; d++) {
    if (m.shape[d] > 1 && m.strides[d] == 0) return true;
  }
  const bool rows_collide = m.dense_rows && std::abs(m.row_stride) < m.width;
  return rows_collide || m.last - m.first < m.rows * m.width * m.element_size;
}

// The tensors of a pass, inputs first. The pass is a constant, so that the loops over them unroll.
template <Pass kPass>
struct Tensors {
  static constexpr bool kForward = kPass == Pass::kForward;
  static constexpr int kCount = kForward ? 8 : 9, kFirstOutput = kForward ? 4 : 6;

  static std::array<const Matrix *, kCount> of(const Call &c) {
    if constexpr (kForward) {
      return {&c.x, &c.addend, &c.weight, &c.bias, &c.mean, &c.rstd, &c.sum, &c.out};
    } else {
      return {&c.dy, &c.addend, &c.x, &c.weight, &c.mean, &c.rstd, &c.dweight, &c.dbias, &c.out};
    }
  }

  static constexpr bool may_overwrite(int output, int other) {
    return other < 2 && output >= kCount - (kForward ? 2 : 1);
  }
};

[[gnu::cold, gnu::noinline]] normkiln_status refuse_pointer(const Matrix &m) {
  if (m.data == nullptr) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has shape %s, but its data is null", m.name,
                         ShapeText(m.shape, m.rank).c_str());
  }
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is at %p; expected a multiple of %d, the size of %s", m.name,
                       static_cast<void *>(m.data), m.element_size, name_of(m.dtype));
}

[[gnu::noinline]] normkiln_status check_output_strides(const Matrix &output) {
  if (!overlaps_itself(output)) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has strides %s, so its elements overlap; expected separate ones",
                       output.name, ShapeText(output.strides, output.rank).c_str());
}

// For tensors whose spans meet.
[[gnu::noinline]] normkiln_status check_overlap(const Matrix &output, const Matrix &other, bool may_be_in_place) {
  if ((may_be_in_place && same_elements(output, other)) || !surely_overlap(output, other)) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s overlaps %s; expected separate memory%s", output.name, other.name,
                       may_be_in_place ? ", or the very same elements" : "");
}

normkiln_status check_workspace_size(const normkiln_context &context, size_t bytes) {
  if (context.workspace == nullptr) {
    if (context.workspace_size == 0) return NORMKILN_OK;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "the workspace is null, but workspace_size is %zu",
                         context.workspace_size);
  }
  if (context.workspace_size >= bytes) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "the workspace has %zu bytes, but this call needs %zu",
                       context.workspace_size, bytes);
}

template <Pass kPass>
normkiln_status check_memory_of(const Call &call, size_t workspace_bytes) {
  using List = Tensors<kPass>;
  const std::array tensors = List::of(call);
  std::array<Span, List::kCount> spans;
#pragma GCC unroll 9
  for (int i = 0; i < List::kCount; i++) {
    const Matrix &m = *tensors[i];
    spans[i] = {0, 0};
    if (!m.present() || m.last == 0) continue;
    if (m.data == nullptr || (address(m) & (m.element_size - 1)) != 0) [[unlikely]]
      return refuse_pointer(m);
    spans[i] = span_of(m);
    if (i < List::kFirstOutput) continue;
    if (m.strides != nullptr && !m.contiguous()) NORMKILN_TRY(check_output_strides(m));
#pragma GCC unroll 9
    for (int other = 0; other < i; other++) {
      if (spans[i].meets(spans[other])) [[unlikely]]
        NORMKILN_TRY(check_overlap(m, *tensors[other], List::may_overwrite(i, other)));
    }
  }

  NORMKILN_TRY(check_workspace_size(call.context, workspace_bytes));
  const auto workspace = reinterpret_cast<uintptr_t>(call.context.workspace);
  if (workspace == 0 || workspace_bytes == 0) return NORMKILN_OK;
  for (int i = 0; i < List::kCount; i++) {
    if (!spans[i].meets({workspace, workspace + workspace_bytes}) || !tensors[i]->contiguous()) continue;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "the workspace overlaps %s; expected separate memory",
                         tensors[i]->name);
  }
  return NORMKILN_OK;
}

}  // namespace

normkiln_status check_memory(const Call &call, size_t workspace_bytes) {
  return call.pass == Pass::kForward ? check_memory_of<Pass::kForward>(call, workspace_bytes)
                                     : check_memory_of<Pass::kBackward>(call, workspace_bytes);
}

}  // namespace normkiln::internal

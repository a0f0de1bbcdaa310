// Checks a call's pointers. An overlap is refused only where it is certain, so that interleaved views keep working.
#include <algorithm>
#include <cstdlib>

#include "runtime/call.h"
#include "runtime/error.h"

namespace normkiln::internal {
namespace {

int64_t address(const Matrix &matrix) { return reinterpret_cast<intptr_t>(matrix.data); }

struct Span {
  uintptr_t begin, end;
  const Matrix *matrix;

  bool meets(const Span &other) const { return begin < other.end && other.begin < end; }
};

// Equal blocks of bytes at even distances, as in a slice of columns.
struct Stripes {
  int64_t length, pitch;

  explicit Stripes(const Matrix &m) : length(m.width * m.element_size), pitch(std::abs(m.row_stride) * m.element_size) {
    if (m.contiguous() || pitch <= length) length = pitch = m.last - m.first;
  }
  bool solid() const { return length == pitch; }
};

// For tensors whose spans meet.
bool surely_overlap(const Span &a, const Span &b) {
  if (a.matrix->data == b.matrix->data) return true;
  const auto is_striped = [](const Matrix &m) { return m.dense_rows && m.run == m.rows; };
  if (!is_striped(*a.matrix) || !is_striped(*b.matrix)) return false;
  const bool a_first = a.begin <= b.begin;
  const Stripes earlier(*(a_first ? a : b).matrix), later(*(a_first ? b : a).matrix);
  // The later tensor starts inside a stripe of the earlier one, or runs into the next.
  const auto phase = static_cast<int64_t>(a_first ? b.begin - a.begin : a.begin - b.begin) % earlier.pitch;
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
  if (m.strides == nullptr) return false;
  for (int d = 0; d < m.rank; d++) {
    if (m.shape[d] > 1 && m.strides[d] == 0) return true;
  }
  const bool rows_collide = m.dense_rows && std::abs(m.row_stride) < m.width;
  return rows_collide || m.last - m.first < m.rows * m.width * m.element_size;
}

class Spans {
 public:
  explicit Spans(const Call &call) : call_(call) {}

  [[gnu::always_inline]] normkiln_status add(const Matrix &m, bool written) {
    if (!m.present() || m.last == 0) return NORMKILN_OK;
    if (m.data == nullptr) {
      return fail(NORMKILN_INVALID_ARGUMENT, "%s has shape %s, but its data is null", m.name,
                  ShapeText(m.shape, m.rank).c_str());
    }
    if ((address(m) & (m.element_size - 1)) != 0) {
      return fail(NORMKILN_INVALID_ARGUMENT, "%s is at %p; expected a multiple of %d, the size of %s", m.name,
                  static_cast<void *>(m.data), m.element_size, name_of(m.dtype));
    }
    const auto start = static_cast<uintptr_t>(address(m));
    spans_[count_++] = {start + m.first, start + m.last, &m};
    return written ? check_last_output() : NORMKILN_OK;
  }

  normkiln_status check_workspace(size_t bytes) const {
    const auto start = reinterpret_cast<uintptr_t>(call_.context.workspace);
    for (int i = 0; i < count_; i++) {
      if (!spans_[i].meets({start, start + bytes, nullptr}) || !spans_[i].matrix->contiguous()) continue;
      return fail(NORMKILN_INVALID_ARGUMENT, "the workspace overlaps %s; expected separate memory",
                  spans_[i].matrix->name);
    }
    return NORMKILN_OK;
  }

 private:
  normkiln_status check_last_output() const {
    const Span &span = spans_[count_ - 1];
    const Matrix &output = *span.matrix, &in_place = call_.pass == Pass::kForward ? call_.x : call_.dy;
    if (overlaps_itself(output)) {
      return fail(NORMKILN_INVALID_ARGUMENT, "%s has strides %s, so its elements overlap; expected separate ones",
                  output.name, ShapeText(output.strides, output.rank).c_str());
    }
    for (int i = 0; i + 1 < count_; i++) {
      if (!span.meets(spans_[i])) [[likely]]
        continue;
      const Matrix &other = *spans_[i].matrix;
      if (&output == &call_.out && &other == &in_place && same_elements(output, other)) continue;
      if (!surely_overlap(span, spans_[i])) continue;
      return fail(NORMKILN_INVALID_ARGUMENT,
                  "%s overlaps %s; expected separate memory, except that %s may be exactly %s", output.name, other.name,
                  call_.out.name, in_place.name);
    }
    return NORMKILN_OK;
  }

  const Call &call_;
  std::array<Span, 9> spans_;
  int count_ = 0;
};

}  // namespace

normkiln_status check_memory(const Call &call, size_t workspace_bytes) {
  Spans spans(call);
  for (const Matrix *input : {&call.x, &call.dy, &call.weight, &call.bias}) NORMKILN_TRY(spans.add(*input, false));
  for (const Matrix *statistic : {&call.mean, &call.rstd})
    NORMKILN_TRY(spans.add(*statistic, call.pass == Pass::kForward));
  for (const Matrix *output : {&call.out, &call.dweight, &call.dbias}) NORMKILN_TRY(spans.add(*output, true));

  const normkiln_context &context = call.context;
  if (context.workspace == nullptr) {
    if (context.workspace_size == 0) return NORMKILN_OK;
    return fail(NORMKILN_INVALID_ARGUMENT, "the workspace is null, but workspace_size is %zu", context.workspace_size);
  }
  if (context.workspace_size < workspace_bytes) {
    return fail(NORMKILN_INVALID_ARGUMENT, "the workspace has %zu bytes, but this call needs %zu",
                context.workspace_size, workspace_bytes);
  }
  return workspace_bytes == 0 ? NORMKILN_OK : spans.check_workspace(workspace_bytes);
}

}  // namespace normkiln::internal

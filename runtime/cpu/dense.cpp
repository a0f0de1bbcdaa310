#include "runtime/cpu/dense.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime/cpu/passes.h"

namespace normkiln::internal {
namespace {

// A normkiln_input or a normkiln_output, read where it lies.
struct [[gnu::may_alias]] Field : normkiln_input {};

bool is_plain(const normkiln_context *context, int64_t elements, const Dispatch &dispatch) {
  if (context == nullptr) return true;
  return context->struct_size == sizeof(*context) && context->device == NORMKILN_CPU &&
         (context->workspace != nullptr || context->workspace_size == 0) && context->threads >= 0 &&
         (context->threads <= 1 ||
          (context->parallel_for != nullptr && elements < 2 * int64_t{dispatch.least_elements_per_task}));
}

[[gnu::noinline]] bool is_contiguous(const Field &t) {
  int64_t stride = 1;
  for (int d = t.rank - 1; d >= 0; stride *= t.shape[d--]) {
    if (t.strides[d] != stride && t.shape[d] != 1) return false;
  }
  return true;
}

template <const Signature *kKnown>
constexpr bool kIsKnown = true;
template <>
constexpr bool kIsKnown<nullptr> = false;
template <const Signature *kKnown>
constexpr bool kIsForward = kKnown->pass == Pass::kForward;
template <>
constexpr bool kIsForward<nullptr> = false;

// Knowing the signature while compiling saves a quarter of a small call's time and costs 4 KB, which the norms earn.
template <const Signature *kKnown>
class DenseCall {
 public:
  DenseCall(const Signature &signature, const void *args)
      : signature_(signature), args_(static_cast<const char *>(args)) {}

  bool read() {
    lead_ = find_lead(signature(), args_);
    const Field &x = field(lead_);
    const StructLayout layout = signature().layout;
    if (layout.accumulate != 0 && read_field<int32_t>(args_, layout.accumulate) != 0) return false;
    if (signature().tensors[signature().main_output()].offset == 0 || signature().neighbours.any()) return false;
    const auto normalized_rank = read_field<int32_t>(args_, layout.normalized_rank);
    if (x.dtype < NORMKILN_F32 || x.dtype > NORMKILN_F64 || x.shape == nullptr || normalized_rank < 0) return false;
    if (x.rank < std::max(normalized_rank, 1) || x.rank > NORMKILN_MAX_RANK) return false;
    const int row_rank = x.rank - std::max(normalized_rank, 1);
    int64_t rows = 1, width = 1;
    for (int d = 0; d < x.rank; d++) {
      if (x.shape[d] < 1 || x.shape[d] > kLongestStride) return false;
      (d < row_rank ? rows : width) *= x.shape[d];
      if (rows > kMostRows || width > kLongestStride) return false;
    }
    row_rank_ = row_rank, rows_ = rows, width_ = width;
    return read_all<Kind::kElement>(signature().elements, rows * width) &&
           read_all<Kind::kColumn>(signature().columns, width) && read_all<Kind::kRow>(signature().rows, rows) &&
           outputs_lie_apart();
  }

  bool run(const normkiln_context *context, const Dispatch &dispatch, std::span<std::byte> scratch) {
    const normkiln_dtype dtype = field(lead_).dtype;
    if (!is_plain(context, rows_ * width_, dispatch) || !present_.has(signature().main_output())) return false;
    if (!signature().summed.empty() && rows_ > rows_per_chunk(rows_, width_)) return false;
    const Form form = {signature().op, !(present_ & signature().extras).empty()};
    Target target{};
    if (!dispatch.find_target(signature().pass, dtype, form, target)) return false;
    for (size_t i = 0; i < signature().scalars.size(); i++)
      arguments_.scalar[i] = read_field<double>(args_, signature().scalars[i].offset);
    arguments_.width = static_cast<int32_t>(width_);
    arguments_.rounds_bf16 = dispatch.machine.rounds_bf16;
    if constexpr (!kIsKnown<kKnown>) arguments_.given = present_;
    const std::span family = dispatch.family(target, signature().pass, dtype, form);
    Request request = {width_,
                       rows_,
                       exceeds_cache(dispatch.machine, signature(), dtype, form, rows_ * width_),
                       dispatch.machine.vendor,
                       0,
                       true,
                       has_plain_columns_};
    const Kernel *first = select_first(family, request, rows_);
    arguments_.rows = static_cast<int32_t>(rows_);
    const bool has_workspace = context != nullptr && context->workspace != nullptr;
    if (!kIsKnown<kKnown> && first->conditions.scratch_rows != 0) {
      const auto bytes = static_cast<size_t>(most_scratch_bytes(family, width_));
      if (has_workspace || bytes > scratch.size()) return false;
      arguments_.scratch = scratch.data();
      scratch = scratch.subspan(bytes);
    }
    if (signature().pass == Pass::kForward && request.has_plain_columns) {
      all_of(signature().columns, [&](int i) {
        if (!present_.has(i)) arguments_.data[i] = constant_group(signature().tensors[i], dtype);
        arguments_.stride[i] = present_.has(i) ? 1 : 0;
        return true;
      });
      first->run(&arguments_);
      return true;
    }
    const Columns columns(dtype, width_, dispatch.table->support[static_cast<int>(target)].data());
    // Selection has assumed aligned outputs, which only streaming cares about.
    if (first->conditions.streams > kStaged || whole_steps(*first, rows_) != rows_) first = nullptr;
    return prepare_and_run(columns, first, family, request, has_workspace, scratch);
  }

 private:
  // `only` is the kernel that takes all rows, or null.
  bool prepare_and_run(const Columns &columns, const Kernel *only, std::span<const Kernel> family,
                       const Request &request, bool has_workspace, std::span<std::byte> on_stack) {
    const normkiln_dtype dtype = field(lead_).dtype;
    TensorSet in_scratch = signature().columns - in_compute_dtype_;
    if (!columns.usable_in_place(compute_dtype(dtype))) in_scratch = signature().columns;
    if (!columns.can_sum_in_place(compute_dtype(dtype))) in_scratch = in_scratch | signature().summed;
    in_scratch = in_scratch & signature().used_in[dtype - 1];
    if (has_workspace && !in_scratch.empty()) return false;  // its size has to be checked
    ScratchLayout one;
    one.add(columns.bytes());
    const size_t bytes = in_scratch.size() * one.size();
    void *allocated = bytes > on_stack.size() ? std::malloc(workspace_for(bytes)) : nullptr;
    if (bytes > on_stack.size() && allocated == nullptr) return false;
    std::byte *next = allocated != nullptr ? aligned(allocated) : on_stack.data();
    for (const int i : in_scratch) {
      arguments_.data[i] = std::exchange(next, next + one.size());
      if (signature().inputs.has(i))
        columns.convert(given(i), field(i).dtype, signature().tensors[i].if_absent, own(i));
    }
    for (const int i : signature().summed) std::memset(own(i), 0, in_scratch.has(i) ? columns.bytes() : bytes_[i]);
    only != nullptr ? only->run(&arguments_) : run_kernels(family, signature(), request, arguments_, rows_);
    for (const int i : (in_scratch & signature().summed) & present_) columns.round(own(i), given(i), field(i).dtype);
    if (allocated != nullptr) std::free(allocated);
    return true;
  }

  const Signature &signature() const {
    if constexpr (kIsKnown<kKnown>) return *kKnown;
    return signature_;
  }

  template <bool kUnrolls = kIsKnown<kKnown>, typename Test>
  bool all_of(TensorSet tensors, Test test) const {
    if constexpr (kUnrolls) {
      constexpr int kCount = kKnown->tensors.size();
#pragma GCC unroll 32
      for (int i = 0; i < kCount; i++) {
        if (tensors.has(i) && !test(i)) return false;
      }
    } else {
      for (const int i : tensors) {
        if (!test(i)) return false;
      }
    }
    return true;
  }

  const Field &field(int i) const { return *reinterpret_cast<const Field *>(args_ + signature().tensors[i].offset); }
  std::byte *given(int i) const { return const_cast<std::byte *>(static_cast<const std::byte *>(field(i).data)); }
  std::byte *own(int i) const { return static_cast<std::byte *>(arguments_.data[i]); }

  template <Kind kKind>
  bool read_all(TensorSet tensors, int64_t count) {
    const Field &x = field(lead_);
    return all_of(tensors, [&](int i) {
      const Operand &operand = signature().tensors[i];
      const Field &t = field(i);
      const bool is_used = kIsKnown<kKnown> || signature().used_in[x.dtype - 1].has(i);
      arguments_.data[i] = const_cast<void *>(t.data);
      if (kKind == Kind::kElement) arguments_.stride[i] = static_cast<int32_t>(width_);
      if (kKind == Kind::kColumn && is_used && !is_plain_column(operand, t.dtype, x.dtype)) has_plain_columns_ = false;
      const bool may_be_null = operand.is_output() || kKind == Kind::kColumn || operand.is_extra;
      if (t.data == nullptr) return t.dtype == 0 && (!is_used || (operand.optional && may_be_null));
      if (!operand.allows(t.dtype, x.dtype) || t.shape == nullptr ||
          (i != lead_ && !fits(kKind, t, x, row_rank_, rows_)))
        return false;
      if ((t.strides != nullptr && !is_contiguous(t)) ||
          (reinterpret_cast<uintptr_t>(t.data) & (size_of(t.dtype) - 1)) != 0)
        return false;
      if (operand.needs >= 0 && field(operand.needs).dtype == 0) return false;
      if (operand.dtype_like >= 0 && present_.has(operand.dtype_like) && field(operand.dtype_like).dtype != t.dtype)
        return false;
      if (kKind == Kind::kColumn) in_compute_dtype_.add(i, t.dtype == compute_dtype(x.dtype));
      bytes_[i] = count * size_of(t.dtype);
      present_.add(i, is_used);
      return true;
    });
  }

  bool outputs_lie_apart() const {
    constexpr bool kUnrollsPairs = kIsForward<kKnown>;  // a backward has more of them
    return all_of(signature().outputs(), [&](int i) {
      return !present_.has(i) || all_of<kUnrollsPairs>(present_.before(i), [&](int other) {
        const auto distance = reinterpret_cast<uintptr_t>(own(i)) - reinterpret_cast<uintptr_t>(own(other));
        if (distance >= bytes_[other] && -distance >= bytes_[i]) [[likely]]
          return true;
        const bool may_be_in_place = signature().elements.has(i) && signature().tensors[other].overwritable;
        return may_be_in_place && distance == 0 && field(i).dtype == field(other).dtype;
      });
    });
  }

  const Signature &signature_;
  const char *args_;
  int lead_, row_rank_;
  int64_t rows_, width_;
  TensorSet present_, in_compute_dtype_;
  bool has_plain_columns_ = true;
  std::array<uint64_t, kMostTensors> bytes_;
  KernelArguments arguments_;
};

template <const Signature *kKnown>
[[gnu::flatten, gnu::noinline]] bool run_as(const Signature &signature, const void *args,
                                            const normkiln_context *context, const Dispatch &dispatch,
                                            std::span<std::byte> scratch) {
  DenseCall<kKnown> call(signature, args);
  return call.read() && call.run(context, dispatch, scratch);
}

}  // namespace

bool run_if_dense(const Signature &signature, const void *args, const normkiln_context *context,
                  const Dispatch &dispatch, std::span<std::byte> scratch) {
  using namespace norms;
  const auto run = &signature == &kLayerForward    ? run_as<&kLayerForward>
                   : &signature == &kRmsForward    ? run_as<&kRmsForward>
                   : &signature == &kLayerBackward ? run_as<&kLayerBackward>
                   : &signature == &kRmsBackward   ? run_as<&kRmsBackward>
                                                   : run_as<nullptr>;
  return run(signature, args, context, dispatch, scratch);
}

}  // namespace normkiln::internal

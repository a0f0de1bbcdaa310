// The short way of a contiguous call on one thread: from its description straight to its kernel.
#pragma once

#include "runtime/call/check_memory.h"
#include "runtime/cpu/bands.h"
#include "runtime/cpu/passes.h"

namespace normkiln::internal {

struct DensePlan {
  const Signature &signature;
  const char *args;
  Columns layout;
  TensorSet in_scratch;  // the columns that kernels cannot use where they lie
  int64_t kept_bytes;
  const Kernel *only;  // the kernel that takes all rows, or null
  std::span<const Kernel> family;
  Request request;
};

// False if there is no memory.
[[gnu::noinline]] bool run_with_scratch(const DensePlan &plan, KernelArguments &arguments,
                                        std::span<std::byte> on_stack);

template <typename K>
class DenseCall {
 public:
  DenseCall(const Description &call, const Dispatch &dispatch, KernelArguments &arguments)
      : call_(call), dispatch_(dispatch), arguments_(arguments) {}

  // False if the call has to go the long way. It has then written nothing.
  [[gnu::flatten]] bool run(std::span<std::byte> on_stack) {
    const normkiln_dtype dtype = call_.dtype;
    const int64_t rows = call_.rows, width = call_.width;
    const Form form = {signature().op, !(call_.present & signature().extras).empty()};
    Target target = dispatch_.machine.best_target;
    if (!is_dense(form) || !has_sound_memory<K>(call_, arguments_)) return false;
    std::span family = dispatch_.family(target, signature().pass, dtype, form);
    if (family.empty()) [[unlikely]] {
      if (!dispatch_.find_target(signature().pass, dtype, form, target)) return false;
      family = dispatch_.family(target, signature().pass, dtype, form);
    }
    fill_arguments();
    const auto support = [&] { return dispatch_.table->support[static_cast<int>(target)].data(); };
    Request request = {
        width, rows, exceeds_cache(dispatch_.machine, signature(), dtype, form, rows * width), dispatch_.machine.vendor,
        0,     true};
    if (!K::kIs && !call_.broadcast.empty())
      return !has_workspace() && run_in_bands(call_, dispatch_, family, support(), request, arguments_, on_stack);
    if (!stays_on_this_thread() || (!signature().summed.empty() && rows > 1 && rows > rows_per_chunk(rows, width)))
      return false;
    request.has_plain_columns = signature().pass == Pass::kForward && K::all_of(columns(), [&](int i) {
                                  return is_plain_column(signature().tensors[i], dtype_of(i), dtype);
                                });
    const Kernel *first = select_first(family, request, rows);
    if (request.has_plain_columns) {
      K::all_of(columns(), [&](int i) {
        if (call_.present.has(i)) return true;
        arguments_.data[i] = constant_group(signature().tensors[i], dtype);
        arguments_.stride[i] = kAbsentColumn;
        return true;
      });
      if (K::kIs || first->conditions.scratch_rows == 0) return first->run(&arguments_), true;
    }
    // Selection has assumed aligned outputs, which only streaming cares about.
    if (first->conditions.streams > kStaged || rows_taken(*first, rows) != rows) first = nullptr;
    const Columns layout(dtype, width, support());
    const TensorSet in_scratch = request.has_plain_columns ? TensorSet() : columns_in_scratch(layout);
    const int64_t kept_bytes = K::kIs             ? 0
                               : first != nullptr ? scratch_bytes(first->conditions, width)
                                                  : most_scratch_bytes(family, width);
    if (in_scratch.empty() && signature().summed.empty() && kept_bytes == 0 && first != nullptr) {
      first->run(&arguments_);
      return true;
    }
    if (has_workspace() && (!in_scratch.empty() || kept_bytes != 0)) return false;  // its size has to be checked
    return run_with_scratch({signature(), call_.args, layout, in_scratch, kept_bytes, first, family, request},
                            arguments_, on_stack);
  }

 private:
  const Signature &signature() const { return K::signature(call_); }
  TensorSet columns() const {
    return K::kIs ? signature().columns : signature().columns & signature().used_in[call_.dtype - 1];
  }
  normkiln_dtype dtype_of(int i) const {
    return call_.present.has(i) ? call_.field(signature().tensors[i]).dtype : normkiln_dtype{};
  }
  bool has_workspace() const {
    const normkiln_context *context = call_.given_context;
    return context != nullptr && (context->workspace != nullptr || context->workspace_size != 0);
  }

  // With all that kernels read and write, apart from columns.
  bool is_dense(const Form &form) const {
    const normkiln_context *context = call_.given_context;
    if (context != nullptr &&
        (context->device != NORMKILN_CPU || (context->workspace == nullptr && context->workspace_size != 0)))
      return false;
    const TensorSet used =
        K::kIs ? signature().all() - signature().extras : tensors_in_kernel(signature(), call_.dtype, form);
    return call_.strided.empty() && !call_.accumulates && call_.rows > 0 && call_.rows <= kMostRows &&
           call_.width > 0 && call_.width <= kLongestStride &&
           ((signature().inputs & used) - signature().columns - call_.present).empty() &&
           call_.present.has(signature().main_output());
  }

  bool stays_on_this_thread() const {
    return call_.given_context == nullptr || call_.given_context->threads <= 1 ||
           call_.rows * call_.width < 2 * int64_t{dispatch_.least_elements_per_task};
  }

  [[gnu::flatten]] void fill_arguments() {
    for (size_t i = 0; i < signature().scalars.size(); i++)
      arguments_.scalar[i] = read_field<double>(call_.args, signature().scalars[i].offset);
    arguments_.rows = static_cast<int32_t>(call_.rows);
    arguments_.width = static_cast<int32_t>(call_.width);
    arguments_.rounds_bf16 = dispatch_.machine.rounds_bf16;
    arguments_.given = call_.present;
    K::all_of(signature().all(), [&](int i) {
      arguments_.stride[i] =
          signature().columns.has(i) ? kSharedColumn : static_cast<int32_t>(signature().width_of(i, call_.width));
      return true;
    });
  }

  [[gnu::flatten]] TensorSet columns_in_scratch(const Columns &layout) const {
    TensorSet in_scratch;
    K::all_of(columns(), [&](int i) {
      const normkiln_dtype own = dtype_of(i);
      in_scratch.add(i, !(signature().summed.has(i) ? layout.can_sum_in_place(own) : layout.usable_in_place(own)));
      return true;
    });
    return in_scratch;
  }

  const Description &call_;
  const Dispatch &dispatch_;
  KernelArguments &arguments_;  // apart, so that kernels are given no way to the description
};

}  // namespace normkiln::internal

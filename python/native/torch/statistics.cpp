#include "python/native/torch/statistics.h"

#include <algorithm>

#include "python/native/tuned.h"
#include "runtime/call/machine.h"

namespace normkiln::python {
namespace {

using internal::KernelFunction, internal::Support;

// The library's own, for the best target that has it. Null if the library was built without the dtype.
[[gnu::noinline]] KernelFunction conversion(Support kind) {
  internal::Machine machine{};
  KernelFunction best = nullptr;
  if (this_machine(machine) != NORMKILN_OK) return nullptr;
  const auto &support = table_in_use(nullptr)->support;
  for (const internal::Target target : internal::kTargets) {
    const KernelFunction function = support[static_cast<int>(target)][static_cast<int>(kind)];
    if (function != nullptr && machine.runs(target)) best = function;
  }
  return best;
}

Support widening(normkiln_dtype dtype) { return dtype == NORMKILN_F16 ? Support::kF16ToF32 : Support::kBf16ToF32; }
Support narrowing(normkiln_dtype dtype) { return dtype == NORMKILN_F16 ? Support::kF32ToF16 : Support::kF32ToBf16; }

template <typename From, typename To>
void convert(Support kind, const From *from, To *to, size_t count) {
  const KernelFunction function = conversion(kind);
  internal::KernelArguments arguments;
  for (size_t done = 0; done < count; done += NORMKILN_MAX_WIDTH) {
    arguments.data[0] = const_cast<From *>(from + done);
    arguments.data[1] = to + done;
    arguments.width = static_cast<int32_t>(std::min<size_t>(count - done, NORMKILN_MAX_WIDTH));
    function(&arguments);
  }
}

}  // namespace

bool can_widen(normkiln_dtype dtype) {
  return (dtype == NORMKILN_F16 || dtype == NORMKILN_BF16) && conversion(widening(dtype)) != nullptr;
}

[[gnu::noinline]] void widen(const normkiln_input &tensor, std::span<float> copy) {
  convert(widening(tensor.dtype), static_cast<const uint16_t *>(tensor.data), copy.data(), copy.size());
}

[[gnu::noinline]] void narrow(std::span<const float> copy, const normkiln_input &tensor) {
  convert(narrowing(tensor.dtype), copy.data(), static_cast<uint16_t *>(const_cast<void *>(tensor.data)), copy.size());
}

}  // namespace normkiln::python

#include "runtime/cpu/dense.h"

#include <cstring>

namespace normkiln::internal {

bool run_with_scratch(const DensePlan &plan, KernelArguments &arguments, std::span<std::byte> on_stack) {
  const Signature &signature = plan.signature;
  const auto field = [&](int i) { return read_field<normkiln_output>(plan.args, signature.tensors[i].offset); };
  const Columns &layout = plan.layout;
  ScratchLayout kept, column;
  kept.add(plan.kept_bytes);
  column.add(layout.bytes());
  const Scratch scratch(on_stack, kept.size() + (plan.in_scratch.size() * column.size()));
  if (scratch.start() == nullptr) return false;
  const auto own = [&](int i) { return static_cast<std::byte *>(arguments.data[i]); };
  arguments.scratch = scratch.start();
  std::byte *next = scratch.start() + kept.size();
  for (const int i : plan.in_scratch) {
    const normkiln_dtype dtype = arguments.given.has(i) ? field(i).dtype : normkiln_dtype{};
    if (signature.inputs.has(i)) layout.convert(own(i), dtype, signature.tensors[i].if_absent, next);
    arguments.data[i] = next;
    next += column.size();
  }
  for (const int i : signature.summed)
    std::memset(own(i), 0, plan.in_scratch.has(i) ? layout.bytes() : arguments.width * size_of(field(i).dtype));
  plan.only != nullptr ? plan.only->run(&arguments)
                       : run_kernels(plan.family, signature, plan.request, arguments, plan.request.rows);
  for (const int i : plan.in_scratch & signature.summed & arguments.given)
    layout.round(own(i), static_cast<std::byte *>(field(i).data), field(i).dtype);
  return true;
}

}  // namespace normkiln::internal

// Checks a call's pointers. Views that interleave without touching are fine.
#pragma once

#include "runtime/call/call.h"

namespace normkiln::internal {

inline bool is_usable(const void *data, normkiln_dtype dtype) {
  return data != nullptr && (reinterpret_cast<uintptr_t>(data) & (size_of(dtype) - 1)) == 0;
}

// Of `tensors`, asks may_meet(output, other, may_be_in_place) wherever an output's span meets that of an earlier one.
template <typename K, typename SpanOf, typename MayMeet>
[[gnu::flatten]] bool outputs_lie_apart(const Signature &signature, TensorSet tensors, SpanOf span_of,
                                        MayMeet may_meet) {
  return K::all_of(signature.outputs(), [&](int i) {
    if (!tensors.has(i)) return true;
    const Span span = span_of(i);
    return K::all_of(TensorSet{UINT32_MAX}.before(i), [&](int other) {
      if (!tensors.has(other)) return true;
      if (!span.meets(span_of(other))) [[likely]]
        return true;
      return may_meet(i, other, signature.elements.has(i) && signature.tensors[other].overwritable);
    });
  });
}

// For a call with elements and no strides: whether check_memory() would find nothing in its tensors. It also puts their
// addresses into the arguments.
template <typename K>
[[gnu::flatten]] bool has_sound_memory(const Description &call, KernelArguments &arguments) {
  const Signature &signature = K::signature(call);
  const auto field = [&](int i) -> const GivenTensor & { return call.field(signature.tensors[i]); };
  const auto span_of = [&](int i) {
    const auto begin = reinterpret_cast<uintptr_t>(field(i).data);
    return Span{begin, begin + call.bytes[i]};
  };
  const auto is_in_place = [&](int i, int other, bool may_be) {
    return may_be && field(i).data == field(other).data && field(i).dtype == field(other).dtype;
  };
  const bool are_usable = K::all_of(signature.all(), [&](int i) {
    arguments.data[i] = call.present.has(i) ? const_cast<void *>(field(i).data) : nullptr;
    return !call.present.has(i) || is_usable(field(i).data, field(i).dtype);
  });
  return are_usable && outputs_lie_apart<K>(signature, call.present, span_of, is_in_place);
}

// Refuses null, misaligned and overlapping memory. The call will use the first `workspace_bytes` of its workspace.
normkiln_status check_memory(const Call &call, size_t workspace_bytes);

}  // namespace normkiln::internal

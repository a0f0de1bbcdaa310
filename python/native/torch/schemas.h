// What each operator of torch's takes and gives, in the order of its schema.
#pragma once

#include "python/native/entry.h"

namespace normkiln::python {

// A mask says which of the results are wanted. An optional number is eps, and by default the dtype's epsilon.
enum class Type : uint8_t { kTensor, kOptionalTensor, kShape, kNumber, kOptionalNumber, kMask };

struct Argument {
  Type type{};
  int index = -1;     // among the signature's tensors, if it is one of them
  int gradient = -1;  // the column output that has this tensor's shape and dtype
};

struct Operator {
  // The tensors go by the signature's names. `entry` is a place in kNormEntries.
  constexpr Operator(const char *name, int entry, std::initializer_list<std::pair<Type, std::string_view>> taken,
                     std::initializer_list<const char *> given)
      : name(name), entry(entry) {
    const Signature &signature = kNormEntries[entry].signature;
    for (const auto &[type, own] : taken) {
      Argument &argument = argument_list[argument_count++] = {type, signature.index_of(own)};
      for (const int i : signature.summed) {
        if (signature.tensors[i].name + 1 == own) argument.gradient = i;
      }
    }
    for (const char *result : given) result_list[result_count++] = signature.index_of(result);
  }

  constexpr std::span<const Argument> arguments() const { return {argument_list.data(), argument_count}; }
  constexpr std::span<const int> results() const { return {result_list.data(), result_count}; }

  const char *name;
  int entry;
  std::array<Argument, 8> argument_list{};
  std::array<int, 3> result_list{};
  size_t argument_count = 0, result_count = 0;
};

inline constexpr auto kOperators = [] {
  using enum Type;
  using Named = std::pair<Type, std::string_view>;
  const Named x = {kTensor, "x"}, dy = {kTensor, "dy"}, mean = {kTensor, "mean"}, rstd = {kTensor, "rstd"};
  const Named weight = {kOptionalTensor, "weight"}, bias = {kOptionalTensor, "bias"};
  const Named sizes = {kShape, ""}, mask = {kMask, ""};
  return std::array{
      Operator{"native_layer_norm", 0, {x, sizes, weight, bias, {kNumber, ""}}, {"y", "mean", "rstd"}},
      Operator{
          "native_layer_norm_backward", 1, {dy, x, sizes, mean, rstd, weight, bias, mask}, {"dx", "dweight", "dbias"}},
      Operator{"_fused_rms_norm", 2, {x, sizes, weight, {kOptionalNumber, ""}}, {"y", "rstd"}},
      Operator{"_fused_rms_norm_backward", 3, {dy, x, sizes, rstd, weight, mask}, {"dx", "dweight"}}};
}();

}  // namespace normkiln::python

// What each operator of torch's, and of normkiln/torch/_operators.py, takes and gives, in the order of its schema.
#pragma once

#include <stdexcept>

#include "python/native/entry.h"
#include "python/native/torch/usage.h"

namespace normkiln::python {

// A mask says which of the results are wanted. An optional number is eps, and by default the dtype's epsilon.
enum class Type : uint8_t { kTensor, kOptionalTensor, kShape, kNumber, kOptionalNumber, kMask };

constexpr const char *name_of(Type type) {
  return std::array{
      "Tensor", "Optional[Tensor]", "List[int]", "float", "Optional[float]", "List[bool]"}[static_cast<int>(type)];
}

struct Argument {
  Type type{};
  const char *name = nullptr;  // as the signature has it
  int index = -1;              // among the signature's tensors or scalars, if it is one of them
  int gradient = -1;           // the column output that has this tensor's shape and dtype
};

struct Operator {
  constexpr Operator(const char *name, const char *stock, Form form, const Entry &entry,
                     std::span<const Argument> taken, std::initializer_list<const char *> given)
      : name(name), stock(stock), form(form), entry(entry) {
    const Signature &signature = entry.signature;
    for (Argument argument : taken) {
      const std::string_view own = argument.name;
      const bool is_number = argument.type == Type::kNumber || argument.type == Type::kOptionalNumber;
      const auto operands = is_number ? signature.scalars : signature.tensors;
      for (int i = 0; i < std::ssize(operands); i++) {
        const std::string_view other = operands[i].name;
        if (other == own) argument.index = i;
        if (signature.summed.has(i) && other.substr(1) == own) argument.gradient = i;
      }
      const bool is_operand = argument.type != Type::kShape && argument.type != Type::kMask;
      if (is_operand && argument.index < 0 && argument.gradient < 0) throw std::logic_error("unknown argument");
      argument_list[argument_count++] = argument;
    }
    for (const char *result : given) {
      result_list[result_count++] = signature.index_of(result);
      outputs.add(signature.index_of(result));
    }
  }

  constexpr std::span<const Argument> arguments() const { return {argument_list.data(), argument_count}; }
  constexpr std::span<const int> results() const { return {result_list.data(), result_count}; }

  const char *name;
  const char *stock;  // the operator that takes the calls that we decline. Null: they are errors
  Form form;
  const Entry &entry;
  TensorSet outputs;
  std::array<Argument, 10> argument_list{};
  std::array<int, 4> result_list{};
  size_t argument_count = 0, result_count = 0;
};

namespace schemas {

using enum Type;
using enum Form;

// clang-format off
constexpr Argument kX = {kTensor, "x"}, kDy = {kTensor, "dy"}, kMean = {kTensor, "mean"}, kRstd = {kTensor, "rstd"};
constexpr Argument kWeight = {kOptionalTensor, "weight"}, kBias = {kOptionalTensor, "bias"}, kEps = {kNumber, "eps"};
constexpr Argument kSizes = {kShape, "normalized_shape"}, kWanted = {kMask, "output_mask"};

constexpr std::array kLayer = {kX, kSizes, kWeight, kBias, kEps};
constexpr std::array kAdd = {kX, kSizes, kWeight, kBias, kEps, Argument{kTensor, "residual"}};
constexpr std::array kRms = {kX, kSizes, kWeight, Argument{kOptionalNumber, "eps"}};
constexpr std::array kLayerBackward = {kDy, kX, kSizes, kMean, kRstd, kWeight, kBias, kWanted};
constexpr std::array kAddBackward = {kDy, kX, kSizes, kMean, kRstd, kWeight, kBias, kWanted, Argument{kOptionalTensor, "dsum"}};
constexpr std::array kRmsBackward = {kDy, kX, kSizes, kRstd, kWeight, kWanted};

inline constexpr std::array kOperators = {
    Operator{"aten::native_layer_norm", "normkiln::stock_native_layer_norm", kLayerNorm,
             kForward<NORMKILN_LAYER_NORM>, kLayer, {"y", "mean", "rstd"}},
    Operator{"aten::native_layer_norm_backward", "normkiln::stock_native_layer_norm_backward", kLayerNorm,
             kBackward<NORMKILN_LAYER_NORM>, kLayerBackward, {"dx", "dweight", "dbias"}},
    Operator{"aten::_fused_rms_norm", "normkiln::stock__fused_rms_norm", kRmsNorm,
             kForward<NORMKILN_RMS_NORM>, kRms, {"y", "rstd"}},
    Operator{"aten::_fused_rms_norm_backward", "normkiln::stock__fused_rms_norm_backward", kRmsNorm,
             kBackward<NORMKILN_RMS_NORM>, kRmsBackward, {"dx", "dweight"}},
    Operator{"normkiln::add_layer_norm", nullptr, kAddLayerNorm,
             kForward<NORMKILN_LAYER_NORM>, kAdd, {"y", "mean", "rstd", "sum"}},
    Operator{"normkiln::add_layer_norm_backward", nullptr, kAddLayerNorm,
             kBackward<NORMKILN_LAYER_NORM>, kAddBackward, {"dx", "dweight", "dbias"}},
    Operator{"normkiln::layer_norm_2d", nullptr, kLayerNorm2d,
             kForward<NORMKILN_LAYER_NORM>, kLayer, {"y", "mean", "rstd"}},
    Operator{"normkiln::layer_norm_2d_backward", nullptr, kLayerNorm2d,
             kBackward<NORMKILN_LAYER_NORM>, kLayerBackward, {"dx", "dweight", "dbias"}}};
// clang-format on

}  // namespace schemas

using schemas::kOperators;

}  // namespace normkiln::python

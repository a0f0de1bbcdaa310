// The signatures of layer_norm and rms_norm, over the structs of normkiln_forward and normkiln_backward.
#pragma once

#include <cstddef>

#include "runtime/abi/signature.h"

namespace normkiln::internal {
namespace norms {

using Forward = normkiln_forward_args;
using Backward = normkiln_backward_args;
using enum Kind;
using enum Role;
using enum DtypeRule;

constexpr bool kOptional = true, kRequired = false, kOverwritable = true;

// Adding -0 changes no bit.
constexpr Operand addend(const char *name, uint16_t offset) {
  return {.name = name,
          .offset = offset,
          .kind = kElement,
          .optional = true,
          .overwritable = true,
          .if_absent = -0.0,
          .is_extra = true};
}
constexpr Operand parameter(const char *name, uint16_t offset, double if_absent, int8_t dtype_like = -1) {
  return {name, offset, kColumn, kRead, kEither, kOptional, false, -1, if_absent, dtype_like};
}

#define NORMKILN_FIELD(Args, field) #field, offsetof(Args, field)
// clang-format off
constexpr Operand kX = {NORMKILN_FIELD(Forward, x), kElement, kRead, kOp, kRequired, kOverwritable};
constexpr Operand kResidual = addend(NORMKILN_FIELD(Forward, residual));
constexpr Operand kWeight = parameter(NORMKILN_FIELD(Forward, weight), 1);
constexpr Operand kBias = parameter(NORMKILN_FIELD(Forward, bias), 0, /*dtype_like=*/2);
constexpr Operand kMean = {NORMKILN_FIELD(Forward, mean), kRow, kWritten, kArithmetic, kOptional};
constexpr Operand kRstd = {NORMKILN_FIELD(Forward, rstd), kRow, kWritten, kArithmetic, kOptional};
constexpr Operand kSum = {.name = "sum", .offset = offsetof(Forward, sum), .kind = kElement, .role = kWritten, .optional = true, .needs = 1, .is_extra = true};
constexpr Operand kY = {NORMKILN_FIELD(Forward, y), kElement, kWritten};

constexpr Operand kSavedX = {NORMKILN_FIELD(Backward, x), kElement};
constexpr Operand kSavedWeight = parameter(NORMKILN_FIELD(Backward, weight), 1);
constexpr Operand kSavedMean = {NORMKILN_FIELD(Backward, mean), kRow, kRead, kArithmetic, kOptional};
constexpr Operand kSavedRstd = {NORMKILN_FIELD(Backward, rstd), kRow, kRead, kArithmetic, kOptional};
constexpr Operand kDy = {NORMKILN_FIELD(Backward, dy), kElement, kRead, kOp, kRequired, kOverwritable};
constexpr Operand kDsum = addend(NORMKILN_FIELD(Backward, dsum));
constexpr Operand kDweight = {NORMKILN_FIELD(Backward, dweight), kColumn, kSummed, kEither, kOptional};
constexpr Operand kDbias = {NORMKILN_FIELD(Backward, dbias), kColumn, kSummed, kEither, kOptional};
constexpr Operand kDx = {NORMKILN_FIELD(Backward, dx), kElement, kWritten, kOp, kOptional};

inline constexpr std::array<Operand, 1> kForwardScalars = {Operand{NORMKILN_FIELD(Forward, eps), kScalar}};
inline constexpr std::array<Operand, 1> kBackwardScalars = {Operand{NORMKILN_FIELD(Backward, eps), kScalar}};
#undef NORMKILN_FIELD

// With a deduced type, GCC 12 takes these for writable, and reads at run time what it could know.
inline constexpr std::array<Operand, 8> kLayerForwardTensors = {kX, kResidual, kWeight, kBias, kMean, kRstd, kSum, kY};
inline constexpr std::array<Operand, 6> kRmsForwardTensors = {kX, kResidual, kWeight, kRstd, kSum, kY};
inline constexpr std::array<Operand, 9> kLayerBackwardTensors = {kSavedX, kSavedWeight, kSavedMean, kSavedRstd, kDy, kDsum, kDweight, kDbias, kDx};
inline constexpr std::array<Operand, 7> kRmsBackwardTensors = {kSavedX, kSavedWeight, kSavedRstd, kDy, kDsum, kDweight, kDx};

constexpr StructLayout kForwardLayout = {sizeof(Forward), offsetof(Forward, normalized_rank)};
constexpr StructLayout kBackwardLayout = {sizeof(Backward), offsetof(Backward, normalized_rank), offsetof(Backward, accumulate)};

inline constexpr Signature kLayerForward = {"layer_norm", NORMKILN_LAYER_NORM, Pass::kForward, kForwardLayout, kLayerForwardTensors, kForwardScalars};
inline constexpr Signature kRmsForward = {"rms_norm", NORMKILN_RMS_NORM, Pass::kForward, kForwardLayout, kRmsForwardTensors, kForwardScalars};
inline constexpr Signature kLayerBackward = {"layer_norm", NORMKILN_LAYER_NORM, Pass::kBackward, kBackwardLayout, kLayerBackwardTensors, kBackwardScalars, &kLayerForward};
inline constexpr Signature kRmsBackward = {"rms_norm", NORMKILN_RMS_NORM, Pass::kBackward, kBackwardLayout, kRmsBackwardTensors, kBackwardScalars, &kRmsForward};
// clang-format on

}  // namespace norms

// Inside the project, an op file's normkiln_op is a larger number, made from its name.
inline constexpr std::array kNorms = {NORMKILN_LAYER_NORM, NORMKILN_RMS_NORM};
constexpr bool is_norm(normkiln_op op) { return op == NORMKILN_LAYER_NORM || op == NORMKILN_RMS_NORM; }

constexpr const Signature &norm_signature(normkiln_op op, Pass pass) {
  if (op == NORMKILN_RMS_NORM) return pass == Pass::kForward ? norms::kRmsForward : norms::kRmsBackward;
  return pass == Pass::kForward ? norms::kLayerForward : norms::kLayerBackward;
}

}  // namespace normkiln::internal

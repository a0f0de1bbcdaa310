// Puts into words what describe() has found.
#include <cinttypes>

#include "runtime/call/description.h"
#include "runtime/call/error.h"

namespace normkiln::internal {
namespace {

ShapeText shape_of(const GivenTensor &tensor) { return {tensor.shape, tensor.rank}; }

normkiln_status refuse_context(Fault fault, const normkiln_context &context) {
  if (fault == Fault::kContextSize) return refuse_struct_size("context", context.struct_size, sizeof(context));
  if (fault == Fault::kDevice) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.device is %d; expected NORMKILN_CPU or NORMKILN_CUDA",
                         context.device);
  }
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "context.threads is %" PRId64 "%s", context.threads,
                       fault == Fault::kThreads ? "; expected 0 or more" : ", but parallel_for is null");
}

// A tensor that fits nothing is told so, in the place of what it should have fitted.
normkiln_status refuse_nonsense(const char *name, const GivenTensor &tensor) {
  if (tensor.dtype < NORMKILN_F32 || tensor.dtype > kLastDtype) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has the unknown dtype %d; expected f32, f16, bf16 or f64", name,
                         tensor.dtype);
  }
  if (tensor.rank < 0 || tensor.rank > NORMKILN_MAX_RANK) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has rank %d; expected 0 to %d", name, tensor.rank,
                         NORMKILN_MAX_RANK);
  }
  if (tensor.rank == 0 || tensor.shape != nullptr) return NORMKILN_OK;
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has rank %d, but its shape is null", name, tensor.rank);
}

normkiln_status refuse_lead(Fault fault, const Description &call) {
  const char *name = call.signature->tensors[call.lead].name;
  const GivenTensor &x = call.field(call.lead);
  const auto normalized_rank = read_field<int32_t>(call.args, call.signature->layout.normalized_rank);
  const int multiple = call.signature->neighbours.width_multiple();
  const ShapeText shape = shape_of(x);
  switch (fault) {
    case Fault::kLeadsDtype:
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected f32, f16, bf16 or f64", name,
                           name_of(x.dtype));
    case Fault::kNormalizedRank:
      if (normalized_rank < 0)
        return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "normalized_rank is %d; expected 0 or more", normalized_rank);
      return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                           "%s has shape %s, but the last %d of its dimensions are to be normalised", name,
                           shape.c_str(), std::max(normalized_rank, 1));
    case Fault::kNegativeSize:
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has shape %s; expected no negative size", name,
                           shape.c_str());
    case Fault::kTooManyElements:
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT,
                           "%s has shape %s, whose product overflows the limit of 2^56 elements", name, shape.c_str());
    case Fault::kTooWide:
      return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s of shape %s has a width of %" PRId64 "; the limit is %d",
                           name, shape.c_str(), call.width, NORMKILN_MAX_WIDTH);
    default:
      return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                           "%s has a width of %" PRId64 "; expected a multiple of %d, for the op's %s", name,
                           call.width, multiple, multiple == 2 ? "rotation" : "groups");
  }
}

normkiln_status refuse_shape(const Description &call) {
  const Operand &operand = call.signature->tensors[call.at_fault];
  const char *name = operand.name, *lead = call.signature->tensors[call.lead].name;
  const GivenTensor &x = call.field(call.lead);
  const ShapeText own = shape_of(call.field(operand)), leading(x.shape, call.row_rank);
  if (operand.kind == Kind::kGroup) {
    return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH,
                         "%s has shape %s; expected %s's leading dimensions %s, and then %" PRId64, name, own.c_str(),
                         lead, leading.c_str(), call.signature->width_of(call.at_fault, call.width));
  }
  if (operand.kind == Kind::kRow) {
    return NORMKILN_FAIL(
        NORMKILN_SHAPE_MISMATCH,
        "%s has shape %s; expected (%" PRId64 "), or %s's leading dimensions %s with or without trailing ones%s", name,
        own.c_str(), call.rows, lead, leading.c_str(), operand.broadcasts ? ", and with 1 for any that it shares" : "");
  }
  const int rank = x.rank - call.row_rank;
  return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but the last %d dimension%s of %s %s %s %s%s", name,
                       own.c_str(), rank, rank == 1 ? "" : "s", lead, shape_of(x).c_str(), rank == 1 ? "is" : "are",
                       ShapeText(x.shape + call.row_rank, rank).c_str(),
                       operand.broadcasts ? ", and any before them have to be 1 or the same" : "");
}

normkiln_status refuse_tensor(Fault fault, const Description &call) {
  const List<Operand> operands = call.signature->tensors;
  const Operand &operand = operands[call.at_fault];
  const char *name = operand.name, *lead = operands[call.lead].name;
  const GivenTensor &own = call.field(operand);
  if (fault == Fault::kDtype) {
    const normkiln_dtype usual = operand.dtype_in_kernel(call.dtype);
    const bool either = usual != call.dtype && operand.allows(call.dtype, call.dtype);
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected %s%s%s, since %s is %s", name,
                         name_of(own.dtype), either ? name_of(call.dtype) : "", either ? " or " : "", name_of(usual),
                         lead, name_of(call.dtype));
  }
  if (fault == Fault::kNoColumns) {
    return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%s has shape %s, but %s needs rows that have columns", lead,
                         shape_of(call.field(call.lead)).c_str(), name);
  }
  if (fault == Fault::kDtypeUnlike) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s has dtype %s; expected the %s's, %s", name, name_of(own.dtype),
                         operands[operand.dtype_like].name, name_of(call.field(operand.dtype_like).dtype));
  }
  if (fault == Fault::kAlone) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is given, but %s is absent; expected both", name,
                         operands[operand.needs].name);
  }
  if (fault == Fault::kShape && operand.kind != Kind::kElement) return refuse_shape(call);
  const int like = fault == Fault::kShape ? call.lead : operand.shape_like;
  return NORMKILN_FAIL(NORMKILN_SHAPE_MISMATCH, "%s has shape %s, but %s has shape %s", name, shape_of(own).c_str(),
                       operands[like].name, shape_of(call.field(like)).c_str());
}

}  // namespace

normkiln_status refuse(Fault fault, const Description &call) {
  if (fault < Fault::kAbsent) return refuse_context(fault, *call.given_context);
  const char *name = call.signature->tensors[call.at_fault].name;
  if (fault == Fault::kAbsent) return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s is absent; it needs a dtype", name);
  NORMKILN_TRY(refuse_nonsense(name, call.field(call.at_fault)));
  return fault < Fault::kDtype ? refuse_lead(fault, call) : refuse_tensor(fault, call);
}

normkiln_status refuse_struct_size(const char *name, size_t given, size_t size) {
  if (given == 0)
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "%s.struct_size is 0; expected sizeof(%s)", name, name);
  return NORMKILN_FAIL(
      NORMKILN_INVALID_ARGUMENT,
      "%s.struct_size is %zu; expected %zu. Set it to sizeof(%s), and recompile with this library's header", name,
      given, size, name);
}

}  // namespace normkiln::internal

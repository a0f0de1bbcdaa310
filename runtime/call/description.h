// What a caller's structs say, once they are known to be valid. Every route has its dtypes, shapes and context checked
// here.
#pragma once

#include <utility>

#include "runtime/abi/kernel.h"

namespace normkiln::internal {

constexpr int64_t kMostElements = int64_t{1} << 56;
constexpr uint64_t kEveryDimension = UINT64_MAX;

// A normkiln_input or a normkiln_output, read where it lies.
struct [[gnu::may_alias]] GivenTensor : normkiln_input {};

// What is wrong with a call. The later ones concern the tensor Description::at_fault.
enum class Fault {
  kNone,
  kContextSize,
  kDevice,
  kThreads,
  kParallelFor,
  kAbsent,
  kLeadsDtype,
  kNormalizedRank,
  kNegativeSize,
  kTooManyElements,
  kTooWide,
  kWidthMultiple,
  kDtype,
  kShape,
  kNoColumns,
  kShapeUnlike,
  kDtypeUnlike,
  kAlone
};

struct Description {
  const Signature *signature;
  const char *args;
  const normkiln_context *given_context;  // null also if it is all zeros
  int lead, at_fault;                     // the first is the element that gives the call its shape and dtype
  normkiln_dtype dtype;
  int row_rank;  // the lead's leading dimensions, which count the rows
  int64_t rows, width;
  bool accumulates;
  TensorSet given, present;  // of the first, those that kernels use
  TensorSet strided;         // not contiguous
  TensorSet
      broadcast;  // columns that differ along some leading dimensions, and rows' values that are shared along some
  std::array<int64_t, kMostTensors> bytes;
  std::array<uint64_t, kMostTensors>
      differs;  // for those that may broadcast, a bit for each such dimension of the lead

  const GivenTensor &field(const Operand &operand) const {
    return *reinterpret_cast<const GivenTensor *>(args + operand.offset);
  }
  const GivenTensor &field(int tensor) const { return field(signature->tensors[tensor]); }
};

// Records the fault in words.
[[gnu::cold, gnu::noinline]] normkiln_status refuse(Fault fault, const Description &call);
[[gnu::cold, gnu::noinline]] normkiln_status refuse_struct_size(const char *name, size_t given, size_t size);

inline bool is_given(const Operand &operand, const void *args) {
  const auto &tensor = *reinterpret_cast<const GivenTensor *>(static_cast<const char *>(args) + operand.offset);
  return operand.offset != 0 && (tensor.dtype != 0 || tensor.data != nullptr);
}

// A signature that is known while compiling. That saves a third of the time outside the kernel, for 4 KB of code. GCC
// keeps such a call's description in registers only if each function that has a lambda is flattened.
template <const Signature *kKnown>
struct Known {
  static constexpr bool kIs = true;
  static const Signature &signature(const Description & /*call*/) { return *kKnown; }

  // Stops at the first tensor for which the test fails.
  template <typename Test>
  [[gnu::flatten]] static bool all_of(TensorSet tensors, Test test) {
    return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {  // a loop would be unrolled too late
      return ((!tensors.has(kIndex) || test(kIndex)) && ...);
    }(std::make_integer_sequence<int, kKnown->tensors.size()>());
  }
};

struct Unknown {
  static constexpr bool kIs = false;
  static const Signature &signature(const Description &call) { return *call.signature; }

  template <typename Test>
  static bool all_of(TensorSet tensors, Test test) {
    for (const int i : tensors) {
      if (!test(i)) return false;
    }
    return true;
  }
};

// The parts of describe() that few calls need, in description.cpp.
[[gnu::noinline, gnu::pure]] bool is_contiguous(const GivenTensor &tensor);
[[gnu::noinline]] TensorSet spared_tensors(const Description &call);
[[gnu::noinline]] bool has_other_shape(int tensor, Description &call);  // that of groups, or one that broadcasts

inline Fault check_context(const normkiln_context *&context) {
  if (context == nullptr) return Fault::kNone;
  const normkiln_context &c = *context;
  if (c.struct_size != sizeof(c)) [[unlikely]] {
    if (c.struct_size != 0 || c.device != NORMKILN_CPU || c.parallel_for != nullptr || c.threads != 0 ||
        c.workspace != nullptr)
      return Fault::kContextSize;
    context = nullptr;
    return Fault::kNone;
  }
  if (c.device != NORMKILN_CPU) return c.device == NORMKILN_CUDA ? Fault::kNone : Fault::kDevice;
  if (c.threads < 0) return Fault::kThreads;
  return c.threads > 1 && c.parallel_for == nullptr ? Fault::kParallelFor : Fault::kNone;
}

// The first tensor, unless a backward does without it and has another element of the op's dtype.
inline int find_lead(const Signature &signature, const void *args) {
  if (signature.tensors[0].used_in == kEveryDtype && !signature.spared.has(0)) return 0;
  for (const int i : signature.elements) {
    if (signature.tensors[i].dtype == DtypeRule::kOp && is_given(signature.tensors[i], args)) return i;
  }
  return 0;
}

inline Fault describe_lead(const Signature &signature, const GivenTensor &x, Description &call) {
  call.dtype = x.dtype;
  if (x.dtype < NORMKILN_F32 || x.dtype > NORMKILN_F64)
    return x.dtype == 0 && x.data == nullptr ? Fault::kAbsent : Fault::kLeadsDtype;
  const auto normalized_rank = read_field<int32_t>(call.args, signature.layout.normalized_rank);
  if (normalized_rank < 0 || x.rank < std::max(normalized_rank, 1) || x.rank > NORMKILN_MAX_RANK || x.shape == nullptr)
    return Fault::kNormalizedRank;
  const int row_rank = call.row_rank = x.rank - std::max(normalized_rank, 1);
  int64_t rows = 1, width = 1, product = 1;  // the product leaves out zeros, so that it bounds the other two
  for (int d = 0; d < x.rank; d++) {
    const int64_t size = x.shape[d];
    if (size < 0) return Fault::kNegativeSize;
    if (size != 0 && __builtin_mul_overflow(product, size, &product)) return Fault::kTooManyElements;
    if (d < row_rank) {
      rows *= size;
    } else {
      width *= size;
    }
  }
  call.rows = rows, call.width = width;
  if (product > kMostElements) return Fault::kTooManyElements;
  if (width > NORMKILN_MAX_WIDTH) return Fault::kTooWide;
  return (width & (signature.neighbours.width_multiple() - 1)) == 0 ? Fault::kNone : Fault::kWidthMultiple;
}

// Whether a tensor has the usual shape of an element, a column or a row's value.
inline bool fits(Kind kind, const GivenTensor &t, const GivenTensor &x, const Description &call) {
  if (t.shape == nullptr) return kind == Kind::kRow && t.rank == 0 && call.row_rank == 0;
  if (kind == Kind::kRow && t.rank == 1 && t.shape[0] == call.rows) return true;
  const int first = kind == Kind::kColumn ? call.row_rank : 0;
  if (kind == Kind::kRow ? t.rank < call.row_rank || t.rank > x.rank : t.rank != x.rank - first) return false;
  if (kind != Kind::kRow && t.shape == x.shape + first) return true;
  for (int d = 0; d < t.rank; d++) {
    if (t.shape[d] != (kind == Kind::kRow && d >= call.row_rank ? 1 : x.shape[first + d])) return false;
  }
  return true;
}

template <typename K>
Fault describe_tensor(int i, const GivenTensor &x, Description &call) {
  const Signature &signature = K::signature(call);
  const Operand &operand = signature.tensors[i];
  const GivenTensor &t = call.field(operand);
  const Kind kind = operand.kind;
  if (!operand.allows(t.dtype, call.dtype)) return Fault::kDtype;
  call.bytes[i] = (kind == Kind::kColumn ? 1 : call.rows) * (kind == Kind::kRow ? 1 : call.width) * size_of(t.dtype);
  if (!K::kIs && operand.broadcasts) call.differs[i] = kind == Kind::kColumn ? 0 : kEveryDimension;
  if (kind == Kind::kGroup || (&t != &x && !fits(kind, t, x, call))) {
    if (K::kIs || (kind != Kind::kGroup && !operand.broadcasts) || !has_other_shape(i, call)) return Fault::kShape;
  }
  if (operand.needs_columns && call.width == 0 && call.rows != 0) return Fault::kNoColumns;
  if (const int8_t like = operand.shape_like; !K::kIs && like >= 0 && operand.broadcasts && call.given.has(like)) {
    if (call.differs[like] != call.differs[i]) return Fault::kShapeUnlike;
  }
  if (const int8_t like = operand.dtype_like; like >= 0 && call.given.has(like)) {
    if (call.field(signature.tensors[like]).dtype != t.dtype) return Fault::kDtypeUnlike;
  }
  if (operand.needs >= 0 && !call.given.has(operand.needs)) return Fault::kAlone;
  if (t.strides != nullptr && !is_contiguous(t)) call.strided.add(i);
  call.given.add(i);
  return Fault::kNone;
}

// Checks dtypes, shapes and the context, and follows no data pointer. `call` brings its first three members, and
// `args` has the signature's size.
template <typename K>
[[gnu::flatten]] Fault describe(Description &call) {
  const Signature &signature = K::signature(call);
  Fault fault = check_context(call.given_context);
  if (fault != Fault::kNone) return fault;
  const int lead = call.at_fault = call.lead = K::kIs ? 0 : find_lead(signature, call.args);
  const GivenTensor &x = call.field(signature.tensors[lead]);
  fault = describe_lead(signature, x, call);
  if (fault != Fault::kNone) return fault;
  call.accumulates =
      signature.layout.accumulate != 0 && read_field<int32_t>(call.args, signature.layout.accumulate) != 0;
  call.given = call.strided = call.broadcast = {};
  const TensorSet used =
      K::kIs ? signature.all()
             : signature.used_in[call.dtype - 1] - (signature.spared.empty() ? TensorSet() : spared_tensors(call));
  const bool are_valid = K::all_of(signature.all(), [&](int i) {
    call.at_fault = i;
    if (is_given(signature.tensors[i], call.args)) return (fault = describe_tensor<K>(i, x, call)) == Fault::kNone;
    fault = Fault::kAbsent;
    return signature.tensors[i].optional || !used.has(i);
  });
  if (!are_valid) return fault;
  call.present = call.given & used;
  call.broadcast = call.broadcast & used;
  return Fault::kNone;
}

}  // namespace normkiln::internal

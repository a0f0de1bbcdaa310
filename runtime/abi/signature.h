// The operands of one pass of one op, as data. Whatever handles a call loops over them, and knows none by name.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "normkiln/normkiln.h"

namespace normkiln::internal {

enum class Pass : int32_t { kForward, kBackward };

inline constexpr std::array kPasses = {Pass::kForward, Pass::kBackward};
inline constexpr std::array kDtypes = {NORMKILN_F32, NORMKILN_F16, NORMKILN_BF16, NORMKILN_F64};

constexpr const char *name_of(Pass pass) { return pass == Pass::kForward ? "forward" : "backward"; }
constexpr const char *name_of(normkiln_dtype dtype) { return std::array{"f32", "f16", "bf16", "f64"}[dtype - 1]; }
constexpr int size_of(normkiln_dtype dtype) { return 0x82240 >> (4 * dtype) & 0xf; }

// The dtype of the arithmetic, of a row's values, and of columns as a CPU kernel reads them.
constexpr normkiln_dtype compute_dtype(normkiln_dtype dtype) { return dtype == NORMKILN_F64 ? dtype : NORMKILN_F32; }

constexpr int kMostTensors = 32, kMostScalars = 8;

// What has a value of its own: each element of the first tensor, each of its columns, each of its rows, or the call.
enum class Kind : uint8_t { kElement, kColumn, kRow, kScalar };

// A summed operand is an output with a value for each column, to which every row adds.
enum class Role : uint8_t { kRead, kWritten, kSummed };

// The op's dtype is that of the first tensor.
enum class DtypeRule : uint8_t { kOp, kArithmetic, kEither };

struct Operand {
  const char *name;
  uint16_t offset;  // of its field in the caller's struct: a normkiln_input, a normkiln_output or a double
  Kind kind;
  Role role = Role::kRead;
  DtypeRule dtype = DtypeRule::kOp;
  bool optional = false;
  bool overwritable = false;  // an element output may lie on the very same elements
  int8_t needs = -1;          // the index of a tensor without which this one has to be absent
  int8_t dtype_like = -1;     // the index of a tensor whose dtype this one has, if that is present
  float if_absent = 0;        // what an element or a column reads as. A row input is computed again, by the forward

  constexpr bool is_output() const { return role != Role::kRead; }
  constexpr normkiln_dtype dtype_in_kernel(normkiln_dtype op) const {
    return dtype == DtypeRule::kOp ? op : compute_dtype(op);
  }
  constexpr bool allows(normkiln_dtype own, normkiln_dtype op) const {
    return (dtype != DtypeRule::kArithmetic && own == op) || (dtype != DtypeRule::kOp && own == compute_dtype(op));
  }
};

// Some of a signature's tensors. A loop over it gives their indices, in rising order.
struct TensorSet {
  uint32_t bits = 0;

  constexpr bool empty() const { return bits == 0; }
  constexpr int size() const {  // without the instruction, std::popcount is a call of the compiler's library
    const uint32_t pairs = bits - (bits >> 1 & 0x55555555), fours = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333);
    return static_cast<int>(((fours + (fours >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24);
  }
  constexpr bool has(int index) const { return (bits >> index & 1) != 0; }
  constexpr void add(int index, bool wanted = true) { bits |= uint32_t{wanted} << index; }
  constexpr TensorSet before(int index) const { return {bits & ((uint32_t{1} << index) - 1)}; }
  constexpr TensorSet operator&(TensorSet other) const { return {bits & other.bits}; }
  constexpr TensorSet operator|(TensorSet other) const { return {bits | other.bits}; }
  constexpr TensorSet operator-(TensorSet other) const { return {bits & ~other.bits}; }
  constexpr bool operator==(const TensorSet &) const = default;

  constexpr TensorSet begin() const { return *this; }
  static constexpr TensorSet end() { return {}; }
  constexpr int operator*() const { return std::countr_zero(bits); }
  constexpr void operator++() { bits &= bits - 1; }
};

// The first tensor is an element input, and gives a call its shape and dtype. The outputs come after the inputs, the
// summed ones side by side. The last is the main output, an element. A backward's tensor that has the name of one of
// the forward's is that tensor.
struct Signature {
  constexpr Signature(const char *name, normkiln_op op, Pass pass, size_t rank_offset, std::span<const Operand> tensors,
                      std::span<const Operand> scalars, const Signature *forward = nullptr)
      : name(name), op(op), pass(pass), rank_offset(rank_offset), tensors(tensors), scalars(scalars), forward(forward) {
    for (int i = 0; i <= main_output(); i++) {
      const Operand &t = tensors[i];
      (t.kind == Kind::kElement ? elements : t.kind == Kind::kColumn ? columns : rows).add(i);
      (t.role == Role::kRead ? inputs : t.role == Role::kWritten ? written : summed).add(i);
      in_forward[i] = static_cast<int8_t>(pass == Pass::kBackward ? forward->index_of(t.name) : -1);
      extras.add(i, t.kind == Kind::kElement && t.optional && (!t.is_output() || t.needs >= 0));
    }
  }

  constexpr int main_output() const { return static_cast<int>(tensors.size()) - 1; }
  constexpr TensorSet outputs() const { return written | summed; }
  constexpr TensorSet all() const { return inputs | outputs(); }

  // Among the tensors, or -1.
  constexpr int index_of(std::string_view wanted) const {
    const auto found = std::ranges::find(tensors, wanted, &Operand::name);
    return found == tensors.end() ? -1 : static_cast<int>(found - tensors.begin());
  }

  const char *name;  // of the op
  normkiln_op op;
  Pass pass;
  size_t rank_offset;  // of normalized_rank in the caller's struct
  std::span<const Operand> tensors, scalars;
  const Signature *forward;  // of a backward
  TensorSet elements, columns, rows, inputs, written, summed;
  TensorSet extras;  // optional element inputs, and the outputs that need them. Most calls go without
  std::array<int8_t, kMostTensors> in_forward{};  // the index that each tensor has there, or -1
};

// An operand's field in the caller's struct. A normkiln_output has the layout of a normkiln_input.
template <typename Field = normkiln_input>
Field read_field(const void *args, size_t offset) {
  Field field;
  __builtin_memcpy(static_cast<void *>(&field), static_cast<const char *>(args) + offset, sizeof(field));
  return field;
}

template <typename Field>
void write_field(void *args, size_t offset, const Field &field) {
  __builtin_memcpy(static_cast<char *>(args) + offset, static_cast<const void *>(&field), sizeof(field));
}

}  // namespace normkiln::internal

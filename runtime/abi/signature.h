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
// Those that an op can have.
inline constexpr std::array kDtypes = {NORMKILN_F32, NORMKILN_F16, NORMKILN_BF16, NORMKILN_F64};
constexpr normkiln_dtype kLastDtype = NORMKILN_E8M0;

constexpr const char *name_of(Pass pass) { return pass == Pass::kForward ? "forward" : "backward"; }
constexpr const char *name_of(normkiln_dtype dtype) {
  return std::array{"f32", "f16", "bf16", "f64", "i8", "f8e4m3", "bool", "e8m0"}[dtype - 1];
}
inline constexpr std::array<uint8_t, kLastDtype + 1> kSizes = {0, 4, 2, 2, 8, 1, 1, 1, 1};
constexpr int size_of(normkiln_dtype dtype) { return kSizes[dtype]; }

// The dtype of the arithmetic, of a row's values, and of columns as a CPU kernel reads them.
constexpr normkiln_dtype compute_dtype(normkiln_dtype dtype) { return dtype == NORMKILN_F64 ? dtype : NORMKILN_F32; }

constexpr int kMostTensors = 32, kMostScalars = 8;

// What has a value of its own: each element of the first tensor, each of its columns, each group of adjacent columns in
// a row, each row, or the call.
enum class Kind : uint8_t { kElement, kColumn, kGroup, kRow, kScalar };
inline constexpr std::array kKindNames = {"element", "column", "group", "row", "scalar"};
constexpr const char *name_of(Kind kind) { return kKindNames[static_cast<int>(kind)]; }

// The other columns of its row that a column works with, apart from sums over all of them.
struct Neighbours {
  int16_t group_size = 0;
  bool halves = false, pairs = false;  // the op has rotate_half, or rotate_pairs

  constexpr int width_multiple() const { return group_size != 0 ? group_size : halves || pairs ? 2 : 1; }
  constexpr bool any() const { return group_size != 0 || halves || pairs; }
};

// A summed operand is an output with a value for each column, to which every row adds.
enum class Role : uint8_t { kRead, kWritten, kSummed };

// The op's dtype is that of the forward's first input.
enum class DtypeRule : uint8_t { kOp, kArithmetic, kEither, kFixed };

constexpr uint8_t bit_of(normkiln_dtype dtype) { return 1 << (dtype - 1); }
constexpr uint8_t kEveryDtype = 0xf;

// The compiler copies its bytes into the table, so it has no padding.
struct Operand {
  const char *name;
  uint16_t
      offset;  // of its field in the caller's struct: a normkiln_input, a normkiln_output or a double. 0: it has none
  Kind kind;
  Role role = Role::kRead;
  DtypeRule dtype = DtypeRule::kOp;
  bool optional = false;
  bool overwritable = false;  // an element output may lie on the very same elements
  int8_t needs = -1;          // the index of a tensor without which this one has to be absent
  double if_absent = 0;       // what an element or a column reads as. A norm's forward computes a row input again
  int8_t dtype_like = -1;     // the index of an earlier tensor whose dtype this one has, if that is present
  int8_t shape_like = -1;     // likewise
  bool is_extra = false;      // most calls go without, so the CPU has separate kernels for those with it
  bool broadcasts = false;    // a column may differ along leading dimensions, and a row's value be shared along them
  uint8_t used_in = kEveryDtype;  // bit_of() the op's dtypes in which kernels use it. In the others it may be absent
  uint8_t fixed_dtype = 0;
  bool needs_columns = false;  // a call that has it is refused at a width of 0, where no kernel runs
  uint8_t spared_in = 0;       // those of used_in in which only the gradients of row outputs need it

  constexpr bool is_output() const { return role != Role::kRead; }
  constexpr normkiln_dtype dtype_in_kernel(normkiln_dtype op) const {
    return dtype == DtypeRule::kOp ? op : dtype == DtypeRule::kFixed ? normkiln_dtype(fixed_dtype) : compute_dtype(op);
  }
  constexpr bool allows(normkiln_dtype own, normkiln_dtype op) const {
    return own == dtype_in_kernel(op) || (dtype == DtypeRule::kEither && own == op);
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

// A std::span whose layout is known.
template <typename T>
struct List {
  constexpr List(std::span<const T> all) : first(all.data()), count(all.size()) {}
  constexpr const T *begin() const { return first; }
  constexpr const T *end() const { return first + count; }
  constexpr size_t size() const { return count; }
  constexpr const T &operator[](size_t index) const { return first[index]; }

  const T *first;
  size_t count;
};

// Where a caller's struct has what is no operand.
struct StructLayout {
  uint16_t size, normalized_rank;
  uint16_t accumulate = 0;  // 0: it has none
  uint16_t unused = 0;
};

// The first tensor is the forward's first input: an element, which gives a call its shape and dtype. A backward that
// does not use it takes those from the others. The outputs come after the inputs, the summed ones side by side. The
// last is the main output, an element. A backward's tensor that has the name of one of the forward's is that tensor.
//
// It points only at its name, its operands and its forward, and has no padding, for the sake of the table.
struct Signature {
  constexpr Signature(const char *name, normkiln_op op, Pass pass, StructLayout layout,
                      std::span<const Operand> tensors, std::span<const Operand> scalars,
                      const Signature *forward = nullptr, Neighbours neighbours = {})
      : name(name),
        forward(forward),
        tensors(tensors),
        scalars(scalars),
        op(op),
        pass(pass),
        layout(layout),
        neighbours(neighbours) {
    for (int i = 0; i <= main_output(); i++) {
      const Operand &t = tensors[i];
      (t.kind == Kind::kElement  ? elements
       : t.kind == Kind::kColumn ? columns
       : t.kind == Kind::kGroup  ? grouped
                                 : rows)
          .add(i);
      (t.role == Role::kRead ? inputs : t.role == Role::kWritten ? written : summed).add(i);
      in_forward[i] = static_cast<int8_t>(pass == Pass::kBackward ? forward->index_of(t.name) : -1);
      gradients.add(i, pass == Pass::kBackward && t.role == Role::kRead && in_forward[i] < 0);
      spared.add(i, t.spared_in != 0);
      extras.add(i, t.is_extra);
      broadcasting.add(i, t.broadcasts);
      for (const normkiln_dtype dtype : kDtypes) used_in[dtype - 1].add(i, (t.used_in & bit_of(dtype)) != 0);
    }
  }

  constexpr int main_output() const { return static_cast<int>(tensors.size()) - 1; }
  constexpr TensorSet outputs() const { return written | summed; }
  constexpr TensorSet all() const { return inputs | outputs(); }

  // The values that a tensor has for a row.
  constexpr int64_t width_of(int tensor, int64_t width) const {
    return rows.has(tensor) ? 1 : grouped.has(tensor) ? width / neighbours.group_size : width;
  }

  // Among the tensors, or -1.
  constexpr int index_of(std::string_view wanted) const {
    const auto found = std::ranges::find(tensors, wanted, &Operand::name);
    return found == tensors.end() ? -1 : static_cast<int>(found - tensors.begin());
  }

  const char *name;          // of the op
  const Signature *forward;  // of a backward
  List<Operand> tensors, scalars;
  normkiln_op op;
  Pass pass;
  StructLayout layout;
  Neighbours neighbours;
  TensorSet elements, columns, grouped, rows, inputs, written, summed, extras, broadcasting;
  TensorSet gradients, spared;                    // those that arrive at a backward; those with a spared_in
  std::array<TensorSet, kDtypes.size()> used_in;  // by the op's dtype, less one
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

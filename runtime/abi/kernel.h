// What the compiler and the runtime agree on: how a kernel is called, and how the table describes it.
#pragma once

#include "runtime/abi/norms.h"
#include "runtime/abi/targets.h"
#include "runtime/abi/version.h"

namespace normkiln::internal {

struct Range {
  int64_t min, max;
  constexpr bool contains(int64_t value) const { return value <= max && min <= value; }
  constexpr bool operator==(const Range &) const = default;
};
constexpr Range kAnyWidth = {1, NORMKILN_MAX_WIDTH};
constexpr Range kAnyRows = {1, INT64_MAX};

// A row is read in groups of columns, and each place in a group has its own running sum. If the width is ragged, one
// more group covers the row's last columns and ignores those that it shares with the group before, so no access is ever
// masked. The size of a group decides the bits of a sum: it depends on the width and dtype, never on target or
// schedule.
constexpr int kSmallGroup = 8, kLargestGroup = 32;
inline constexpr std::array kWidthClasses = {Range{1, kSmallGroup - 1}, Range{kSmallGroup, kLargestGroup - 1},
                                             Range{kLargestGroup, kAnyWidth.max}};
constexpr int group_size(normkiln_dtype dtype, int64_t width) {
  if (width < kSmallGroup) return 1;
  return (width < kLargestGroup ? kSmallGroup : kLargestGroup) / (dtype == NORMKILN_F64 ? 2 : 1);
}

// Paired kernels read bf16 as 32-bit words and hold even and odd columns in separate vectors. Their parameters and
// partial sums are kept in that order too, in whole groups, so that no loop shuffles them.
constexpr bool is_paired(normkiln_dtype dtype, int64_t width) {
  return dtype == NORMKILN_BF16 && width >= kLargestGroup;
}

constexpr int kMaxRowsPerStep = 32;

// In channels-first data a row is a pixel, and neighbouring rows are adjacent. Its kernels hold a row in each lane.
constexpr int kLeastPixelsPerStep = 16, kMostPixelsPerStep = 64;

// What a kernel computes, beside its pass.
struct Form {
  normkiln_op op = NORMKILN_LAYER_NORM;
  int16_t extras = 0;  // it takes the signature's extras; a CUDA kernel decides that as it runs, and never says so here
  int16_t channels_first = 0;
  constexpr bool operator==(const Form &) const = default;
};

// The tensors that a CPU kernel of this form reads or writes.
constexpr TensorSet tensors_in_kernel(const Signature &signature, normkiln_dtype dtype, const Form &form) {
  return signature.used_in[dtype - 1] - (form.extras != 0 ? TensorSet() : signature.extras);
}

// A kernel that splits columns is called twice. The first call measures whole rows, and keeps what each row's elements
// share. The second writes and sums any slice of their columns from that. Both return how many values a row keeps.
enum class Phase : int32_t { kMeasure, kWrite };
constexpr int kSliceMultiple = 64, kNarrowestSlice = 256;

// The stride of a column is one of these. Or, for a kernel that steps_through_columns(), it is the distance between the
// columns of two rows. Only a kernel that reads in place takes an absent one, for which one group stands.
constexpr int32_t kAbsentColumn = 0, kSharedColumn = 1;

// In the signature's order. A column is in the compute dtype and in whole groups, and a summed one is added to. Of the
// other outputs, a kernel skips those that are null, but never the main one.
struct KernelArguments {
  int32_t rows;  // a multiple of the kernel's row_multiple
  int32_t width;
  std::array<double, kMostScalars> scalar;
  std::array<void *, kMostTensors> data;
  // Of an element tensor, in elements: between rows, or between columns for a channels-first kernel. Of a column, see
  // kAbsentColumn.
  std::array<int32_t, kMostTensors> stride;
  int32_t rounds_bf16;  // the CPU has AVX512-BF16

  // For a kernel that splits columns.
  Phase phase;
  int32_t kept_stride;
  std::byte *kept;

  TensorSet given;  // an op file's gradient that is not among these reads as zeros

  std::byte *scratch;  // see scratch_bytes()
};
using KernelFunction = int (*)(const KernelArguments *);

enum class Footprint : int16_t { kAny, kFitsCache, kExceedsCache };

// CPUs of other makers count as Intel's.
enum class Vendor : int16_t { kAny, kIntel, kAmd };
inline constexpr std::array kVendors = {Vendor::kIntel, Vendor::kAmd};
constexpr const char *name_of(Vendor vendor) { return vendor == Vendor::kAmd ? "amd" : "intel"; }

// Streaming stores are fast only if they fill each cache line in one go. A kernel that writes row after row does so in
// blocks. One that writes several rows at once, or across pixels, needs whole lines. A staged one collects whole lines
// first, and so takes any alignment, but no gaps between the rows.
constexpr int kStaged = 1, kStreamedBlock = 16, kCacheLine = 64;

// How a CUDA kernel reaches a row. The general one takes any layout, and reads a row once for each sweep over it. The
// others need adjacent columns; vectors also need a row of whole, aligned 16 bytes.
enum class Access : int16_t { kGeneral, kScalar, kVector };

// The calls that a kernel takes. The compiler copies its bytes into the table, so it has no padding.
struct Conditions {
  Range width = kAnyWidth;
  Range rows = kAnyRows;
  Target target = Target::kBaseline;
  Pass pass = Pass::kForward;
  normkiln_dtype dtype = NORMKILN_F32;
  Form form = {};
  int16_t step = 1;  // the rows that it takes at a time
  GpuSet gpus = 0;   // that it is for, and has code for
  Footprint footprint = Footprint::kAny;
  int16_t row_multiple = 1;    // the last step may have any multiple of this many rows
  int16_t reads_in_place = 0;  // its columns have the op's dtype and order
  int16_t streams = 0;         // if it does, output rows have to start and end at multiples of this many bytes
  Access access = Access::kGeneral;
  Vendor vendor = Vendor::kAny;
  int16_t splits_columns = 0;      // it takes only the calls whose threads do that
  int16_t columns_per_thread = 0;  // on CUDA; if it has them, a row's threads follow from the width
  int16_t max_idle_percent = 100;  // of the columns that those threads could hold

  // These follow from the op.
  int16_t least_threads = 1;  // of a row on CUDA, so that a column's neighbours lie in its warp
  int16_t halves = 0;         // on CUDA, even threads have the first half of the row and odd ones the second
  int16_t scratch_rows = 0;   // on a CPU, for each row of a step. On CUDA, see writes_apart()
};

// Whether each row may have columns of its own, if its op's columns broadcast.
constexpr bool steps_through_columns(const Conditions &kernel) {
  return kernel.row_multiple == 1 && kernel.splits_columns == 0;
}

// Room for a value for each column of each group, the tail included, and then up to a multiple of the largest group.
constexpr int64_t slots_for(int64_t width) { return (width + kLargestGroup - 1) & -kLargestGroup; }

// Where a CPU kernel keeps values between its sweeps over a row.
constexpr int64_t scratch_bytes(const Conditions &kernel, int64_t width) {
  return slots_for(width) * kernel.scratch_rows * kernel.step * size_of(compute_dtype(kernel.dtype));
}

struct CudaKernel;

struct Kernel {
  KernelFunction run;  // one of these two is null
  const CudaKernel *cuda;
  const char *name;
  const char *origin;  // the schedule file and entry
  Conditions conditions;
};

// Small kernels around the main ones. Each reads `width` elements of its first tensor and writes its second.
enum class Support : int32_t {
  kF16ToF32,
  kF32ToF16,
  kBf16ToF32,
  kF32ToBf16,
  kBf16ToPaired,  // these four take whole groups
  kF32ToPaired,
  kPairedToBf16,
  kPairedToF32,
  kAddToTotals,  // adds whole groups of f32 to f64
  kTranspose16,  // these two take `rows` of `width`, with strides, and need a cache line of each
  kTranspose32,
  kCount
};

// Kernels of one target, pass, dtype and form are a family, which a table lists together, in the order of selection.
constexpr int kFamilies = kTargets.size() * kNorms.size() * kPasses.size() * kDtypes.size() * 4;
constexpr int family_in_table(Target target, Pass pass, normkiln_dtype dtype, const Form &form) {
  size_t index = (static_cast<size_t>(target) * kNorms.size()) + (form.op == NORMKILN_RMS_NORM ? 1 : 0);
  index = (index * kPasses.size()) + static_cast<size_t>(pass);
  index = (index * kDtypes.size()) + dtype - 1;
  return (static_cast<int>(index) * 4) + (2 * form.channels_first) + form.extras;
}
constexpr int family_in_table(const Conditions &c) { return family_in_table(c.target, c.pass, c.dtype, c.form); }

// Tells the families of all tables apart, and sorts them table by table, with that of the norms first.
constexpr int64_t family_of(const Conditions &c) {
  return (is_norm(c.form.op) ? 0 : int64_t{c.form.op} * kFamilies) + family_in_table(c);
}

// The two norms share one. Each op file has its own, so that a program links only the ops that it calls.
struct KernelTable {
  const Kernel *kernels;
  std::array<const Signature *, 2> signatures;  // by pass; null for the norms, and for a backward that does not exist
  const char *description;                      // of an op file, as JSON; null for the norms
  const KernelTable *wide;  // of an op with "either" inputs: the same op, with those in f32. It is next in the list
  std::array<std::array<KernelFunction, static_cast<int>(Support::kCount)>, kTargets.size()> support;
  std::array<const CudaKernel *, 2> cuda_totals;    // they add up a backward's partial sums, of f32 and of f64
  void *(*open_library)(const char *, int);         // dlopen, which a library without CUDA kernels should not link to
  std::array<int32_t, kFamilies + 1> family_start;  // the last is the number of kernels
};

}  // namespace normkiln::internal

// The compiler writes these two, each in an object of its own: the norms' table, and all tables with a null behind
// them.
extern "C" NORMKILN_API const normkiln::internal::KernelTable normkiln_kernel_table __asm__(NORMKILN_TABLE_SYMBOL);
#define NORMKILN_TABLES_SYMBOL NORMKILN_TABLE_SYMBOL "_list"
extern "C" NORMKILN_API const normkiln::internal::KernelTable *const normkiln_kernel_tables[] __asm__(
    NORMKILN_TABLES_SYMBOL);

// A shared library also has a pointer to the text of generators/spec/op/graphs.h, for the op files in that list.
#define NORMKILN_GRAPHS_SYMBOL NORMKILN_TABLE_SYMBOL "_graphs"

// It also writes each public function, as a call of one of these in the runtime, which so depends on no table.
#define NORMKILN_RUN_SYMBOL NORMKILN_TABLE_SYMBOL "_run"
#define NORMKILN_MEASURE_SYMBOL NORMKILN_TABLE_SYMBOL "_measure"
#define NORMKILN_ERROR_SYMBOL NORMKILN_TABLE_SYMBOL "_error"
extern "C" {
NORMKILN_API normkiln_status normkiln_run(const void *args, const normkiln_context *context,
                                          const normkiln::internal::KernelTable *table,
                                          normkiln::internal::Pass pass) __asm__(NORMKILN_RUN_SYMBOL);
NORMKILN_API normkiln_status normkiln_measure(const void *args, const normkiln_context *context, size_t *workspace_size,
                                              const normkiln::internal::KernelTable *table,
                                              normkiln::internal::Pass pass) __asm__(NORMKILN_MEASURE_SYMBOL);
NORMKILN_API const char *normkiln_error() __asm__(NORMKILN_ERROR_SYMBOL);
}

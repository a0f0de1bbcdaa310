#include "runtime/cpu/bands.h"

#include <cstring>

#include "runtime/call/regroup.h"
#include "runtime/call/scratch.h"
#include "runtime/cpu/columns.h"
#include "runtime/cpu/tasks.h"

namespace normkiln::internal {
namespace {

// A band's columns should stay in the cache, and a band should repay calling a kernel.
constexpr int64_t kMostInBand = 4096, kLeastInBand = 1024;

// The rows after which the columns repeat, or 0 if they do not change with each row.
int64_t period_of(const Description &call) {
  const GivenTensor &x = call.field(call.lead);
  const uint64_t differs = call.differs[*call.broadcast];
  if (x.rank > kMostBroadcastRank || !(call.broadcast - call.signature->columns).empty()) return 0;
  for (const int i : call.broadcast) {
    if (call.differs[i] != differs) return 0;
  }
  int64_t period = 1;
  for (int d = std::countr_zero(differs); d < call.row_rank; d++) {
    if (x.shape[d] > 1 && (differs >> d & 1) == 0) return 0;
    period *= x.shape[d];
  }
  return period;
}

struct Bands {
  // The same columns as those of so many rows, since those have whole groups.
  Columns columns_of(int64_t rows) const { return {call.dtype, rows * call.width, support}; }
  std::byte *at_row(int i, int64_t row) const {
    const GivenTensor &t = call.field(i);
    return static_cast<std::byte *>(const_cast<void *>(t.data)) +
           (row * signature.width_of(i, call.width) * size_of(t.dtype));
  }

  void prepare(int64_t first, int64_t count, KernelArguments &arguments, std::byte *scratch) const {
    for (const int i : columns) {
      std::byte *own = scratch + (columns.before(i).size() * band_bytes);
      const bool is_present = call.present.has(i), steps = call.broadcast.has(i) || totalled.has(i);
      const Columns layout = columns_of(steps ? count : 1);
      const normkiln_dtype dtype = is_present ? call.field(i).dtype : normkiln_dtype{};
      std::byte *given = is_present ? at_row(i, steps ? first : 0) : nullptr;
      if (signature.summed.has(i)) {
        std::memset(own, 0, layout.bytes());
      } else if (layout.usable_in_place(dtype)) {
        own = given;
      } else {
        layout.convert(given, dtype, signature.tensors[i].if_absent, own);
      }
      arguments.data[i] = own;
      arguments.stride[i] = steps ? static_cast<int32_t>(call.width) : kSharedColumn;
    }
  }

  void finish(int64_t first, int64_t count, const KernelArguments &arguments) const {
    for (const int i : signature.summed & call.present) {
      auto *sums = static_cast<std::byte *>(arguments.data[i]);
      if (totalled.has(i)) {
        for (int64_t row = 0; row < count; row++)
          columns_of(1).add_to_totals(sums + (row * columns_of(1).bytes()), totals_of(i));
      } else {
        columns_of(count).add(zeros, sums);  // which turn -0 into +0, as totals do
        columns_of(count).round(sums, at_row(i, first), call.field(i).dtype);
      }
    }
  }

  void run_part(int64_t part, KernelArguments arguments, std::byte *scratch) const {
    const int64_t first = part / pieces * band_rows, count = std::min(band_rows, period - first), piece = part % pieces;
    arguments.scratch = scratch + (columns.size() * band_bytes);
    arguments.rows = static_cast<int32_t>(count);
    prepare(first, count, arguments, scratch);
    for (int64_t repeat = repeats * piece / pieces; repeat < repeats * (piece + 1) / pieces; repeat++) {
      for (const int i : call.present - signature.columns) arguments.data[i] = at_row(i, (repeat * period) + first);
      kernel->run(&arguments);
    }
    finish(first, count, arguments);
  }

  double *totals_of(int i) const { return totals + (totalled.before(i).size() * call.width); }

  const Description &call;
  const Signature &signature;
  const KernelFunction *support;
  int64_t period, repeats, band_rows;
  TensorSet columns, totalled;  // of the first, the sums that all rows share
  const Kernel *kernel = nullptr;
  int64_t pieces = 1;  // of the repeats, where threads outnumber the bands
  size_t band_bytes = 0;
  std::byte *zeros = nullptr;
  double *totals = nullptr;
};

}  // namespace

bool run_in_bands(const Description &call, const Dispatch &dispatch, std::span<const Kernel> family,
                  const KernelFunction *support, Request request, const KernelArguments &arguments,
                  std::span<std::byte> on_stack) {
  const Signature &signature = *call.signature;
  const int64_t period = period_of(call), width = call.width;
  if (period * width < kLeastInBand || width > kMostInBand / 4 || width % kLargestGroup != 0) return false;
  Bands bands = {call,
                 signature,
                 support,
                 period,
                 call.rows / period,
                 std::min(kMostInBand / width, period),
                 signature.columns & signature.used_in[call.dtype - 1],
                 (signature.summed & call.present) - call.broadcast};
  const normkiln_context context = call.given_context != nullptr ? *call.given_context : normkiln_context{};
  int64_t tasks = cut_into_parts({call.rows, width}, context.threads, dispatch).most_tasks;
  const bool has_sums = !signature.summed.empty();
  if ((has_sums && bands.repeats > rows_per_chunk(bands.repeats, width)) || (tasks > 1 && !bands.totalled.empty()))
    return false;
  const int64_t count = (period + bands.band_rows - 1) / bands.band_rows;
  if (tasks > 1 && !has_sums) bands.pieces = std::clamp<int64_t>(4 * tasks / count, 1, bands.repeats);
  if (count * bands.pieces < tasks) return false;

  request.address_bits = kCannotStream, request.is_contiguous = false, request.has_columns_for_each_row = true;
  bands.kernel = select(family, request, 1);
  ScratchLayout band, of_task, layout;
  band.add(bands.columns_of(bands.band_rows).bytes());
  bands.band_bytes = band.size();
  of_task.add(static_cast<int64_t>(bands.columns.size() * band.size()) +
              scratch_bytes(bands.kernel->conditions, width));
  layout.add(has_sums ? static_cast<int64_t>(band.size()) : 0);
  const size_t totals = layout.add(bands.totalled.size() * width * int64_t{sizeof(double)}), shared = layout.size();
  const Scratch scratch(on_stack, shared + (tasks * of_task.size()));
  if (scratch.start() == nullptr) return false;
  bands.zeros = static_cast<std::byte *>(std::memset(scratch.start(), 0, shared));
  bands.totals = reinterpret_cast<double *>(scratch.start() + totals);

  share_parts(context, static_cast<int32_t>(tasks), count * bands.pieces, [&](int32_t task, int64_t part) {
    bands.run_part(part, arguments, scratch.start() + shared + (task * of_task.size()));
  });
  for (const int i : bands.totalled) {
    bands.columns_of(1).round_totals(bands.totals_of(i), bands.zeros);
    bands.columns_of(1).round(bands.zeros, bands.at_row(i, 0), call.field(i).dtype);
  }
  return true;
}

}  // namespace normkiln::internal

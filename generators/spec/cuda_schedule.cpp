#include "generators/spec/cuda_schedule.h"

#include <bit>

namespace normkiln::compiler {
namespace {

constexpr int kMostThreadsPerBlock = 1024, kMostThreadsPerSm = 2048;
constexpr int kMostRowsPerBlock = 128, kMostBlocksPerSm = 32;

void read_access(const JsonPlace &schedule, Conditions &c) {
  c.access = Access::kVector;
  const int multiple = columns_per_access(c);
  const bool possible = c.width.max / multiple * multiple >= c.width.min;
  if (schedule.has("access") ? schedule["access"].choice({"vector", "scalar"}) == 1 : !possible) {
    c.access = Access::kScalar;
  } else if (!possible) {
    schedule["access"].refuse(std::string("vectors of ") + name_of(c.dtype) + " need a width that is a multiple of " +
                              std::to_string(multiple));
  }
}

void read_block(const JsonPlace &schedule, KernelSpec &spec) {
  CudaSchedule &cuda = spec.cuda;
  const auto for_16_columns =
      static_cast<int>(std::bit_ceil(static_cast<uint64_t>((spec.conditions.width.max + 15) / 16)));
  const int threads = cuda.threads_per_row =
      schedule.integer_or("threads_per_row", 1, kMostThreadsPerRow, std::min(for_16_columns, kMostThreadsPerRow));
  if (threads % kWarp != 0 && kWarp % threads != 0) {
    schedule["threads_per_row"].refuse("expected 1, 2, 4, 8, 16 or a multiple of 32, but got " +
                                       std::to_string(threads));
  }
  if (columns_per_thread(spec) > kMostColumnsPerThread) {
    schedule["threads_per_row"].refuse("leaves a thread " + std::to_string(columns_per_thread(spec)) +
                                       " columns; the limit is " + std::to_string(kMostColumnsPerThread));
  }
  cuda.rows_per_block = schedule.integer_or("rows_per_block", 1, kMostRowsPerBlock, std::max(128 / threads, 1));
  const int block = threads * cuda.rows_per_block;
  if (block % kWarp != 0 || block > kMostThreadsPerBlock) {
    schedule["rows_per_block"].refuse("makes a block of " + std::to_string(block) +
                                      " threads; expected a multiple of 32, up to 1024");
  }
  cuda.blocks_per_sm =
      schedule.integer_or("blocks_per_sm", 1, kMostBlocksPerSm, std::max(kMostThreadsPerRow / block, 1));
  if (block * cuda.blocks_per_sm > kMostThreadsPerSm) {
    schedule["blocks_per_sm"].refuse("makes " + std::to_string(block * cuda.blocks_per_sm) +
                                     " threads on a multiprocessor; the limit is 2048");
  }
}

void read_backward_knobs(const JsonPlace &schedule, KernelSpec &spec) {
  CudaSchedule &cuda = spec.cuda;
  for (const char *key : {"prefetch", "shared_sums"}) {
    if (spec.conditions.pass == Pass::kForward && schedule.has(key)) schedule[key].refuse("is for the backward alone");
  }
  cuda.prefetch = schedule.has("prefetch") && schedule["prefetch"].choice({"none", "l2"}) == 1;
  cuda.shared_sums = std::min(schedule.integer_or("shared_sums", 0, 2, 0), gradients_of(spec.conditions.form.op));
  if (cuda.shared_sums > 0 && cuda.rows_per_block > 1) schedule["shared_sums"].refuse(R"(needs "rows_per_block": 1)");
}

}  // namespace

void read_cuda_entry(const JsonPlace &entry, KernelSpec &spec) {
  for (const char *key : {"rows", "exceeds_cache"}) {
    if (entry.has(key)) entry[key].refuse("is not for CUDA, where it would make a row's bits depend on the other rows");
  }
  if (entry.has("residual")) entry["residual"].refuse("is not for CUDA, where every kernel takes a residual");
  if (spec.conditions.form.channels_first != 0 && entry.has("width"))
    entry["width"].refuse("on CUDA, channels-first has only the general kernel");
  if (!entry.has("width")) {
    if (entry.has("schedule")) entry["schedule"].refuse("needs a width; the general CUDA kernel has no knobs");
    return;
  }
  if (spec.conditions.dtype == NORMKILN_F64) entry["dtypes"].refuse("on CUDA, f64 has only the general kernel");
  if (spec.conditions.width.max > kMostResidentWidth) {
    entry["width"].refuse("on CUDA, expected a width or a max of at most " + std::to_string(kMostResidentWidth));
  }
  const nlohmann::json no_knobs = nlohmann::json::object();
  const JsonPlace schedule = entry.has("schedule") ? entry["schedule"] : JsonPlace(no_knobs, spec.file);
  schedule.expect_keys({"access", "threads_per_row", "rows_per_block", "blocks_per_sm", "shared_sums", "prefetch"});
  read_access(schedule, spec.conditions);
  read_block(schedule, spec);
  read_backward_knobs(schedule, spec);
}

}  // namespace normkiln::compiler

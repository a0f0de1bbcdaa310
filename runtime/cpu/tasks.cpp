#include "runtime/cpu/tasks.h"

#include <array>
#include <atomic>
#include <bit>
#include <numeric>

namespace normkiln::internal {
namespace {

constexpr int64_t kPartsPerTask = 8, kShortestChunk = 16, kInterleavedRows = 64;

// Groups that share cache lines and pages take turns. A power of two is whole steps for any kernel whose step it holds.
int64_t rows_per_share(const Work &work, int64_t tasks) {
  const int64_t share = work.rows / std::min(tasks, work.rows);
  if (work.groups_interleave) return kInterleavedRows;
  if (share == work.rows) return work.rows;
  const int64_t wanted = std::max(share / kPartsPerTask, std::min<int64_t>(share / 2, kMostPixelsPerStep));
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(wanted, 1))));
}

// Where a backward has far fewer chunks than tasks, each chunk is cut into this many slices of columns. That changes
// the order of no sum, but reads the inputs twice and on different cores, which twice the tasks repay only in a large
// call. If the width allows, every task gets equally many.
int64_t slices_per_chunk(const Work &work, int64_t tasks, int64_t chunks, const Dispatch &dispatch) {
  const int64_t rows = work.rows, width = work.width;
  const bool is_large = rows >= 16 && rows * width >= (rows >= 128 ? 4 : 16) * tasks * dispatch.least_elements_per_task;
  if (rows == 1 || tasks < (is_large ? 2 : 4) * chunks) return 1;
  return std::clamp<int64_t>(width / kNarrowestSlice, 1, tasks / std::gcd(tasks, chunks));
}

}  // namespace

// Longer chunks would lose accuracy, and shorter ones time. Few wide rows get short ones, so that threads can share
// them.
int64_t rows_per_chunk(int64_t all, int64_t width) {
  int64_t rows = kLongestChunk;
  while (rows > kMaxRowsPerStep && all < 4 * rows && rows * width > 2 * int64_t{kLeastElementsPerTask}) rows /= 2;
  const bool is_halved = all <= rows && all > kShortestChunk && all * width >= 2 * int64_t{kLeastElementsPerTask};
  return is_halved ? static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(all - 1))) : rows;
}

Parts cut_into_parts(const Work &work, int64_t threads, const Dispatch &dispatch) {
  const int64_t tasks = threads <= 1 ? 1
                                     : std::clamp<int64_t>(work.rows * work.width / dispatch.least_elements_per_task, 1,
                                                           std::min(threads, kMostTasks));
  const int64_t group_rows = work.rows / work.groups;
  const int64_t chunk_rows = work.has_sums ? rows_per_chunk(group_rows, work.width) : rows_per_share(work, tasks);
  const int64_t in_group = (group_rows + chunk_rows - 1) / chunk_rows, chunks = work.groups * in_group;
  return {tasks, chunk_rows, in_group, chunks,
          work.has_sums && work.may_slice ? slices_per_chunk(work, tasks, chunks, dispatch) : 1};
}

void share_parts(const normkiln_context &context, int32_t tasks, int64_t parts, void (*work)(void *, int32_t, int64_t),
                 void *closure) {
  if (tasks == 1) {
    for (int64_t part = 0; part < parts; part++) work(closure, 0, part);
    return;
  }
  std::array<int64_t, kMostTasks> next;
  for (int32_t share = 0; share < tasks; share++) next[share] = share * parts / tasks;
  auto loop = [&](int32_t task) {
    for (int32_t i = task; i < task + tasks; i++) {
      const int32_t share = i % tasks;
      const int64_t end = (share + 1) * parts / tasks;
      const std::atomic_ref untaken(next[share]);
      while (untaken.load(std::memory_order_relaxed) < end) {
        if (const int64_t part = untaken.fetch_add(1, std::memory_order_relaxed); part < end) work(closure, task, part);
      }
    }
  };
  context.parallel_for(
      context.pool, tasks, [](void *own, int32_t i) { (*static_cast<decltype(loop) *>(own))(i); }, &loop);
}

}  // namespace normkiln::internal

// Splits work among the caller's threads.
#pragma once

#include <algorithm>

#include "runtime/call/select.h"

namespace normkiln::internal {

constexpr int64_t kMostTasks = 1024, kLongestChunk = 128;

[[gnu::noinline]] int64_t rows_per_chunk(int64_t all, int64_t width);

// How a call is cut up. Each group's rows are cut into chunks, and each chunk into slices of columns.
struct Parts {
  int64_t most_tasks;  // that repay their start
  int64_t chunk_rows, chunks_in_group, chunks, slices;

  int32_t tasks() const { return static_cast<int32_t>(std::min(most_tasks, chunks * slices)); }
};

// Where something is summed over the rows, the chunks depend on the shape alone.
struct Work {
  int64_t rows, width, groups = 1;
  bool groups_interleave = false, has_sums = true, may_slice = true;
};
Parts cut_into_parts(const Work &work, int64_t threads, const Dispatch &dispatch);

// Calls work(task, part) for each part. Each task begins on an even share of its own, whose rows a loop before this one
// has probably left in that core's cache. Then it helps the others, since threads seldom run equally fast, or start at
// the same time.
[[gnu::noinline]] void share_parts(const normkiln_context &context, int32_t tasks, int64_t parts,
                                   void (*work)(void *, int32_t, int64_t), void *closure);

template <typename Function>
void share_parts(const normkiln_context &context, int32_t tasks, int64_t parts, Function work) {
  const auto call = [](void *own, int32_t task, int64_t part) { (*static_cast<Function *>(own))(task, part); };
  share_parts(context, tasks, parts, call, &work);
}

}  // namespace normkiln::internal

// Splits work among the caller's threads.
#pragma once

#include <algorithm>
#include <numeric>

#include "runtime/call/select.h"

namespace normkiln::internal {

constexpr int64_t kMostTasks = 1024;

// As many as repay their start.
inline int64_t count_tasks(int64_t threads, int64_t elements, const Dispatch &dispatch) {
  if (threads <= 1) return 1;
  return std::clamp<int64_t>(elements / dispatch.least_elements_per_task, 1, std::min(threads, kMostTasks));
}

// Where a backward has far fewer chunks than tasks, each chunk is cut into this many slices of columns. That changes
// the order of no sum, but reads the inputs twice and on different cores, which twice the tasks repay only in a large
// call. If the width allows, every task gets equally many.
inline int64_t slices_per_chunk(int64_t tasks, int64_t chunks, int64_t rows, int64_t width, const Dispatch &dispatch) {
  const bool is_large = rows >= 16 && rows * width >= (rows >= 128 ? 4 : 16) * tasks * dispatch.least_elements_per_task;
  if (rows == 1 || tasks < (is_large ? 2 : 4) * chunks) return 1;
  return std::clamp<int64_t>(width / kNarrowestSlice, 1, tasks / std::gcd(tasks, chunks));
}

// Calls work(task, part) for each part. Each task begins on an even share of its own, whose rows a loop before this one
// has probably left in that core's cache. Then it helps the others, since threads seldom run equally fast, or start at
// the same time.
[[gnu::noinline]] void share_parts(const normkiln_context &context, int32_t tasks, int64_t parts,
                                   void (*work)(void *, int32_t, int64_t), void *closure);

template <typename Work>
void share_parts(const normkiln_context &context, int32_t tasks, int64_t parts, Work work) {
  const auto call = [](void *own, int32_t task, int64_t part) { (*static_cast<Work *>(own))(task, part); };
  share_parts(context, tasks, parts, call, &work);
}

}  // namespace normkiln::internal

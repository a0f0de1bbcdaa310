// Splits work among the caller's threads.
#pragma once

#include <algorithm>

#include "runtime/call.h"

namespace normkiln::internal {

// About 10 microseconds of work, which is what waking a thread can cost.
constexpr int64_t kLeastElementsPerTask = 1 << 16;
constexpr int64_t kMostTasks = 1024;

inline int32_t count_tasks(const Call &call, int64_t indivisible_parts) {
  if (call.context.threads <= 1) return 1;
  const int64_t worthwhile = call.x.rows * call.x.width / kLeastElementsPerTask;
  return static_cast<int32_t>(
      std::max<int64_t>(1, std::min({call.context.threads, worthwhile, indivisible_parts, kMostTasks})));
}

// Where the share of task `index` starts, if `parts` are dealt out evenly.
inline int64_t share_start(int64_t parts, int32_t tasks, int32_t index) {
  return (parts / tasks * index) + std::min<int64_t>(parts % tasks, index);
}

template <typename Task>
void run_tasks(const normkiln_context &context, int32_t tasks, Task task) {
  if (tasks == 1) {
    task(0);
  } else {
    context.parallel_for(
        context.pool, tasks, [](void *closure, int32_t i) { (*static_cast<Task *>(closure))(i); }, &task);
  }
}

}  // namespace normkiln::internal

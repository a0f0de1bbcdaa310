// Splits work among the caller's threads.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "runtime/call/call.h"

namespace normkiln::internal {

// About 10 microseconds of work, which is what waking a thread can cost.
constexpr int64_t kLeastElementsPerTask = 1 << 16;
constexpr int64_t kMostTasks = 1024;

inline int32_t count_tasks(const Call &call, int64_t indivisible_parts) {
  if (call.context.threads <= 1) return 1;
  const int64_t worthwhile = call.first().rows * call.first().width / kLeastElementsPerTask;
  return static_cast<int32_t>(
      std::max<int64_t>(1, std::min({call.context.threads, worthwhile, indivisible_parts, kMostTasks})));
}

// Calls work(task, part) for each part. Each task begins on an even share of its own, whose rows a loop before this one
// has probably left in that core's cache. Then it helps the others, since threads seldom run equally fast, or start at
// the same time.
template <typename Work>
void share_parts(const normkiln_context &context, int32_t tasks, int64_t parts, Work work) {
  if (tasks == 1) {
    for (int64_t part = 0; part < parts; part++) work(0, part);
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
        if (const int64_t part = untaken.fetch_add(1, std::memory_order_relaxed); part < end) work(task, part);
      }
    }
  };
  context.parallel_for(
      context.pool, tasks, [](void *closure, int32_t i) { (*static_cast<decltype(loop) *>(closure))(i); }, &loop);
}

}  // namespace normkiln::internal

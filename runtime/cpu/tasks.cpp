#include "runtime/cpu/tasks.h"

#include <array>
#include <atomic>

namespace normkiln::internal {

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

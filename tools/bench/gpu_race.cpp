#include "tools/bench/gpu_race.h"

#include <algorithm>
#include <chrono>
#include <memory>

namespace normkiln::tools {

using namespace normkiln::verify;

namespace {

constexpr size_t kFlushTimesL2 = 4;

auto make_event(const Gpu &gpu) {
  CUevent_st *event = nullptr;
  gpu.check(gpu.cuEventCreate(&event, 0), "making an event");
  return std::unique_ptr<CUevent_st, int (*)(CUevent_st *)>(event, gpu.cuEventDestroy_v2);
}

}  // namespace

std::vector<double> race(const Gpu &gpu, const std::vector<Contender> &contenders, double seconds, int fewest_turns) {
  const DeviceMemory flush(gpu, kFlushTimesL2 * gpu.l2_bytes);
  const auto start = make_event(gpu), stop = make_event(gpu);
  for (const Contender &contender : contenders) contender();
  std::vector<std::vector<double>> turns(contenders.size());
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (std::chrono::steady_clock::now() < end || std::ssize(turns[0]) < fewest_turns) {
    for (size_t i = 0; i < contenders.size(); i++) {
      float milliseconds = 0;
      gpu.check(gpu.cuMemsetD8Async(flush.address(), 0, flush.size(), nullptr), "flushing the L2 cache");
      gpu.check(gpu.cuEventRecord(start.get(), nullptr), "recording an event");
      contenders[i]();
      gpu.check(gpu.cuEventRecord(stop.get(), nullptr), "recording an event");
      gpu.check(gpu.cuEventSynchronize(stop.get()), "running on the device");
      gpu.check(gpu.cuEventElapsedTime(&milliseconds, start.get(), stop.get()), "reading the events");
      turns[i].push_back(milliseconds * 1e-3);
    }
  }
  return medians_of(std::move(turns));
}

Contender copy_on(const Gpu &gpu, size_t bytes_moved) {
  const auto from = std::make_shared<DeviceMemory>(gpu, bytes_moved / 2),
             to = std::make_shared<DeviceMemory>(gpu, bytes_moved / 2);
  return [&gpu, from, to] {
    gpu.check(gpu.cuMemcpyDtoDAsync_v2(to->address(), from->address(), from->size(), nullptr), "copying on the device");
  };
}

}  // namespace normkiln::tools

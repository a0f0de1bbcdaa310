#include "tools/bench/gpu_race.h"

#include <algorithm>
#include <memory>

#include "tools/os/clock.h"

namespace normkiln::tools {

using namespace normkiln::verify;

namespace {

constexpr size_t kMostCopies = 1 << 15;  // which only calls of a few KB reach
constexpr double kLeastTurn = 1e-3;      // beside which launching a graph takes no time
constexpr int kThreadLocalCapture = 1;

template <typename Handle>
using Owned = std::unique_ptr<Handle, int (*)(Handle *)>;

size_t copies_for(const Gpu &gpu, size_t bytes) {
  return std::min((2 * static_cast<size_t>(gpu.l2_bytes) / bytes) + 1, kMostCopies);
}

class Clock {
 public:
  explicit Clock(const Gpu &gpu)
      : gpu_(gpu),
        stream_(made(gpu.cuStreamCreate, gpu.cuStreamDestroy_v2)),
        start_(made(gpu.cuEventCreate, gpu.cuEventDestroy_v2)),
        stop_(made(gpu.cuEventCreate, gpu.cuEventDestroy_v2)) {}

  Owned<CUgraphExec_st> capture(const GpuContender &contender, size_t calls) const {
    contender.launch(0, stream_.get());  // which loads its kernels
    gpu_.check(gpu_.cuStreamBeginCapture_v2(stream_.get(), kThreadLocalCapture), "capturing a graph");
    for (size_t call = 0; call < calls; call++) contender.launch(call % contender.copies, stream_.get());
    CUgraph_st *captured = nullptr;
    gpu_.check(gpu_.cuStreamEndCapture(stream_.get(), &captured), "capturing a graph");
    const Owned<CUgraph_st> graph(captured, gpu_.cuGraphDestroy);
    CUgraphExec_st *ready = nullptr;
    gpu_.check(gpu_.cuGraphInstantiateWithFlags(&ready, graph.get(), 0), "preparing a graph");
    return {ready, gpu_.cuGraphExecDestroy};
  }

  double seconds_of(CUgraphExec_st *graph) const {
    float milliseconds = 0;
    gpu_.check(gpu_.cuEventRecord(start_.get(), stream_.get()), "recording an event");
    gpu_.check(gpu_.cuGraphLaunch(graph, stream_.get()), "launching a graph");
    gpu_.check(gpu_.cuEventRecord(stop_.get(), stream_.get()), "recording an event");
    gpu_.check(gpu_.cuEventSynchronize(stop_.get()), "running on the device");
    gpu_.check(gpu_.cuEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "reading the events");
    return milliseconds * 1e-3;
  }

 private:
  template <typename Handle>
  Owned<Handle> made(int (*create)(Handle **, unsigned), int (*destroy)(Handle *)) const {
    Handle *handle = nullptr;
    gpu_.check(create(&handle, 0), "making a stream or an event");
    return {handle, destroy};
  }

  const Gpu &gpu_;
  Owned<CUstream_st> stream_;
  Owned<CUevent_st> start_, stop_;
};

}  // namespace

GpuContender calling(const Gpu &gpu, const Arguments &args, const Dispatch &dispatch, size_t bytes_moved) {
  const size_t copies = copies_for(gpu, bytes_moved);
  const auto call = std::make_shared<OnGpu>(gpu, args, dispatch, copies);
  return {copies, [call](size_t copy, CUstream_st *stream) { call->launch(copy, stream); }};
}

GpuContender copy_on(const Gpu &gpu, size_t bytes_moved) {
  const size_t copies = copies_for(gpu, bytes_moved), bytes = bytes_moved / 2, stride = (bytes + 255) / 256 * 256;
  const auto memory = std::make_shared<DeviceMemory>(gpu, 2 * copies * stride);
  return {copies, [=, &gpu](size_t copy, CUstream_st *stream) {
            const unsigned long long from = memory->address() + (2 * copy * stride);
            gpu.check(gpu.cuMemcpyDtoDAsync_v2(from + stride, from, bytes, stream), "copying on the device");
          }};
}

std::vector<double> race(const Gpu &gpu, const std::vector<GpuContender> &contenders, double seconds,
                         int fewest_turns) {
  const Clock clock(gpu);
  std::vector<Owned<CUgraphExec_st>> graphs;
  std::vector<size_t> calls;
  for (const GpuContender &contender : contenders) {
    Owned<CUgraphExec_st> &graph = graphs.emplace_back(clock.capture(contender, contender.copies));
    clock.seconds_of(graph.get());  // the first launch sends it to the device
    const double start = os::now();
    clock.seconds_of(graph.get());
    calls.push_back(contender.copies * (1 + static_cast<size_t>(kLeastTurn / (os::now() - start))));
    if (calls.back() > contender.copies) graph = clock.capture(contender, calls.back());
  }
  std::vector<std::vector<double>> turns(contenders.size());
  for (const double end = os::now() + seconds; os::now() < end || std::ssize(turns[0]) < fewest_turns;) {
    for (size_t i = 0; i < contenders.size(); i++)
      turns[i].push_back(clock.seconds_of(graphs[i].get()) / static_cast<double>(calls[i]));
  }
  return medians_of(std::move(turns));
}

}  // namespace normkiln::tools

// Times contenders on a GPU.
#pragma once

#include "tools/bench/race.h"
#include "tools/verify/gpu.h"

namespace normkiln::tools {

// It has copies of its tensors, which together are twice the L2 cache, and launches its work on one of them.
struct GpuContender {
  size_t copies;
  std::function<void(size_t copy, CUstream_st *stream)> launch;
};

GpuContender calling(const verify::Gpu &gpu, const verify::Arguments &args, const internal::Dispatch &dispatch,
                     size_t bytes_moved);

// A device-to-device copy that reads half of `bytes_moved` and writes half.
GpuContender copy_on(const verify::Gpu &gpu, size_t bytes_moved);

// Each contender's median seconds per call. They take turns, and a turn is one CUDA graph that goes through all copies.
// So no call finds its tensors in the cache, each pays for writing back what one before it wrote, and the host's time
// is not counted.
std::vector<double> race(const verify::Gpu &gpu, const std::vector<GpuContender> &contenders, double seconds,
                         int fewest_turns = 11);

}  // namespace normkiln::tools

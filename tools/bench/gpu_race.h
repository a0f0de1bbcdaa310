// Times contenders on a GPU.
#pragma once

#include "tools/bench/race.h"
#include "tools/verify/gpu.h"

namespace normkiln::tools {

// Each contender's median seconds per call, between two events. They take turns, and before each call a buffer of
// several times the L2 cache is overwritten. That leaves the cache cold, and keeps the GPU busy while the call is
// launched, so the host's time is not counted.
std::vector<double> race(const verify::Gpu &gpu, const std::vector<Contender> &contenders, double seconds,
                         int fewest_turns = 11);

// A device-to-device copy that reads half of `bytes_moved` and writes half.
Contender copy_on(const verify::Gpu &gpu, size_t bytes_moved);

}  // namespace normkiln::tools

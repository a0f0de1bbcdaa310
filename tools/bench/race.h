// Times contenders against each other.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace normkiln::tools {

// What the times belong to.
std::string cpu_name();

using Contender = std::function<void()>;

// Each contender's median seconds per call. They take turns in shuffled order, so that a change in the machine's speed
// hits all alike, and each turn starts with untimed calls, so that none finds the cache as another left it.
std::vector<double> race(const std::vector<Contender> &contenders, double seconds, int fewest_turns = 11);

std::vector<double> medians_of(std::vector<std::vector<double>> turns);

// Runs a contender and then reads each cache line that it wrote, as its caller might.
Contender then_reading(const Contender &contender, std::span<const std::byte> output);

// The ways to copy that are worth racing: memcpy and, on x86, a loop of streaming stores, which memcpy does not always
// choose when it should. Each runs on one thread and on `threads`. Both buffers are aligned to a page.
std::vector<Contender> copies(const void *from, void *to, size_t bytes, int threads);

}  // namespace normkiln::tools

#include "tools/bench/race.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>

#include "runtime/abi/kernel.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace normkiln::tools {
namespace {

constexpr double kTurnSeconds = 1e-3;
constexpr double kWarmUpSeconds = 4e-3;  // data near the size of the cache takes several calls to settle there

double seconds_for(const Contender &contender, int calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; i++) contender();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

using CopyFunction = void (*)(char *to, const char *from, size_t bytes);

void plain_copy(char *to, const char *from, size_t bytes) { std::memcpy(to, from, bytes); }

#ifdef __x86_64__
void streaming_copy(char *to, const char *from, size_t bytes) {
  const size_t lines = bytes / 64;
  for (size_t i = 0; i < 4 * lines; i++) {
    _mm_stream_si128(reinterpret_cast<__m128i *>(to) + i, _mm_load_si128(reinterpret_cast<const __m128i *>(from) + i));
  }
  std::memcpy(to + (64 * lines), from + (64 * lines), bytes % 64);
  _mm_sfence();
}
constexpr std::array<CopyFunction, 2> kCopies = {plain_copy, streaming_copy};
#else
constexpr std::array<CopyFunction, 1> kCopies = {plain_copy};
#endif

}  // namespace

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  std::string name;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    const std::string key = line.substr(0, line.find('\t')),
                      value = line.substr(std::min(line.find(": "), line.size()));
    if (value.empty()) continue;
    if (key == "cpu family" || key == "model" || key == "CPU part") name += ", " + key + " " + value.substr(2);
    if (key == "model name") name.insert(0, ", " + value.substr(2));
  }
  return name.empty() ? "unknown CPU" : name.substr(2);
}

std::vector<double> race(const std::vector<Contender> &contenders, double seconds, int fewest_turns) {
  std::vector<int> calls;
  for (const Contender &contender : contenders) {
    contender();
    calls.push_back(1);
    while (seconds_for(contender, calls.back()) < kTurnSeconds) calls.back() *= 2;
  }
  std::vector<std::vector<double>> turns(contenders.size());
  std::vector<size_t> order(contenders.size());
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): every run takes the same turns
  for (double spent = 0; spent < seconds || std::ssize(turns[0]) < fewest_turns;) {
    std::ranges::shuffle(order, random);
    for (const size_t i : order) {
      double warming = 0;
      while (warming < kWarmUpSeconds) warming += seconds_for(contenders[i], calls[i]);
      const double timed = seconds_for(contenders[i], calls[i]);
      turns[i].push_back(timed / calls[i]);
      spent += warming + timed;
    }
  }
  return medians_of(std::move(turns));
}

std::vector<double> medians_of(std::vector<std::vector<double>> turns) {
  std::vector<double> medians;
  for (std::vector<double> &times : turns) {
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

Contender then_reading(const Contender &contender, std::span<const std::byte> output) {
  return [=] {
    contender();
    std::byte seen{};
    for (size_t i = 0; i < output.size(); i += internal::kCacheLine) seen |= output[i];
    [[maybe_unused]] const volatile std::byte kept = seen;
  };
}

std::vector<Contender> copies(const void *from, void *to, size_t bytes, int threads) {
  std::vector<Contender> contenders;
  const auto *source = static_cast<const char *>(from);
  auto *destination = static_cast<char *>(to);
  for (const CopyFunction copy : kCopies) {
    contenders.emplace_back([=] { copy(destination, source, bytes); });
    if (threads == 1) continue;
    contenders.emplace_back([=] {
      const size_t share = ((bytes / threads) + 64) / 64 * 64;
#pragma omp parallel for num_threads(threads)
      for (size_t start = 0; start < bytes; start += share) {
        copy(destination + start, source + start, std::min(share, bytes - start));
      }
    });
  }
  return contenders;
}

}  // namespace normkiln::tools

#include "tools/tune/search/rounds.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace normkiln::tune {
namespace {

// Where code lands in memory makes this much difference, and repeating does not show it.
constexpr double kLeastNoise = 0.01;

// Student's t, from 3 rounds up, that chance exceeds once in 200 times. Several candidates each get that chance.
constexpr std::array<double, kMostRounds - kFewestRounds + 1> kStudent = {9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36};

template <typename Sample>
Gain gain_over(const std::vector<Times> &rounds, Sample sample) {
  std::vector<double> gains(rounds.size());
  std::ranges::transform(rounds, gains.begin(), sample);
  const auto count = static_cast<double>(gains.size());
  const double mean = std::reduce(gains.begin(), gains.end()) / count;
  if (rounds.size() < kFewestRounds) return {mean, INFINITY};
  double squares = 0;
  for (const double gain : gains) squares += (gain - mean) * (gain - mean);
  const double error = std::sqrt(squares / (count - 1) / count);
  return {mean, std::max(kStudent[std::min(rounds.size(), kMostRounds) - kFewestRounds] * error, kLeastNoise)};
}

}  // namespace

double mean_log_ratio(const std::vector<double> &times, const std::vector<double> &others) {
  double sum = 0;
  for (size_t shape = 0; shape < times.size(); shape++) sum += std::log(times[shape] / others[shape]);
  return sum / static_cast<double>(times.size());
}

Decision decide(const std::vector<Times> &rounds) {
  Decision decision = {0, {-INFINITY, INFINITY}};
  for (size_t candidate = 1; !rounds.empty() && candidate < rounds[0].size(); candidate++) {
    const Gain gain = gain_over(rounds, [&](const Times &round) { return mean_log_ratio(round[0], round[candidate]); });
    bool wins = gain.mean > gain.noise;
    for (size_t shape = 0; shape < rounds[0][0].size(); shape++) {
      const Gain own =
          gain_over(rounds, [&](const Times &round) { return std::log(round[0][shape] / round[candidate][shape]); });
      wins = wins && -own.mean <= own.noise;
    }
    if (std::pair(wins, gain.mean) > std::pair(decision.winner != 0, decision.gain.mean)) {
      decision = {wins ? candidate : 0, gain};
    }
  }
  return decision;
}

}  // namespace normkiln::tune

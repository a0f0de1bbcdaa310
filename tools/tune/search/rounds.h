// Decides whether a candidate is faster than the current schedule, or has only been lucky.
#pragma once

#include <cstddef>
#include <vector>

namespace normkiln::tune {

// Seconds a call, by what was timed and then by shape.
using Times = std::vector<std::vector<double>>;

constexpr size_t kFewestRounds = 3, kMostRounds = 9;

// Both are natural logarithms of a ratio of times, and so nearly fractions.
struct Gain {
  double mean;
  double noise;
};

struct Decision {
  size_t winner;  // 0 if the current schedule stays
  Gain gain;      // of the winner, or else of the best candidate
};

// A round times the current schedule and then each candidate, in a process of its own. A candidate wins if its
// gain over all shapes exceeds the noise among the rounds, and its loss on no shape does.
Decision decide(const std::vector<Times> &rounds);

// Of the ratios of one schedule's times to another's, over the shapes.
double mean_log_ratio(const std::vector<double> &times, const std::vector<double> &others);

}  // namespace normkiln::tune

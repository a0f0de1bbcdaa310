// Where contenders are checked and timed: the tensors of one job's shapes.
#pragma once

#include <deque>

#include "tools/tune/child.h"
#include "tools/tune/verdict.h"
#include "tools/verify/shape.h"

namespace normkiln::tune {

using namespace normkiln::verify;

// Kernels to put in front of the library's own, each a module and the calls that it takes. None: the library as it is.
using Lineup = std::vector<std::pair<std::string, Conditions>>;

struct Race {
  std::vector<Lineup> lineups;
  bool checks_kernels = false;  // also on awkward rows, against the reference
  bool with_copy = false;       // as one more contender, the last
  int turns = 5;                // the fewest
  double seconds = 0;           // the least
};

class Track {
 public:
  // Throws if this library or this machine cannot run the calls.
  static void require_runnable(const Conditions &job, const std::vector<tools::Shape> &shapes);

  // The CPU or the GPU that the times belong to.
  static std::string processor(Target target);

  Track(const Conditions &job, const std::vector<tools::Shape> &shapes, int threads);

  // In a child process. On the CPU, nothing is timed unless every lineup gives the bits of the library's own kernels.
  Ending run(const Race &race, double limit, double deadline, Times &times);

 private:
  std::vector<double> time_on_gpu(const Race &race, const std::deque<EditedLibrary> &libraries,
                                  const Problem &problem) const;
  std::vector<double> time_on_cpu(const Race &race, const std::deque<EditedLibrary> &libraries, Problem &problem) const;

  normkiln_device device_;
  Pass pass_;
  int threads_;
  std::deque<Problem> problems_;
};

}  // namespace normkiln::tune

// Checks and times kernels on the tensors of one job's shapes.
#pragma once

#include <deque>

#include "tools/os/child.h"
#include "tools/tune/search/rounds.h"
#include "tools/verify/shape.h"

namespace normkiln::tune {

using namespace normkiln::os;
using namespace normkiln::verify;

// Kernels to put in front of the library's own, each a module and the calls that it takes. None: the library as it is.
using KernelSet = std::vector<std::pair<std::string, Conditions>>;

struct Measurement {
  std::vector<KernelSet> sets;
  bool checks_kernels = false;  // also on awkward rows, against the reference
  bool with_copy = false;       // whose times come last
  int turns = 5;                // the fewest
  double seconds = 0;           // the least
};

// Throws if the module cannot be loaded.
Kernel load_module(const std::string &module, const Conditions &conditions);

class Runner {
 public:
  // Throws if this library or this machine cannot run the calls.
  static void require_runnable(const Conditions &job, const std::vector<tools::Shape> &shapes);

  // The CPU or the GPU that the times belong to.
  static std::string processor(Target target);

  Runner(const Conditions &job, const std::vector<tools::Shape> &shapes, int threads);

  // In a child process. On the CPU, nothing is timed unless every set gives the bits of the library's own kernels.
  Ending run(const Measurement &measurement, double limit, double deadline, Times &times);

 private:
  std::vector<double> time_on_gpu(const Measurement &measurement, const std::deque<EditedLibrary> &libraries,
                                  const Problem &problem) const;
  std::vector<double> time_on_cpu(const Measurement &measurement, const std::deque<EditedLibrary> &libraries,
                                  Problem &problem) const;

  normkiln_device device_;
  Pass pass_;
  int threads_;
  std::deque<Problem> problems_;
};

}  // namespace normkiln::tune

// `normkiln bench`.
#pragma once

#include <string>
#include <vector>

#include "tools/verify/shape.h"

namespace normkiln::tools {

struct BenchOptions {
  normkiln_device device = NORMKILN_CPU;
  std::vector<Shape> shapes;  // none: the device's suite
  std::vector<normkiln_dtype> dtypes;
  std::vector<Pass> passes;
  std::vector<normkiln_op> ops;
  Habits habits;  // of every shape
  bool residual = false;
  bool read_after = false;
  int threads = 1;
  double mean = 0;
  double seconds = 0.5;
  bool json = false;
};
int bench(const BenchOptions &options);

}  // namespace normkiln::tools

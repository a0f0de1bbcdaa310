// One kernel to compile: the calls that it takes, and how its loops are arranged.
#pragma once

#include <string>

#include "runtime/kernel.h"

namespace normkiln::compiler {

using namespace normkiln::internal;

enum class Prefetch { kNone, kL1, kL2 };

// The knobs that do not affect selection. docs/schedules.md describes each. None of them changes a result's bits.
struct Schedule {
  int sum_rows = 1;
  int sum_sweeps = 1;
  int write_rows = 1;
  int unroll = 1;
  Prefetch prefetch = Prefetch::kNone;
  int prefetch_rows = 0;
  int prefetch_early = 0;
  bool prefetch_output = false;
};

struct KernelSpec {
  std::string name;
  std::string file;   // the schedule file, as the user named it
  std::string entry;  // the place in it
  Conditions conditions;
  Schedule schedule;
};

}  // namespace normkiln::compiler

// Runs and checks the kernels of the table one by one.
#pragma once

#include <vector>

#include "runtime/execute.h"
#include "tools/verify/reference.h"

namespace normkiln::verify {

// The library's own kernels on this machine.
Dispatch library_dispatch();

inline std::span<const Kernel> all_kernels(const KernelTable &table) {
  return {table.kernels, table.kernels + table.family_start.back()};
}

void run(const Problem &problem, Pass pass, const Dispatch &dispatch, const normkiln_context *context = nullptr);

// The library with one kernel in front of its family, whatever rows and footprint that kernel was meant for.
class Preferring {
 public:
  explicit Preferring(const Kernel &kernel);
  Preferring(const Preferring &) = delete;
  Preferring &operator=(const Preferring &) = delete;
  ~Preferring() = default;
  const Dispatch &dispatch() const { return dispatch_; }

 private:
  std::vector<Kernel> kernels_;
  KernelTable table_;
  Dispatch dispatch_;
};

// Runs a kernel on awkward rows at several widths. It has to keep the promises against the reference, and to give the
// bits of the plainest kernel that this machine runs.
Worst check_kernel(const Kernel &kernel, Placement placement);

}  // namespace normkiln::verify

// Runs and checks the kernels of the table one by one.
#pragma once

#include <functional>
#include <vector>

#include "tools/verify/gpu.h"
#include "tools/verify/reference.h"

namespace normkiln::verify {

// The library's own kernels on this machine. The best target of CUDA is Target::kCuda.
Dispatch library_dispatch(normkiln_device device = NORMKILN_CPU);

inline std::span<const Kernel> all_kernels(const KernelTable &table) {
  return {table.kernels, table.kernels + table.family_start.back()};
}

// A call on host memory. If the dispatch is for CUDA, it goes to the first GPU and back, in a context of its own.
void run(const Arguments &args, const Dispatch &dispatch, const normkiln_context *context = nullptr);
void run(const Problem &problem, Pass pass, const Dispatch &dispatch, const normkiln_context *context = nullptr);

// The same on the CPU, to be called again and again.
inline std::function<void()> calling(const Dispatch &dispatch, const Arguments &args, const normkiln_context &context) {
  return [=] { expect_ok(execute(args.signature(), args.data(), &context, dispatch)); };
}

// The library with its list of kernels edited. Within a family, the order of the list is the order of selection.
class EditedLibrary {
 public:
  explicit EditedLibrary(const std::function<void(std::vector<Kernel> &)> &edit,
                         const Machine &machine = library_dispatch().machine);
  EditedLibrary(const EditedLibrary &) = delete;
  EditedLibrary &operator=(const EditedLibrary &) = delete;
  ~EditedLibrary() = default;
  const Dispatch &dispatch() const { return dispatch_; }

 private:
  std::vector<Kernel> kernels_;
  KernelTable table_;
  Dispatch dispatch_;
};

// The library with one kernel in front of its family, whatever rows and footprint that kernel was meant for.
EditedLibrary preferring(Kernel kernel);

// Runs a kernel on awkward rows at several widths. It has to take those rows itself, and to keep the promises against
// the reference. It has to give the same bits in place, and those of the plainest kernel that this machine runs: on
// CUDA, those of a call in another layout.
Worst check_kernel(const Kernel &kernel, Placement placement);

}  // namespace normkiln::verify

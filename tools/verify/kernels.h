// Runs and checks the kernels of the table one by one.
#pragma once

#include <functional>
#include <vector>

#include "tools/verify/gpu.h"
#include "tools/verify/reference.h"

namespace normkiln::verify {

// A call on host memory. If the dispatch is for CUDA, it goes to the first GPU and back, in a context of its own.
void run(const Arguments &args, const Dispatch &dispatch, const normkiln_context *context = nullptr);
void run(const Problem &problem, Pass pass, const Dispatch &dispatch, const normkiln_context *context = nullptr);

// The same on the CPU, to be called again and again.
inline std::function<void()> calling(const Dispatch &dispatch, const Arguments &args, const normkiln_context &context) {
  return [=] { expect_ok(execute(args.signature(), args.data(), &context, dispatch)); };
}

// A call splits its work as for so many threads, but runs it on the calling one.
normkiln_context taking_turns(int threads);

// The table of an op, with its list of kernels edited. Within a family, the order of the list is the order of
// selection.
class EditedLibrary {
 public:
  explicit EditedLibrary(const std::function<void(std::vector<Kernel> &)> &edit, const Machine &machine = machine_for(),
                         normkiln_op op = NORMKILN_LAYER_NORM);
  EditedLibrary(const EditedLibrary &) = delete;
  EditedLibrary &operator=(const EditedLibrary &) = delete;
  ~EditedLibrary() = default;
  const Dispatch &dispatch() const { return dispatch_; }

 private:
  std::vector<Kernel> kernels_;
  KernelTable table_;
  Dispatch dispatch_;
};

// Sorts the kernels by family, and makes them the table's.
void fill_table(KernelTable &table, std::vector<Kernel> &kernels);

// The library with one kernel in front of its family, whatever rows and footprint that kernel was meant for.
EditedLibrary preferring(Kernel kernel);

// False for a CUDA follower that can follow no leader of its library.
bool takes_a_width(const Kernel &kernel);

// Runs a kernel on awkward rows at several widths. It has to take those rows itself, and to keep the promises against
// the reference. It has to give the same bits in place, and those of the plainest kernel that this machine runs: on
// CUDA, those of a call in another layout.
Worst check_kernel(const Kernel &kernel, Placement placement);

}  // namespace normkiln::verify

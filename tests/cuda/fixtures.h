#pragma once

#include <bit>

#include "tests/stand_in/stand_in.h"
#include "tests/support/fixtures.h"

namespace normkiln::tests {

inline std::span<const Kernel> cuda_kernels() {
  const std::span all = all_kernels(normkiln_kernel_table);
  return {std::ranges::find_if(all, [](const Kernel &kernel) { return kernel.cuda != nullptr; }), all.end()};
}

inline uint64_t address_of(const void *pointer) { return std::bit_cast<uint64_t>(pointer); }

// Through the public interface. Gives the kernels that ran.
inline std::vector<std::string> run_on(const Gpu &gpu, const Arguments &args) {
  const OnGpu on_gpu(gpu, args, library_dispatch());
  stand_in::clear_log();
  expect_ok(on_gpu.args.call(&on_gpu.context));
  on_gpu.download();
  std::vector<std::string> kernels;
  for (const stand_in::Launch &launch : stand_in::read_log().launches) kernels.push_back(launch.kernel);
  return kernels;
}

inline void run_both_on(const Gpu &gpu, const Problem &problem) {
  run_on(gpu, problem.forward_args());
  run_on(gpu, problem.backward_args());
}

}  // namespace normkiln::tests

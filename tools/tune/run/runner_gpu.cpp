#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "tools/bench/gpu_race.h"
#include "tools/tune/run/runner.h"

namespace normkiln::tune {
namespace {

// The reference is slow. This many elements still give a backward's blocks several steps each on a large GPU.
constexpr int64_t kMostCheckedElements = 4 << 20;

// A schedule decides the order of the sums here, so the shipped kernel's bits are no guide. The call's first rows have
// to keep the promises, and to get the same bits in calls of their own.
void check_rows(const Problem &whole, Pass pass, const Dispatch &dispatch) {
  const auto output = [&](const Problem &problem) { return problem.outputs(pass).back()->bytes(); };
  const std::string shape = tools::Shape{whole.rows(), whole.width()}.text();
  normkiln_dtype parameters{};
  for (const int i : whole.signature(Pass::kForward).columns) {
    if (whole.tensor(Pass::kForward, i).size() != 0) parameters = whole.tensor(Pass::kForward, i).dtype();
  }
  whole.erase_outputs(pass);
  run(whole, pass, dispatch);
  for (const int64_t rows : {std::clamp<int64_t>(kMostCheckedElements / whole.width(), 1, whole.rows()), int64_t{1}}) {
    Problem first(whole.dtype(), rows, whole.width(), parameters, Placement::kStartsAtGuard, whole.variant);
    for (const auto &[name, array] : whole.tensors) {
      if (array.size() == 0) first[name] = Array();
    }
    if (pass == Pass::kBackward) set_statistics(first);
    run(first, pass, dispatch);
    if (const Worst worst = compare(first, pass); !worst.within_promise()) {
      throw std::runtime_error("wrong at " + shape + ": " + worst.where);
    }
    if (std::memcmp(output(first).data(), output(whole).data(), output(first).size()) != 0) {
      throw std::runtime_error("wrong at " + shape + ": a row's bits depend on the number of rows");
    }
  }
}

}  // namespace

std::vector<double> Runner::time_on_gpu(const Measurement &measurement, const std::deque<EditedLibrary> &libraries,
                                        const Problem &problem) const {
  const Gpu gpu;
  std::vector<tools::GpuContender> contenders;
  for (size_t i = 0; i < libraries.size(); i++) {
    const Dispatch &dispatch = libraries[i].dispatch();
    if (measurement.checks_kernels && !measurement.sets[i].empty()) check_rows(problem, pass_, dispatch);
    contenders.push_back(tools::calling(gpu, problem.arguments(pass_), dispatch, problem.bytes_moved(pass_)));
  }
  if (measurement.with_copy) contenders.push_back(tools::copy_on(gpu, problem.bytes_moved(pass_)));
  return tools::race(gpu, contenders, measurement.seconds / static_cast<double>(problems_.size()), measurement.turns);
}

}  // namespace normkiln::tune

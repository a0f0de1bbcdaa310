#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "tests/support/problem.h"
#include "tools/verify/kernels.h"

namespace normkiln::tests {

using namespace normkiln::verify;

// With NORMKILN_TEST_CUDA set, the suites for every target run on the first GPU instead, or on the stand-in.
inline std::vector<Target> runnable_targets() {
  if (std::getenv("NORMKILN_TEST_CUDA") != nullptr) return {Target::kCuda};
  std::vector<Target> targets;
  for (const Target target : kTargets) {
    if (machine_for().runs(target)) targets.push_back(target);
  }
  return targets;
}

inline Dispatch dispatch_on(Target target, normkiln_op op = NORMKILN_LAYER_NORM) {
  Dispatch dispatch = library_dispatch(op);
  dispatch.machine.best_target = target;
  return dispatch;
}

inline std::vector<normkiln_op> op_files() {
  std::vector<normkiln_op> ops = library_ops();
  std::erase_if(ops, is_norm);
  return ops;
}

// Takes turns among the dtypes that the library has for an op.
inline normkiln_dtype dtype_for(normkiln_op op, int64_t turn) {
  std::vector<normkiln_dtype> dtypes(kDtypes.begin(), kDtypes.end());
  const std::span kernels = all_kernels(table_of(op));
  std::erase_if(dtypes, [&](normkiln_dtype dtype) {
    return std::ranges::none_of(kernels, [&](const Kernel &kernel) { return kernel.conditions.dtype == dtype; });
  });
  return dtypes[turn % dtypes.size()];
}

inline void run_both(const Problem &problem, const Dispatch &dispatch, const normkiln_context *context = nullptr) {
  for (const Pass pass : passes_of(problem.variant.op)) run(problem, pass, dispatch, context);
}

// The nearest width upwards that the op takes on every target.
inline int64_t fitting(normkiln_op op, int64_t width) { return width_for(op, width, Target::kCuda); }

inline Problem problem_of(const Variant &variant, normkiln_dtype dtype, int64_t rows, int64_t width,
                          normkiln_dtype parameter_dtype = {}, Placement placement = Placement::kEndsAtGuard) {
  return {dtype, rows, fitting(variant.op, width), parameter_dtype, placement, variant};
}

inline std::string describe(const Problem &problem) {
  const Variant &v = problem.variant;
  return std::string(name_of(v.op)) + (v.residual ? " residual " : " ") + (v.pixels != 0 ? "channels-first " : "") +
         name_of(problem.dtype()) + " " + std::to_string(problem.rows()) + "x" + std::to_string(problem.width());
}

inline testing::AssertionResult keeps_promises(const Problem &problem, Pass pass) {
  const Worst worst = compare(problem, pass);
  if (worst.within_promise()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << describe(problem) << ": " << worst.where << ", " << worst.error
                                     << " times the bound";
}

inline testing::AssertionResult keeps_promises(const Problem &problem) {
  const testing::AssertionResult forward = keeps_promises(problem, Pass::kForward);
  return forward && has_pass(problem.variant.op, Pass::kBackward) ? keeps_promises(problem, Pass::kBackward) : forward;
}

inline std::vector<double> values_of(const Array &array, int64_t begin = 0, int64_t count = -1) {
  std::vector<double> values(count < 0 ? array.size() - begin : count);
  for (double &value : values) value = array[begin++];
  return values;
}

inline std::vector<std::byte> bytes_of(const Array &array, int64_t begin, int64_t count) {
  return {array.data(begin), array.data(begin + count)};
}

// No kernel really runs.
inline std::vector<int> rows_of_each_kernel_call(const Arguments &args, Target target) {
  static std::vector<int> rows;
  const auto record = [](std::vector<Kernel> &kernels) {
    for (Kernel &kernel : kernels) kernel.run = [](const KernelArguments *own) { return rows.push_back(own->rows), 0; };
  };
  const normkiln_op op = args.signature().op;
  run(args, EditedLibrary(record, dispatch_on(target, op).machine, op).dispatch());
  return std::exchange(rows, {});
}

// A thread for each task, the last first. `pool` records the most tasks that were asked for.
inline normkiln_context with_threads(int threads, int &most_tasks) {
  normkiln_context context{};
  context.struct_size = sizeof(context);
  context.threads = threads;
  context.pool = &most_tasks;
  context.parallel_for = [](void *pool, int32_t tasks, normkiln_task task, void *closure) {
    *static_cast<int *>(pool) = std::max(*static_cast<int *>(pool), tasks);
    std::vector<std::jthread> running;
    for (int32_t i = tasks - 1; i >= 0; i--) running.emplace_back(task, closure, i);
  };
  return context;
}

// A suite that runs once for each target that this machine has.
class OnEveryTarget : public testing::TestWithParam<Target> {
 protected:
  static Dispatch dispatch(normkiln_op op = NORMKILN_LAYER_NORM) { return dispatch_on(GetParam(), op); }
  static void forward(const Problem &problem) { run(problem, Pass::kForward, dispatch(problem.variant.op)); }
  static void backward(const Problem &problem) { run(problem, Pass::kBackward, dispatch(problem.variant.op)); }
  static void both(const Problem &problem, const normkiln_context *context = nullptr) {
    run_both(problem, dispatch(problem.variant.op), context);
  }
  static void call(const Arguments &args, const normkiln_context *context = nullptr) {
    run(args, dispatch(args.signature().op), context);
  }

  static bool on_cuda() { return GetParam() == Target::kCuda; }
  // On CUDA, a layout may change the order in which dweight and dbias are summed.
  static bool same_in_any_layout(const Problem &problem, const Problem &dense) {
    if (problem.same_outputs(dense)) return true;
    return on_cuda() && problem.same_rows(dense) && keeps_promises(problem);
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define SUITE_ON_EVERY_TARGET(Suite)                                       \
  using Suite = OnEveryTarget;                                             \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(runnable_targets()), \
                           [](const auto &test) { return name_of(test.param); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace normkiln::tests

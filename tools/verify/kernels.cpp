#include "tools/verify/kernels.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

namespace normkiln::verify {
namespace {

std::set<int64_t> widths_to_check(const Conditions &kernel) {
  const bool streams_rows = kernel.streams != 0 && kernel.form.channels_first == 0;
  const int64_t multiple = streams_rows ? kernel.streams / size_of(kernel.dtype) : columns_per_access(kernel);
  const int64_t least = (kernel.width.min + multiple - 1) / multiple * multiple;
  std::set<int64_t> widths;
  const std::vector<int64_t> few = {0, (kernel.width.max - least) / 3, kernel.width.max - least};
  for (const int64_t more :
       kernel.access != Access::kGeneral ? few : std::vector<int64_t>{0, 1, 5, 8, 31, 96, 745, 4099}) {
    widths.insert(std::min(least + more, kernel.width.max) / multiple * multiple);
  }
  return widths;
}

// The last kernel for the width, of the lowest target, has the fewest tricks.
const Kernel &plainest_kernel(const Conditions &like, int64_t width) {
  const Dispatch library = library_dispatch();
  for (const Target target : kTargets) {
    const std::span family = library.family(target, like.pass, like.dtype, {like.form.op, like.form.extras});
    const auto found = std::find_if(family.rbegin(), family.rend(),
                                    [&](const Kernel &kernel) { return kernel.conditions.width.contains(width); });
    if (found != family.rend() && library.machine.runs(target)) return *found;
  }
  throw std::logic_error("a family has no general kernel");
}

struct Trial {
  int64_t rows, width;
  normkiln_dtype parameter_dtype;
  Placement placement;
  Variant variant;
  int most_backward_blocks;
};

// Enough rows for two steps, or for a block and a ragged one, and for each kind of awkward row.
int64_t rows_to_check(const Kernel &kernel, int64_t width) {
  const int64_t step = kernel.conditions.rows_per_step;
  if (kernel.cuda != nullptr)
    return (kernel.conditions.form.channels_first != 0 ? kWarp : kernel.cuda->launch.rows_per_block) + 10;
  return width > 65536 ? step : std::max<int64_t>(2 * step, 16);
}

// A CUDA kernel decides as it runs on the parameters' dtype and on a residual, so the widths take turns at those.
// A backward also gets a turn with one block, which has to loop over the rows on any GPU.
std::vector<Trial> trials_for(const Kernel &kernel, Placement placement) {
  const Conditions &c = kernel.conditions;
  const std::set<int64_t> distinct = widths_to_check(c);
  std::vector widths(distinct.begin(), distinct.end());
  if (kernel.cuda != nullptr && widths.size() < 3) widths.resize(3, widths.back());
  std::vector<Trial> trials;
  for (const int64_t width : widths) {
    const int64_t rows = rows_to_check(kernel, width);
    const bool narrow = kernel.cuda != nullptr && !trials.empty();
    const bool residual = kernel.cuda != nullptr ? trials.size() % 2 == 1 : c.form.extras != 0;
    trials.push_back({rows,
                      width,
                      narrow ? c.dtype : compute_dtype(c.dtype),
                      placement,
                      {c.form.op, residual, c.form.channels_first != 0 ? rows : 0},
                      trials.size() == 2 ? 1 : INT32_MAX});
  }
  return trials;
}

Problem run_on_awkward_rows(const Kernel &kernel, const Trial &trial) {
  Problem problem(kernel.conditions.dtype, trial.rows, trial.width, trial.parameter_dtype, trial.placement,
                  trial.variant);
  problem.make_rows_awkward();
  if (kernel.conditions.pass == Pass::kBackward) set_statistics(problem);
  const EditedLibrary library = preferring(kernel);
  Dispatch dispatch = library.dispatch();
  dispatch.most_backward_blocks = trial.most_backward_blocks;
  run(problem, kernel.conditions.pass, dispatch);
  return problem;
}

// What gives other bits than the problem has, if anything does.
std::string find_other_bits(const Kernel &kernel, const Problem &problem, Trial trial) {
  const bool across = std::exchange(trial.variant.pixels, 0) != 0;
  if (kernel.cuda != nullptr) {
    if (!across) trial.placement = Placement::kOneElementIn;
    return problem.same_rows(run_on_awkward_rows(kernel, trial)) ? "" : across ? "a dense call" : "a misaligned call";
  }
  const Kernel &plain = plainest_kernel(kernel.conditions, trial.width);
  return problem.same_outputs(run_on_awkward_rows(plain, trial)) ? "" : plain.name;
}

}  // namespace

Dispatch library_dispatch(normkiln_device device) {
  Dispatch dispatch{&normkiln_kernel_table, {}};
  expect_ok(this_machine(dispatch.machine));
  if (device == NORMKILN_CUDA) dispatch.machine.best_target = Target::kCuda;
  return dispatch;
}

void run(const Problem &problem, Pass pass, const Dispatch &dispatch, const normkiln_context *context) {
  pass == Pass::kForward ? run(problem.forward_args(), dispatch, context)
                         : run(problem.backward_args(), dispatch, context);
}

EditedLibrary::EditedLibrary(const std::function<void(std::vector<Kernel> &)> &edit, const Machine &machine)
    : table_(normkiln_kernel_table), dispatch_{&table_, machine} {
  std::ranges::copy(all_kernels(table_), std::back_inserter(kernels_));
  edit(kernels_);
  const auto family = [](const Kernel &k) { return family_of(k.conditions); };
  std::ranges::stable_sort(kernels_, {}, family);
  for (int i = 0; i <= kFamilies; i++) {
    table_.family_start[i] = static_cast<int32_t>(std::ranges::lower_bound(kernels_, i, {}, family) - kernels_.begin());
  }
  table_.kernels = kernels_.data();
}

EditedLibrary preferring(Kernel kernel) {
  kernel.conditions.rows = kAnyRows;
  kernel.conditions.footprint = Footprint::kAny;
  return EditedLibrary([&](std::vector<Kernel> &kernels) { kernels.insert(kernels.begin(), kernel); },
                       {kernel.conditions.target, library_dispatch().machine.cache_bytes});
}

Worst check_kernel(const Kernel &kernel, Placement placement) {
  const Conditions &conditions = kernel.conditions;
  Worst worst;
  for (const Trial &trial : trials_for(kernel, placement)) {
    const Problem problem = run_on_awkward_rows(kernel, trial);
    Worst result = compare(problem, conditions.pass);
    if (const std::string other = result.within_promise() ? find_other_bits(kernel, problem, trial) : "";
        !other.empty()) {
      result = {INFINITY, "the bits differ from those of " + other};
    }
    result.where = std::to_string(trial.rows) + "x" + std::to_string(trial.width) + ": " + result.where;
    if (result.error >= worst.error) worst = result;
  }
  return worst;
}

}  // namespace normkiln::verify

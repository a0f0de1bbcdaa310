#include "tools/verify/kernels.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

#include "runtime/cpu/columns.h"
#include "runtime/cpu/tasks.h"

namespace normkiln::verify {
namespace {

int narrowest_output(const Conditions &kernel) {
  const Signature &signature = signature_of(kernel);
  int bytes = size_of(kernel.dtype);
  for (const int i : signature.written & signature.elements)
    bytes = std::min(bytes, size_of(signature.tensors[i].dtype_in_kernel(kernel.dtype)));
  return bytes;
}

// Judging a formula takes longer than judging a norm, so an op file gets less: one wide row has two segments.
std::set<int64_t> widths_to_check(const Conditions &kernel) {
  const bool streams_rows = kernel.streams > kStaged && kernel.form.channels_first == 0;
  const int64_t multiple = streams_rows ? kernel.streams / narrowest_output(kernel) : 1;
  const int64_t narrowest = std::max<int64_t>(kernel.width.min, kernel.form.channels_first + 1);  // one column is dense
  if (narrowest > kernel.width.max) return {};
  const int64_t least = (narrowest + multiple - 1) / multiple * multiple;
  const int64_t unit = signature_of(kernel).neighbours.width_multiple();
  std::set<int64_t> widths;
  const std::vector<int64_t> steps = is_norm(kernel.form.op) ? std::vector<int64_t>{0, 1, 5, 8, 31, 96, 745, 4099}
                                                             : std::vector<int64_t>{0, 5, 31, 96, 2091};
  for (const int64_t more : steps) {
    const int64_t width = std::min(least + more, kernel.width.max) / multiple * multiple;
    widths.insert(std::min(width_for(kernel.form.op, width, kernel.target), kernel.width.max & -unit));
  }
  return widths;
}

// The narrowest, a middle one and the widest. For tiles, which have no end, the last has a second segment.
std::set<int64_t> cuda_widths_to_check(const Kernel &kernel) {
  const Conditions &c = kernel.conditions;
  const int64_t in_segment = int64_t{kernel.cuda->launch.row_threads} * kMostColumnsPerThread;
  const int64_t beyond = width_for(c.form.op, 203, c.target);
  const std::span family = library_dispatch(c.form.op).family(c.target, c.pass, c.dtype, c.form);
  const Target gpu = best_gpu(c.gpus, gpu_capability());
  std::vector<int64_t> taken;
  for (int64_t width = c.width.min; width <= std::min(c.width.max, std::max(c.width.min, in_segment) + beyond);
       width++) {
    if (cuda_obstacle(c, width) != Obstacle::kNone || width_for(c.form.op, width, c.target) != width) continue;
    if (!is_follower(c) || can_follow(kernel, select_cuda(family, width, gpu), width)) taken.push_back(width);
  }
  if (taken.empty()) return {};
  const bool is_tiled = !holds_a_row(c, kernel.cuda->launch.row_threads);
  return {taken.front(), taken[is_tiled ? std::min<size_t>(9, taken.size() - 1) : taken.size() / 8], taken.back()};
}

// The last kernel for the width, of the lowest target, has the fewest tricks.
const Kernel &plainest_kernel(const Conditions &like, int64_t width) {
  const Dispatch library = library_dispatch(like.form.op);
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
  int turn_in_place = -1;
  bool has_to_run = true;
  bool omits_columns = false;
};

// Enough rows for a step or a block and a ragged one, and for each kind of awkward row.
int64_t rows_to_check(const Kernel &kernel, int64_t width) {
  const int64_t step = kernel.conditions.step;
  const bool few = !is_norm(kernel.conditions.form.op) && width > 1000;
  if (kernel.cuda != nullptr) {
    const int in_block = launch_for(kernel.conditions, kernel.cuda->launch, width).rows;
    return (kernel.conditions.form.channels_first != 0 ? kWarp : in_block) + (few || width > 16500 ? 1 : 10);
  }
  const int64_t ragged = kernel.conditions.row_multiple % step;
  if (few && step <= kMaxRowsPerStep) return std::max<int64_t>(step, 4) + ragged;
  if (kernel.conditions.pass == Pass::kBackward && rows_per_chunk(2 * step, width) < step) return 4 * step;
  return width > 65536 ? step : std::max<int64_t>(2 * step, 16) - ragged;
}

// A CUDA kernel decides as it runs on the parameters' dtype and on a residual, so the widths take turns at those.
// A backward also gets a turn with one block, which has to loop over the rows on any GPU.
std::vector<Trial> trials_for(const Kernel &kernel, Placement placement) {
  const Conditions &c = kernel.conditions;
  const std::set<int64_t> distinct = c.access == Access::kGeneral ? widths_to_check(c) : cuda_widths_to_check(kernel);
  std::vector widths(distinct.begin(), distinct.end());
  if (kernel.cuda != nullptr && !widths.empty() && widths.size() < 3) widths.resize(3, widths.back());
  std::vector<Trial> trials;
  for (const int64_t width : widths) {
    const int64_t rows = rows_to_check(kernel, width);
    const bool narrow = kernel.cuda != nullptr ? !trials.empty() : c.reads_in_place != 0;
    const bool residual = kernel.cuda != nullptr ? is_norm(c.form.op) && trials.size() % 2 == 1 : c.form.extras != 0;
    trials.push_back({rows,
                      width,
                      narrow ? c.dtype : compute_dtype(c.dtype),
                      placement,
                      {c.form.op, residual, c.form.channels_first != 0 ? rows : 0},
                      trials.size() == 2 ? 1 : INT32_MAX});
    trials.back().has_to_run = c.streams == 0 || signature_of(c).tensors[signature_of(c).main_output()].offset != 0;
    if (c.streams == kStaged && trials.size() % 2 == 0) trials.back().placement = Placement::kOneElementIn;
  }
  if (c.reads_in_place != 0) trials.emplace_back(trials.back()).omits_columns = true;
  return trials;
}

// Counts the elements that a CPU kernel takes.
struct Watch {
  static int run(const KernelArguments *arguments) {
    if (!splits_columns || arguments->phase == Phase::kWrite) elements += int64_t{arguments->rows} * arguments->width;
    return real(arguments);
  }
  static inline KernelFunction real;
  static inline bool splits_columns;
  static inline int64_t elements;
};

struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

Problem run_on_awkward_rows(Kernel kernel, const Trial &trial) {
  const Pass pass = kernel.conditions.pass;
  Problem problem(kernel.conditions.dtype, trial.rows, trial.width, trial.parameter_dtype, trial.placement,
                  trial.variant);
  problem.make_rows_awkward();
  for (const Operand &operand : problem.signature(pass).tensors) {
    if (trial.omits_columns && operand.kind == Kind::kColumn && operand.optional && is_plain_column(operand, {}, {}))
      problem[operand.name] = Array();
  }
  if (pass == Pass::kBackward) set_statistics(problem);
  Watch::elements = 0;
  Watch::splits_columns = kernel.conditions.splits_columns != 0;
  if (kernel.run != nullptr) Watch::real = std::exchange(kernel.run, Watch::run);
  const EditedLibrary library = preferring(kernel);
  const CudaKernel *launched = nullptr;
  Dispatch dispatch = library.dispatch();
  dispatch.most_backward_blocks = trial.most_backward_blocks;
  dispatch.launched = &launched;
  dispatch.least_elements_per_task = 1;
  const normkiln_context context = taking_turns(Watch::splits_columns ? 5 : 1);
  run(trial.turn_in_place < 0 ? problem.arguments(pass) : problem.arguments_in_place(pass, trial.turn_in_place),
      dispatch, &context);
  if (trial.has_to_run &&
      (kernel.cuda != nullptr ? launched != kernel.cuda : Watch::elements != trial.rows * trial.width))
    throw Failure("another kernel ran in its place");
  return problem;
}

void expect_same_bits(const Kernel &kernel, const Problem &problem, Trial trial) {
  const bool across = std::exchange(trial.variant.pixels, 0) != 0;
  if (kernel.cuda != nullptr) {
    trial.has_to_run = false;
    if (!across) trial.placement = Placement::kOneElementIn;
    if (problem.same_rows(run_on_awkward_rows(kernel, trial))) return;
    throw Failure(std::string("the bits differ from those of a ") + (across ? "dense" : "misaligned") + " call");
  }
  const Kernel &plain = plainest_kernel(kernel.conditions, trial.width);
  if (!problem.same_outputs(run_on_awkward_rows(plain, trial)))
    throw Failure(std::string("the bits differ from those of ") + plain.name);
}

Worst check_trial(const Kernel &kernel, Trial trial, bool also_in_place) try {
  const Problem problem = run_on_awkward_rows(kernel, trial);
  Worst worst = compare(problem, kernel.conditions.pass);
  if (!worst.within_promise()) return worst;
  expect_same_bits(kernel, problem, trial);
  while (also_in_place && ++trial.turn_in_place < problem.turns_in_place(kernel.conditions.pass)) {
    if (!problem.same_outputs(run_on_awkward_rows(kernel, trial))) throw Failure("the bits differ in place");
  }
  return worst;
} catch (const Failure &failure) {
  return {INFINITY, failure.what()};
}

}  // namespace

void run(const Arguments &args, const Dispatch &dispatch, const normkiln_context *context) {
  if (dispatch.machine.best_target != Target::kCuda)
    return expect_ok(execute(args.signature(), args.data(), context, dispatch));
  const Gpu gpu;
  const OnGpu call(gpu, args, dispatch);
  call.launch();
  call.download();
}

void run(const Problem &problem, Pass pass, const Dispatch &dispatch, const normkiln_context *context) {
  run(problem.arguments(pass), dispatch, context);
}

normkiln_context taking_turns(int threads) {
  normkiln_context context{};
  context.struct_size = sizeof(context);
  context.threads = threads;
  context.parallel_for = [](void *, int32_t tasks, normkiln_task task, void *closure) {
    while (tasks-- > 0) task(closure, tasks);
  };
  return context;
}

void fill_table(KernelTable &table, std::vector<Kernel> &kernels) {
  const auto family = [](const Kernel &k) { return family_in_table(k.conditions); };
  if (!std::ranges::is_sorted(kernels, {}, family)) std::ranges::stable_sort(kernels, {}, family);
  for (int i = 0; i <= kFamilies; i++) {
    table.family_start[i] = static_cast<int32_t>(std::ranges::lower_bound(kernels, i, {}, family) - kernels.begin());
  }
  table.kernels = kernels.data();
}

EditedLibrary::EditedLibrary(const std::function<void(std::vector<Kernel> &)> &edit, const Machine &machine,
                             normkiln_op op)
    : table_(table_of(op)), dispatch_{&table_, machine} {
  const std::span all = all_kernels(table_);
  kernels_.assign(all.begin(), all.end());
  edit(kernels_);
  fill_table(table_, kernels_);
}

EditedLibrary preferring(Kernel kernel) {
  kernel.conditions.rows = kernel.cuda != nullptr && is_follower(kernel.conditions) ? Range{1, INT32_MAX} : kAnyRows;
  kernel.conditions.footprint = Footprint::kAny;
  kernel.conditions.vendor = Vendor::kAny;
  Machine machine = machine_for();
  machine.best_target = kernel.conditions.target;
  const auto put_first_in_its_family = [&](std::vector<Kernel> &kernels) {
    const auto family = [](const Kernel &k) { return family_in_table(k.conditions); };
    kernels.insert(std::ranges::lower_bound(kernels, family(kernel), {}, family), kernel);
  };
  return EditedLibrary(put_first_in_its_family, machine, kernel.conditions.form.op);
}

bool takes_a_width(const Kernel &kernel) { return !trials_for(kernel, Placement::kEndsAtGuard).empty(); }

Worst check_kernel(const Kernel &kernel, Placement placement) {
  const std::vector<Trial> trials = trials_for(kernel, placement);
  // In place, a ragged row is what can go wrong on a CPU, and on CUDA the extras, which the odd trials have.
  const size_t in_place = (trials.size() / 2) | (kernel.cuda != nullptr ? 1 : 0);
  Worst worst;
  for (const Trial &trial : trials) {
    Worst result = check_trial(kernel, trial, &trial == &trials[in_place]);
    result.where = std::to_string(trial.rows) + "x" + std::to_string(trial.width) + ": " + result.where;
    if (result.error >= worst.error) worst = result;
  }
  return worst;
}

}  // namespace normkiln::verify

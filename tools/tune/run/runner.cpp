#include "tools/tune/run/runner.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "normkiln/openmp.h"
#include "tools/bench/race.h"

namespace normkiln::tune {
namespace {

using tools::Contender;

constexpr double kDriverLimit = 60;

// Hashes of what a call writes. Copies would double the memory.
std::vector<size_t> outputs_of(const Contender &contender, Problem &problem, Pass pass) {
  const std::vector<const Array *> outputs = problem.outputs(pass);
  problem.erase_outputs(pass);
  contender();
  std::vector<size_t> hashes;
  hashes.reserve(outputs.size());
  for (const Array *output : outputs) {
    hashes.push_back(
        std::hash<std::string_view>()({reinterpret_cast<const char *>(output->data()), output->bytes().size()}));
  }
  return hashes;
}

Contender calling(const Dispatch &dispatch, const Problem &problem, Pass pass, int threads) {
  normkiln_context context{};
  normkiln_use_openmp(&context, threads);
  return verify::calling(dispatch, problem.arguments(pass), context);
}

}  // namespace

Kernel load_module(const std::string &module, const Conditions &conditions) {
  void *handle = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void *table = handle == nullptr ? nullptr : dlsym(handle, NORMKILN_TABLE_SYMBOL);
  if (table == nullptr) throw std::runtime_error(std::string("cannot be loaded: ") + dlerror());
  Kernel kernel = static_cast<const KernelTable *>(table)->kernels[0];
  kernel.conditions = conditions;
  return kernel;
}

void Runner::require_runnable(const Conditions &job, const std::vector<tools::Shape> &shapes) {
  if (library_dispatch(job.form.op).family(job.target, job.pass, job.dtype, {job.form.op}).empty()) {
    throw std::runtime_error(std::string("this library was built without ") + name_of(job.pass) + " kernels for " +
                             name_of(job.dtype) + " " + name_of(job.form.op) + " on " + name_of(job.target));
  }
  // A norm has four tensors, or seven with a residual, and those of the copy.
  int64_t each = int64_t{job.form.extras != 0 ? 11 : 7} * size_of(job.dtype);
  if (!is_norm(job.form.op)) {
    each = 0;
    for (const Pass pass : passes_of(job.form.op))
      each += 2 * bytes_per_element(signature_of(job.form.op, pass), job.dtype, job.form);
  }
  double bytes = 0;
  for (const tools::Shape shape : shapes)
    bytes += static_cast<double>(shape.rows * shape.width) * static_cast<double>(each);
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (bytes <= memory) return;
  const auto mebibytes = [](double count) { return std::to_string(static_cast<int64_t>(count * 0x1p-20)) + " MiB"; };
  throw std::runtime_error("timing " + shapes.back().text() + " needs " + mebibytes(bytes) + ", but this machine has " +
                           mebibytes(memory));
}

// The driver does not survive a fork, so only children may start it.
std::string Runner::processor(Target target) {
  if (target != Target::kCuda) return tools::cpu_name();
  const Ending ending = run_in_child([] { return Gpu().name; }, kDriverLimit, INFINITY);
  if (ending.kind != Ending::Kind::kDone) throw std::runtime_error("cannot use the GPU: " + ending.text);
  return ending.text;
}

Runner::Runner(const Conditions &job, const std::vector<tools::Shape> &shapes, int threads)
    : device_(job.target == Target::kCuda ? NORMKILN_CUDA : NORMKILN_CPU), pass_(job.pass), threads_(threads) {
  for (const tools::Shape shape : shapes) {
    Problem &problem = problems_.emplace_back(
        tools::problem_for({shape, job.dtype, pass_, job.form.op, job.form.extras != 0, device_}));
    if (pass_ == Pass::kBackward) set_statistics(problem);
  }
}

std::vector<double> Runner::time_on_cpu(const Measurement &measurement, const std::deque<EditedLibrary> &libraries,
                                        Problem &problem) const {
  const std::vector<size_t> expected =
      outputs_of(calling(library_dispatch(problem.variant.op), problem, pass_, threads_), problem, pass_);
  std::vector<Contender> contenders;
  for (size_t i = 0; i < libraries.size(); i++) {
    contenders.push_back(calling(libraries[i].dispatch(), problem, pass_, threads_));
    if (measurement.sets[i].empty() || outputs_of(contenders[i], problem, pass_) == expected) continue;
    throw std::runtime_error("wrong: its bits differ from the shipped kernel's at " +
                             tools::Shape{problem.rows(), problem.width()}.text());
  }
  // A copy reads half of the bytes and writes half.
  const int64_t bytes = measurement.with_copy ? problem.bytes_moved(pass_) / 2 : 0;
  const Array from(NORMKILN_F16, (bytes + 1) / 2, Placement::kStartsAtGuard);
  const Array to(NORMKILN_F16, (bytes + 1) / 2, Placement::kStartsAtGuard);
  if (measurement.with_copy)
    std::ranges::copy(tools::copies(from.data(), to.data(), bytes, threads_), back_inserter(contenders));
  std::vector<double> times =
      tools::race(contenders, measurement.seconds / static_cast<double>(problems_.size()), measurement.turns);
  std::sort(times.begin() + std::ssize(libraries), times.end());
  times.resize(libraries.size() + (measurement.with_copy ? 1 : 0));
  return times;
}

Ending Runner::run(const Measurement &measurement, double limit, double deadline, Times &times) {
  times.assign(measurement.sets.size() + (measurement.with_copy ? 1 : 0), std::vector<double>(problems_.size()));
  const auto work = [&] {
    std::deque<EditedLibrary> libraries;
    for (const KernelSet &set : measurement.sets) {
      std::vector<Kernel> own;
      for (const auto &[module, conditions] : set) {
        own.push_back(load_module(module, conditions));
        const Worst worst = measurement.checks_kernels ? check_kernel(own.back(), Placement::kEndsAtGuard) : Worst();
        if (!worst.within_promise()) throw std::runtime_error("wrong at " + worst.where);
      }
      libraries.emplace_back([&](std::vector<Kernel> &all) { all.insert(all.begin(), own.begin(), own.end()); },
                             machine_for(device_), problems_[0].variant.op);
    }
    std::string bytes;
    for (Problem &problem : problems_) {
      const std::vector<double> seconds = device_ == NORMKILN_CUDA ? time_on_gpu(measurement, libraries, problem)
                                                                   : time_on_cpu(measurement, libraries, problem);
      bytes.append(reinterpret_cast<const char *>(seconds.data()), seconds.size() * sizeof(double));
    }
    return bytes + '.';
  };
  Ending ending = run_in_child(work, limit, deadline);
  if (ending.kind != Ending::Kind::kDone) return ending;
  if (ending.text.size() != (times.size() * problems_.size() * sizeof(double)) + 1) {
    return {Ending::Kind::kFailed, "ended without a result"};
  }
  for (size_t i = 0; i < times.size() * problems_.size(); i++) {
    std::memcpy(&times[i % times.size()][i / times.size()], &ending.text[i * sizeof(double)], sizeof(double));
  }
  return ending;
}

}  // namespace normkiln::tune

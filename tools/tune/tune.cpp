#include "tools/tune/tune.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "generators/spec/kernel_spec.h"
#include "tools/tune/output.h"
#include "tools/tune/pack.h"
#include "tools/tune/search/tune_job.h"

namespace normkiln::tune {
namespace {

constexpr int kInterruptedStatus = 128 + SIGINT;

// Nothing can be measured in less.
constexpr double kLeastShare = 0.05;
// For writing the file and the table, beside what the length of the file adds.
constexpr double kEndingSeconds = 0.1;
// Copying shipped entries for the jobs that were not measured may always take this long, and ends this long after an
// interrupt.
constexpr double kCopyingSeconds = 0.25, kCopyingAfterInterrupt = 3.5;

constexpr const char *kMeasuredOnNothing = "nothing; a copy of the shipped entry";

// The target that the library's calls run on here.
Target target_here() {
  const Conditions &some = library_tables().front()->kernels->conditions;
  Target target{};
  expect_ok(library_dispatch(some.form.op).choose_target(signature_of(some), some.dtype, some.form, target));
  return target;
}

Target target_named(const std::string &name) {
  std::string names;
  for (const Target target : kTargets) {
    if (name == file_name_of(target)) return target;
    names += std::string(names.empty() ? "" : ", ") + file_name_of(target);
  }
  throw std::runtime_error("--target is \"" + name + "\"; expected one of " + names);
}

json choices_of(const Options &options) {
  std::map<std::string, std::vector<std::string>> choices = options.choices;
  std::vector<normkiln_op> ops;
  std::ranges::transform(choices["op"], std::back_inserter(ops), op_named);
  if (ops.empty()) choices["op"] = {name_of(library_ops().front())};
  if (choices["dtype"].empty()) choices["dtype"] = {name_of(usual_dtypes(ops).front())};
  for (const Pass pass : choices["pass"].empty() ? usual_passes(ops) : std::vector<Pass>())
    choices["pass"].emplace_back(name_of(pass));
  return choices;
}

Workload workload_here(const Options &options) {
  if (!options.library.empty()) use_library(options.library);
  const json choices = choices_of(options);
  std::vector<json> shapes;
  if (!options.shapes_file.empty()) shapes = read_shapes_file(options.shapes_file);
  for (const std::string &text : options.shapes) {
    const Shape shape = tools::parse_shape(text, options.channels_first);
    shapes.push_back({{"rows", shape.rows}, {"width", shape.width}});
    if (shape.pixels != 0) shapes.back()["pixels"] = shape.pixels;
  }
  for (json &shape : shapes) {
    if (options.residual && !shape.contains("residual")) shape["residual"] = true;
  }
  if (shapes.empty()) throw std::runtime_error("tune needs --shape, --shapes-file or --from");
  std::vector<json> calls = calls_of(shapes, choices);
  const Target target = options.target.empty() ? target_here() : target_named(options.target);
  const fs::path prefix = own_prefix();
  const fs::path program = prefix / "bin/normkiln-gen";
  const Ending version = run_program({program, "--version"}, INFINITY, INFINITY);
  may_stop();
  if (version.kind != Ending::Kind::kDone) {
    throw std::runtime_error(
        version.text +
        "\nInstall normkiln-gen, which the wheel for normkiln[compiler] holds (see docs/python.md), or tune with "
        "--from a folder that --pack has made.");
  }
  const fs::path shipped = prefix / "share/normkiln/schedules" / (std::string(file_name_of(target)) + ".json");
  return {std::move(calls),
          options.width_ranges,
          {compiler::read_json_file(shipped), shipped},
          version.text + " " + fingerprint(read_text(program) + read_text(shipped)),
          program,
          {},
          {}};
}

void print_table(const std::vector<Job> &jobs, const std::vector<JobResult> &results) {
  int room = 14;
  for (const Job &job : jobs) {
    for (const Shape &shape : job.shapes) room = std::max(room, static_cast<int>(shape.text().size()));
  }
  std::printf("%-19s %-8s %-5s %*s %10s %10s %8s %10s\n", "op", "pass", "dtype", room, "shape", "before us", "after us",
              "speed-up", "after/copy");
  for (size_t j = 0; j < jobs.size(); j++) {
    const JobResult &result = results[j];
    for (size_t i = 0; i < jobs[j].shapes.size(); i++) {
      std::printf("%-19s %-8s %-5s %*s ", jobs[j].op_text().c_str(), name_of(jobs[j].conditions.pass),
                  name_of(jobs[j].conditions.dtype), room, jobs[j].shapes[i].text().c_str());
      if (result.before.empty()) {
        std::printf("%10s %10s %8s %10s", "-", "-", "-", "-");
      } else {
        std::printf("%10.2f %10.2f %7.2fx %9.2fx", result.before[i] * 1e6, result.after[i] * 1e6,
                    result.before[i] / result.after[i], result.after[i] / result.copy[i]);
      }
      std::printf("  %s\n", result.winner ? "tuned" : result.remark.c_str());
    }
  }
}

void require_runnable(const std::vector<Job> &jobs, const Workload &workload, const Modules &modules) {
  for (size_t i = 0; i < jobs.size(); i++) {
    const bool starts_family = i == 0 || family_of(jobs[i].conditions) != family_of(jobs[i - 1].conditions);
    if (starts_family && !workload.modules.empty()) use_packed_kernels(jobs[i], workload, modules);
    Runner::require_runnable(jobs[i].conditions, jobs[i].shapes);
  }
}

// So that a library without the shipped kernels behind the file is no slower on these jobs than one with them.
void leave_unmeasured(const std::vector<Job> &jobs, std::vector<JobResult> &results, Document &output,
                      const Document &shipped, double deadline) {
  const size_t first = results.size();
  std::fprintf(stderr, "%zu of %zu groups are not measured%s\n", jobs.size() - first, jobs.size(),
               interrupts() > 0   ? ""
               : output.is_full() ? ", since the file is full; tune with --width-range, or into another --out"
                                  : "; give a larger --budget, or join widths with --width-range");
  deadline = std::max(deadline, now() + kCopyingSeconds);
  results.resize(jobs.size(), output.is_full() ? JobResult{{}, {}, {}, {}, "the file is full"} : unmeasured());
  size_t next = first;
  while (next < jobs.size() && !output.is_full() &&
         now() < std::min(deadline, first_interrupt() + kCopyingAfterInterrupt))
    output.complete(jobs[next++], shipped, kMeasuredOnNothing);
  if (next == jobs.size()) return;
  std::fprintf(stderr, "The last %zu got no copy of the shipped entry either, so build with --with-defaults\n",
               jobs.size() - next);
}

void tune_jobs(const Workload &workload, const Options &options, double deadline) {
  const Target target = workload.shipped.target();
  const bool cuda = target == Target::kCuda;
  if (cuda && options.threads != 1) throw std::runtime_error("--threads is for the CPU alone");
  if (!cuda && target != target_here()) {
    throw std::runtime_error(options.from + " is for " + name_of(target) + ", but this machine runs " +
                             name_of(target_here()) + "; pack again, or cap it with NORMKILN_MAX_ISA");
  }
  const bool is_packed = !workload.modules.empty();
  const Machine machine = {target, machine_for().cache_bytes, machine_for().vendor};
  const std::vector<Job> jobs = jobs_of(workload.calls, parse_width_ranges(workload.width_ranges), machine);
  if (jobs.empty()) throw std::runtime_error("none of the shapes can be tuned");
  const TemporaryFolder work;
  Modules modules(is_packed ? workload.modules : work.path(), target, workload.compiler);
  require_runnable(jobs, workload, modules);
  const double opened = now();
  Document output = open_output(options.out, target);
  deadline -= kEndingSeconds + (2 * (now() - opened));

  const std::string processor = Runner::processor(target);
  const std::string threads = std::to_string(options.threads) + (options.threads == 1 ? " thread; " : " threads; ");
  std::unique_ptr<Journal> journal;
  run_until(deadline, [&] { journal = std::make_unique<Journal>(options.out + ".journal"); });
  json context = {{"compiler", workload.compiler_id},
                  {"machine", processor},
                  {"target", file_name_of(target)},
                  {"threads", options.threads}};
  // Candidates are timed against the library's kernels.
  if (!options.library.empty()) context["library"] = fingerprint(read_text(options.library));
  std::vector<JobResult> results;
  for (const Job &job : jobs) {
    const double share = (deadline - now()) / static_cast<double>(jobs.size() - results.size());
    if (!journal || interrupts() > 0 || share < kLeastShare || output.is_full()) break;
    const double job_deadline = now() + share;
    std::fprintf(stderr, "[%zu/%zu] %s: %s\n", results.size() + 1, jobs.size(), job.title().c_str(),
                 job.shapes_text().c_str());
    if (job.shapes_left_out > 0) std::fprintf(stderr, "  these stand for %zu more\n", job.shapes_left_out);
    Setup setup = {modules, *journal, context, options.threads, std::nullopt};
    if (is_packed) {
      setup.pool = workload.pools.at(pool_key(job.entry));
      use_packed_kernels(job, workload, modules);
    }
    const JobResult &result =
        results.emplace_back(tune_job(job, Candidates(job, output, workload.shipped), setup, job_deadline));
    std::fprintf(stderr, "  %s\n", result.remark.c_str());

    const std::string measured_on =
        result.before.empty() ? kMeasuredOnNothing : processor + "; " + (cuda ? "" : threads) + job.shapes_text();
    output = open_output(options.out, target);  // the user may have edited it meanwhile
    output = result.winner ? output.with(*result.winner, job, workload.shipped, measured_on)
                           : output.completed(job, workload.shipped, measured_on);
    save_output(options.out, output);
    for (const std::string &removal : output.removals()) std::fprintf(stderr, "  replaced %s\n", removal.c_str());
  }
  if (results.size() < jobs.size()) {
    leave_unmeasured(jobs, results, output, workload.shipped, deadline);
    save_output(options.out, output);
  }
  print_table(jobs, results);
}

}  // namespace

int tune(const Options &options) {
  const double deadline = now() + options.budget;
  if (!fs::path(options.out).has_filename()) throw std::runtime_error("--out needs the name of a file");
  count_interrupts();
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on a file's size is reported like a full disk
  std::unique_ptr<Workload> workload;
  try {
    if (!run_until(INFINITY, [&] {
          workload =
              std::make_unique<Workload>(options.from.empty() ? workload_here(options) : read_pack(options.from));
        }))
      throw std::runtime_error("interrupted before the start");
    if (!options.pack.empty()) write_pack(*workload, options, deadline);
  } catch (const std::exception &error) {
    if (interrupts() == 0) throw;
    std::fprintf(stderr, "normkiln: %s\n", error.what());
    return kInterruptedStatus;
  }
  if (options.pack.empty()) tune_jobs(*workload, options, deadline);
  return interrupts() > 0 ? kInterruptedStatus : 0;
}

}  // namespace normkiln::tune

// Writes random op files, compiles them, and judges both passes between guard pages. scripts/check-formulas runs it.
#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>
#include <optional>

#include "tests/formulas/random_op.h"
#include "tests/support/broadcasts.h"
#include "tools/os/child.h"
#include "tools/os/files.h"
#include "tools/verify/kernels.h"

namespace normkiln::tests {
namespace {

using namespace normkiln::os;

constexpr size_t kBatch = 8;
constexpr int kCalls = 12;
constexpr double kCheckLimit = 600;

std::string name_for(uint64_t seed) { return "random" + std::to_string(seed); }

// What a formula is compiled for follows from its seed, so that it can be tried again alone.
struct Build {
  normkiln_dtype dtype;
  std::vector<Target> targets;
  auto operator<=>(const Build &) const = default;
};

Build build_for(uint64_t seed, const std::vector<Target> &usable, bool every_target) {
  const Target one = usable[(seed + (seed / kDtypes.size())) % usable.size()];
  return {kDtypes[seed % kDtypes.size()], every_target ? usable : std::vector{one}};
}

void leave_some_out(Problem &problem, Random &random) {
  for (const Pass pass : passes_of(problem.variant.op)) {
    for (const int i : problem.signature(pass).all()) {
      const Operand &operand = problem.signature(pass).tensors[i];
      if (!operand.optional || random.below(problem.signature(pass).gradients.has(i) ? 3 : 8) != 0) continue;
      problem[operand.name] = Array();
      if (operand.kind == Kind::kColumn) problem["d" + std::string(operand.name)] = Array();
    }
  }
}

// The same number gives the same call.
Problem random_call(normkiln_op op, normkiln_dtype dtype, uint64_t seed, int number, Target last) {
  Random random((seed * kCalls) + number);
  const Range widths = number == kCalls - 1 ? Range{2049, 4200}
                                            : std::array<Range, 4>{{{1, 7}, {8, 31}, {32, 130}, {32, 400}}}[number % 4];
  int64_t width = widths.min + random.below(widths.max - widths.min + 1);
  if (number % 4 == 3 && random.below(2) == 0) width = width / 32 * 32;
  width = width_for(op, width, last);
  const Sizes leading = {1 + random.below(3), 1 + random.below(width > 1000 ? 1 : number == 0 ? 150 : 12)};
  const int64_t rows = leading[0] * leading[1];
  const Variant variant =
      number % 3 != 2 ? random_broadcast(op, leading, random) : Variant{op, false, number == 5 ? rows : 0};
  const normkiln_dtype parameter_dtype = random.below(2) == 0 ? dtype : compute_dtype(dtype);
  Problem problem(dtype, rows, width, parameter_dtype, static_cast<Placement>(random.below(4) % 3), variant);
  if (random.below(3) == 0) problem.make_rows_awkward();
  if (random.below(6) == 0) problem["x"].set(random.below(rows * width), number % 2 == 0 ? NAN : INFINITY);
  const Signature &forward = problem.signature(Pass::kForward);
  for (const int i : number % 2 == 1 ? forward.inputs : TensorSet()) {
    Array &input = problem[forward.tensors[i].name];
    const double special = size_of(input.dtype()) > 1 && random.below(4) == 0 ? -INFINITY : 0;
    if (random.below(2) == 0) input.set(random.below(input.size()), special);
  }
  leave_some_out(problem, random);
  return problem;
}

void require_right(const Worst &worst, const std::string &what) {
  if (!worst.within_promise()) throw std::runtime_error(what + ": " + worst.where);
}

void check_op(normkiln_op op, uint64_t seed, const Build &build) {
  for (int number = 0; number < kCalls; number++) {
    std::optional<Problem> first;  // of the CPU's targets
    for (const Target target : build.targets) {
      Problem problem = random_call(op, build.dtype, seed, number, build.targets.back());
      const std::string what = std::string(name_of(target)) + ", call " + std::to_string(number) + " of " +
                               std::to_string(problem.rows()) + "x" + std::to_string(problem.width());
      for (const Pass pass : passes_of(op)) {
        run(problem, pass,
            {&table_of(op), {target, number % 8 < 4 ? 1 : INT64_MAX, kVendors[number % 2], machine_for().rounds_bf16}});
        if (!first || target == Target::kCuda) require_right(compare(problem, pass), what);
      }
      if (target == Target::kCuda) continue;
      if (first && !problem.same_outputs(*first))
        throw std::runtime_error(what + ": the bits differ from those of " + name_of(build.targets[0]));
      if (!first) first = std::move(problem);
    }
  }
  for (const Kernel &kernel : all_kernels(table_of(op))) {
    if (std::ranges::count(build.targets, kernel.conditions.target) > 0)
      require_right(check_kernel(kernel, Placement::kEndsAtGuard), kernel.name);
  }
}

// Gives the number of formulas that failed. Each runs in a child, so that a crash ends only its own check.
size_t check_batch(const std::vector<uint64_t> &seeds, const Build &build, const fs::path &folder) {
  const TemporaryFolder work;
  const fs::path library = work.path() / "librandom.so";
  std::vector<std::string> words = {NORMKILN_GEN,         "--output",  library, "--dtypes",
                                    name_of(build.dtype), "--targets", ""};
  for (const Target target : build.targets)
    words.back() += (words.back().empty() ? "" : ",") + std::string(file_name_of(target));
  const std::string title = std::string(name_of(build.dtype)) + " on " + words.back();
  for (const uint64_t seed : seeds) words.push_back(folder / (name_for(seed) + ".json"));
  const Ending compiled = run_program(words, INFINITY, INFINITY);
  size_t failed = 0;
  for (const uint64_t seed : seeds) {
    if (compiled.kind != Ending::Kind::kDone && seeds.size() > 1) {
      failed += check_batch({seed}, build, folder);
      continue;
    }
    const auto work_in_child = [&] {
      use_library(library);
      const normkiln_op op = op_named(name_for(seed));
      check_op(op, seed, build);
      const compiler::Op *wide = compiler::find_op(op)->wide();
      if (wide == nullptr || !compiler::has_dtype(wide->id(), build.dtype)) return std::string("ok");
      check_op(wide->id(), seed, build);
      return std::string("ok, also with f32");
    };
    const Ending ending =
        compiled.kind == Ending::Kind::kDone ? run_in_child(work_in_child, kCheckLimit, INFINITY) : compiled;
    const bool passed = ending.kind == Ending::Kind::kDone;
    std::cout << name_for(seed) << ", " << title << ": " << (passed ? "" : "FAILED: ") << ending.text << "\n";
    if (!passed) std::cout << random_op_file(name_for(seed), seed);
    std::cout.flush();
    failed += passed ? 0 : 1;
  }
  return failed;
}

int check_formulas(int argc, char **argv) {
  uint64_t count = 200, first_seed = 1;
  std::string keep;
  bool every_target = false, write_only = false;
  CLI::App app("Compiles random op files, and compares both passes with the formula in float64.", "check-formulas");
  app.add_option("count", count, "By default 200")->check(CLI::Range(1, 1000000));
  app.add_option("seed", first_seed, "Of the first formula, and the others count up; by default 1")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--every-target", every_target,
               "Compile each formula for every target that runs here, not for one in turn");
  CLI::Option *keeps = app.add_option("--keep", keep, "Leave the op files in this folder")->take_last();
  app.add_flag("--write-only", write_only, "Compile and check nothing")->needs(keeps);
  CLI11_PARSE(app, argc, argv);

  std::vector<Target> usable;
  std::ranges::copy_if(kTargets, std::back_inserter(usable), [](Target target) { return machine_for().runs(target); });
  // A driver does not survive a fork, so only children start it.
  if (run_in_child([] { return gpu_capability() != 0 ? "yes" : "no"; }, kCheckLimit, INFINITY).text == "yes")
    usable.push_back(Target::kCuda);

  const TemporaryFolder temporary;
  const fs::path folder = keep.empty() ? temporary.path() : fs::absolute(keep);
  fs::create_directories(folder);
  std::map<Build, std::vector<std::vector<uint64_t>>> batches;
  for (uint64_t seed = first_seed; seed != first_seed + count; seed++) {
    replace_file(folder / (name_for(seed) + ".json"), random_op_file(name_for(seed), seed));
    auto &list = batches[build_for(seed, usable, every_target)];
    if (list.empty() || list.back().size() == kBatch) list.emplace_back();
    list.back().push_back(seed);
  }
  if (write_only) return 0;
  size_t failed = 0;
  for (const auto &[build, list] : batches) {
    for (const std::vector<uint64_t> &seeds : list) failed += check_batch(seeds, build, folder);
  }
  std::cout << count - failed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace normkiln::tests

int main(int argc, char **argv) {
  try {
    return normkiln::tests::check_formulas(argc, argv);
  } catch (const std::exception &error) {
    std::cerr << "check-formulas: " << error.what() << "\n";
    return 1;
  }
}

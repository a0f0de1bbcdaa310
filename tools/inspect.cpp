// list, explain and check.
#include <cinttypes>
#include <cstdio>

#include "tools/commands.h"

namespace normkiln::tools {
namespace {

std::string range_text(Range range, Range any) {
  if (range == any) return "any";
  if (range.min == range.max) return std::to_string(range.min);
  return std::to_string(range.min) + (range.max == any.max ? " or more" : " to " + std::to_string(range.max));
}

std::string reason(Obstacle obstacle, const Conditions &kernel) {
  switch (obstacle) {
    case Obstacle::kWidth:
      return "needs a width of " + range_text(kernel.width, kAnyWidth);
    case Obstacle::kRows:
      return "needs a call of " + range_text(kernel.rows, kAnyRows) + " rows";
    case Obstacle::kFootprint:
      return kernel.footprint == Footprint::kFitsCache ? "is for data that fits the cache"
                                                       : "is for data that exceeds the cache";
    case Obstacle::kAlignment:
      return "streams, which needs output rows aligned to " + std::to_string(kStreamingAlignment) + " bytes";
    case Obstacle::kStep:
      return "needs " + std::to_string(kernel.rows_per_step) + " rows for a step";
    case Obstacle::kNone:
      break;
  }
  return "is the first whose conditions hold";
}

struct Selection {
  Selection(Shape shape, normkiln_dtype dtype, Pass pass) : dispatch(library_dispatch()) {
    expect_ok(dispatch.choose_target(pass, dtype, target));
    family = dispatch.family(target, pass, dtype);
    const int64_t row_bytes = shape.width * size_of(dtype);
    request = {shape.width, shape.rows, exceeds_cache(dispatch.machine, pass, shape.rows * row_bytes),
               row_bytes % kStreamingAlignment == 0};
  }

  Dispatch dispatch;
  Target target{};
  std::span<const Kernel> family;
  Request request{};
};

void explain_pass(Shape shape, normkiln_dtype dtype, Pass pass) {
  const Selection selection(shape, dtype, pass);
  const std::vector<Share> shares = shares_of(shape, dtype, pass);
  const double mebibytes = static_cast<double>(shape.rows * shape.width) * size_of(dtype) * 0x1p-20;
  std::printf("%s %s %s runs %s\n", name_of(pass), name_of(dtype), shape.text().c_str(), shares[0].kernel->name);
  std::printf("  target: %s, the best in this library that the CPU and NORMKILN_MAX_ISA allow\n",
              name_of(selection.target));
  std::printf("  data:   %.1f MiB, which %s the cache of %.1f MiB\n", mebibytes * static_cast<double>(tensors_of(pass)),
              selection.request.exceeds_cache ? "exceeds" : "fits",
              static_cast<double>(selection.dispatch.machine.cache_bytes) * 0x1p-20);
  for (const Kernel *kernel = selection.family.data(); kernel <= shares[0].kernel; kernel++) {
    std::printf("  %s %s %s\n", kernel == shares[0].kernel ? "chosen:" : "passed:", kernel->name,
                reason(obstacle(kernel->conditions, selection.request, shape.rows), kernel->conditions).c_str());
  }
  for (const auto &[kernel, rows] : shares) {
    std::printf("  rows:   %" PRId64 " %s %s (%s)\n", rows, kernel == shares[0].kernel ? "in" : "left over, in",
                kernel->name, kernel->origin);
  }
}

}  // namespace

std::vector<Share> shares_of(Shape shape, normkiln_dtype dtype, Pass pass) {
  const Selection selection(shape, dtype, pass);
  std::vector<Share> shares;
  for (int64_t left = shape.rows; left > 0; left -= shares.back().rows) {
    const Kernel &kernel = select(selection.family, selection.request, left);
    shares.push_back({&kernel, whole_steps(kernel, left)});
  }
  return shares;
}

int list() {
  const Dispatch library = library_dispatch();
  std::printf("%-66s %-14s %-9s %s\n", "kernel, in the order of selection", "width", "runs here", "from");
  for (const Kernel &kernel : all_kernels(*library.table)) {
    std::printf("%-66s %-14s %-9s %s\n", kernel.name, range_text(kernel.conditions.width, kAnyWidth).c_str(),
                library.machine.runs(kernel.conditions.target) ? "yes" : "no", kernel.origin);
  }
  return 0;
}

int explain(Shape shape, normkiln_dtype dtype, const std::vector<Pass> &passes) {
  for (const Pass pass : passes) {
    if (pass != passes.front()) std::printf("\n");
    explain_pass(shape, dtype, pass);
  }
  return 0;
}

int check() {
  const Dispatch library = library_dispatch();
  int passed = 0, failed = 0, skipped = 0;
  std::printf("%-66s %s\n", "kernel", "worst error, as a share of the promised bound");
  for (const Kernel &kernel : all_kernels(*library.table)) {
    if (!library.machine.runs(kernel.conditions.target)) {
      skipped++;
      continue;
    }
    std::printf("%-66s ", kernel.name);
    std::fflush(stdout);  // so that a crash names its kernel
    const Worst worst = check_kernel(kernel, Placement::kStartsAtGuard);
    std::printf("%.2f %s\n", worst.error, worst.within_promise() ? "ok" : ("FAILED at " + worst.where).c_str());
    (worst.within_promise() ? passed : failed)++;
  }
  if (skipped > 0) std::printf("Skipped kernels need more than %s.\n", name_of(library.machine.best_target));
  std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed == 0 && passed > 0 ? 0 : 1;
}

}  // namespace normkiln::tools

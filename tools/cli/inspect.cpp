// list, explain and check.
#include "tools/cli/inspect.h"

#include <cinttypes>
#include <cstdio>
#include <stdexcept>

#include "generators/spec/kernel_spec.h"
#include "tools/os/files.h"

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
    case Obstacle::kVendor:
      return std::string("is for the vendor ") + name_of(kernel.vendor);
    case Obstacle::kThreads:
      return kernel.splits_columns != 0 ? "is for threads that share a chunk's columns" : "does not split columns";
    case Obstacle::kAlignment:
      return std::string("streams, which needs output ") + (kernel.form.channels_first != 0 ? "channels" : "rows") +
             " aligned to " + std::to_string(kernel.streams) + " bytes";
    case Obstacle::kGaps:
      return "stages its stores, which needs output rows with no gap between them";
    case Obstacle::kColumns:
      return "reads parameters in place, which needs them in x's dtype or absent";
    case Obstacle::kStep:
      return "takes " + std::to_string(kernel.row_multiple) + " rows at once";
    case Obstacle::kVectors:
      return "needs a width that is a multiple of " + std::to_string(columns_per_access(kernel));
    case Obstacle::kIdleLanes:
      return "would leave over " + std::to_string(kernel.max_idle_percent) + "% of its lanes idle";
    case Obstacle::kGpu:
      return std::string("is for ") + name_of(best_gpu(kernel.gpus, INT32_MAX));
    case Obstacle::kOrder:
      return "cannot sum in the order of this width";
    case Obstacle::kNone:
      break;
  }
  return "is the first whose conditions hold";
}

void print_headline(const Case &call, const Kernel &kernel) {
  std::printf("%s %s %s runs %s\n", name_of(call.pass), name_of(call.dtype), call.shape.text().c_str(), kernel.name);
}

void explain_pass(const Case &call) {
  const Selection selection(call);
  const Shape &shape = call.shape;
  const std::vector<Share> shares = shares_of(call);
  const auto bytes = static_cast<double>(
      shape.rows * shape.width * bytes_per_element(signature_of(call.op, call.pass), call.dtype, selection.form));
  print_headline(call, *shares[0].kernel);
  std::printf("  target: %s, the best in this library that the CPU and NORMKILN_MAX_ISA allow\n",
              name_of(selection.target));
  std::printf("  data:   %.1f MiB, which %s the cache of %.1f MiB\n", bytes * 0x1p-20,
              selection.request.exceeds_cache ? "exceeds" : "fits",
              static_cast<double>(selection.dispatch.machine.cache_bytes) * 0x1p-20);
  for (const Kernel &kernel : selection.family) {
    std::printf(
        "  %s %s %s\n", &kernel == shares[0].kernel ? "chosen:" : "passed:", kernel.name,
        reason(obstacle(kernel.conditions, selection.request, shape.rows_at_once()), kernel.conditions).c_str());
    if (&kernel == shares[0].kernel) break;
  }
  for (const auto &[kernel, rows] : shares) {
    const bool copied = shape.pixels > 1 && shape.width > 1 && kernel->conditions.form.channels_first == 0;
    std::printf("  rows:   %" PRId64 "%s %s%s %s (%s)\n", rows, shape.pixels != 0 ? " of each image" : "",
                kernel == shares[0].kernel ? "" : "left over, ", copied ? "copied for" : "in", kernel->name,
                kernel->origin);
  }
  if (call.threads == 1 || signature_of(call.op, call.pass).summed.empty()) return;
  std::printf("  split:  %d of %d threads work, on %" PRId64 " x %" PRId64 " parts: chunks of %" PRId64
              " rows, times slices of their columns\n",
              selection.parts.tasks(), call.threads, selection.parts.chunks, selection.parts.slices,
              std::min(shape.rows, selection.parts.chunk_rows));
}

void explain_cuda_pass(const Case &call) {
  const auto &[family, gpu, leader, chosen] = CudaSelection(call);
  print_headline(call, chosen);
  std::printf("  target: %s, the best in this library for a GPU of sm_%d\n", name_of(gpu), call.capability);
  for (const Kernel *kernel = family.data(); kernel <= &chosen; kernel++) {
    const Obstacle obstacle = cuda_obstacle(*kernel, leader, call.shape.width, call.shape.rows, gpu);
    const std::string why = kernel == &chosen && obstacle == Obstacle::kRows
                                ? "leads this width, and no follower takes these rows"
                                : reason(kernel == &chosen ? Obstacle::kNone : obstacle, kernel->conditions);
    std::printf("  %s %s %s\n", kernel == &chosen ? "chosen:" : "passed:", kernel->name, why.c_str());
  }
  if (&leader != &chosen) std::printf("  order:  that of %s\n", leader.name);
  std::printf("  from:   %s\n", chosen.origin);
  if (chosen.conditions.access == Access::kGeneral) return;
  const Conditions &c = chosen.conditions;
  const CudaLaunch launch = launch_for(c, chosen.cuda->launch, call.shape.width);
  const Signature &signature = signature_of(c);
  const TensorSet moved = tensors_in_kernel(signature, c.dtype, {c.form.op, call.residual}) & signature.elements;
  std::array<int, 2> bytes = {};
  for (const int i : moved)
    bytes[signature.inputs.has(i) ? 0 : 1] += size_of(signature.tensors[i].dtype_in_kernel(c.dtype));
  std::printf("  block:  %d x %d threads, and room for %d such blocks on a multiprocessor\n", launch.row_threads,
              launch.rows, launch.blocks_at_once);
  std::printf("  thread: %d columns %s\n", columns_per_thread(c, launch.row_threads),
              holds_a_row(c, chosen.cuda->launch.row_threads) ? "in registers" : "of each tile");
  std::printf("  bytes:  %d read and %d written for each element, and %d of dynamic shared memory\n", bytes[0],
              bytes[1], launch.shared_bytes);
  std::printf("  layout: unless the columns are adjacent%s, %s runs instead\n",
              chosen.conditions.access == Access::kVector ? " and the rows aligned to 16 bytes" : "",
              family.back().name);
}

// A device of 0 is none.
bool runs_on(int capability, const Kernel &kernel) {
  const Conditions &c = kernel.conditions;
  const Target gpu = best_gpu(
      library_dispatch(c.form.op).family(c.target, c.pass, c.dtype, c.form).back().conditions.gpus, capability);
  return gpu != Target::kCuda && has_gpu(c.gpus, gpu);
}

}  // namespace

int list(const std::vector<normkiln_op> &ops) {
  const Machine machine = machine_for();
  const int capability = gpu_capability();
  std::printf("%-76s %-14s %-9s %s\n", "kernel, in the order of selection", "width", "runs here", "from");
  for (const Kernel *each : library_kernels(ops)) {
    const Kernel &kernel = *each;
    std::printf(
        "%-76s %-14s %-9s %s\n", kernel.name, range_text(kernel.conditions.width, kAnyWidth).c_str(),
        (kernel.cuda != nullptr ? runs_on(capability, kernel) : machine.runs(kernel.conditions.target)) ? "yes" : "no",
        kernel.origin);
  }
  return 0;
}

int write_ptx(const std::vector<normkiln_op> &ops, const std::filesystem::path &folder) {
  std::filesystem::create_directories(folder);
  for (const Kernel *kernel : library_kernels(ops)) {
    for (const Target gpu : kGpus) {
      if (has_gpu(kernel->conditions.gpus, gpu))
        os::replace_file(compiler::ptx_path(folder / kernel->name, gpu), ptx_of(*kernel->cuda, gpu));
    }
  }
  return 0;
}

int explain(Case call, const std::vector<Pass> &passes) {
  for (const Pass pass : passes) {
    if (!has_pass(call.op, pass)) continue;
    if (pass != passes.front()) std::printf("\n");
    call.pass = pass;
    (call.device == NORMKILN_CUDA ? explain_cuda_pass : explain_pass)(call);
  }
  const compiler::Op *file = compiler::find_op(call.op);
  if (file != nullptr && file->wide() != nullptr && compiler::has_dtype(file->wide()->id(), call.dtype))
    std::printf("\nFor a call whose \"either\" inputs are f32, give --op %s\n", file->wide()->label().c_str());
  return 0;
}

int check(const std::vector<normkiln_op> &ops, normkiln_device device) {
  const Machine machine = machine_for(device);
  if (device == NORMKILN_CUDA) std::printf("%s\n", Gpu().name.c_str());
  int passed = 0, failed = 0, skipped = 0;
  std::printf("%-76s %s\n", "kernel", "worst error, as a share of the promised bound");
  for (const Kernel *each : library_kernels(ops)) {
    const Kernel &kernel = *each;
    if ((kernel.cuda != nullptr) != (device == NORMKILN_CUDA)) continue;
    if (kernel.cuda != nullptr ? !runs_on(gpu_capability(), kernel) || !takes_a_width(kernel)
                               : !machine.runs(kernel.conditions.target)) {
      skipped++;
      continue;
    }
    std::printf("%-76s ", kernel.name);
    std::fflush(stdout);  // so that a crash names its kernel
    const Worst worst = check_kernel(kernel, Placement::kStartsAtGuard);
    std::printf("%.2f %s\n", worst.error, worst.within_promise() ? "ok" : ("FAILED at " + worst.where).c_str());
    (worst.within_promise() ? passed : failed)++;
  }
  if (skipped > 0 && device == NORMKILN_CUDA)
    std::printf("Skipped kernels are for other GPUs, or have no leader to follow.\n");
  if (skipped > 0 && device != NORMKILN_CUDA)
    std::printf("Skipped kernels need more than %s.\n", name_of(machine.best_target));
  std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed == 0 && passed > 0 ? 0 : 1;
}

}  // namespace normkiln::tools

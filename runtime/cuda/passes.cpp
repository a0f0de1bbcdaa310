#include "runtime/cuda/passes.h"

#include <algorithm>
#include <bit>

#include "runtime/call/check_memory.h"
#include "runtime/call/error.h"
#include "runtime/call/scratch.h"
#include "runtime/cuda/arguments.h"
#include "runtime/cuda/driver.h"

namespace normkiln::internal {
namespace {

// A thread adds this many rows into its sums over the rows, at most. More would break the promised bound.
constexpr int64_t kMostRowsPerThread = 256;

// With fewer in a part of a tiled backward, the partial sums would add over a ninth to the bytes that it must move.
constexpr int64_t kLeastRowsPerPart = 24;

constexpr int kGeneralColumnsPerThread = 8;
constexpr int kGeneralBlock = 256;
constexpr int64_t kMostGroupsAtOnce = 65535;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Grid {
  const CudaKernel *kernel;
  CudaLaunch block;
  int64_t blocks;
  int64_t parts;  // the partial sums that a backward leaves
  bool rows_in_x = false;
  int64_t blocks_that_write = 0;  // in the second launch, if it writes apart
};

// The kernel that the shape chooses, and the one that stands in for it where the layout does not suit it. Both sum in
// the leader's order, so neither the layout nor the other rows change a bit of a row.
class Choice {
 public:
  Choice() = default;
  Choice(std::span<const Kernel> family, const Kernel *across, const Call &call, CudaDevice device, Target gpu,
         int most_blocks)
      : family_(family), rows_(call.first().rows) {
    const Matrix &x = call.first();
    device.multiprocessors = static_cast<int>(ceil_div(device.multiprocessors, call.groups));
    device.most_blocks = std::min(device.most_blocks, most_blocks);
    leader_ = &select_cuda(family, x.width, gpu);
    const Kernel &kernel = select_for_rows(family, *leader_, x.width, x.rows, gpu);
    kernel_ = &kernel.conditions;
    access_shift_ = std::countr_zero(static_cast<unsigned>(columns_per_access(kernel.conditions)));
    const CudaLaunch launch = launch_for(*kernel_, kernel.cuda->launch, x.width);
    threads_ = launch_for(leader_->conditions, leader_->cuda->launch, x.width).row_threads;
    if (kernel_->access == Access::kGeneral) {
      const auto wanted = static_cast<unsigned>(ceil_div(x.width, kGeneralColumnsPerThread));
      threads_ = std::clamp<int>(static_cast<int>(std::bit_ceil(wanted)), kernel_->least_threads, kMostThreadsPerRow);
    }
    const int slices = across != nullptr ? std::min(threads_, kMostPixelSlices) : threads_;
    const int rows = across != nullptr ? kWarp : std::max(kGeneralBlock / threads_, 1);
    general_ = grid_of(across != nullptr ? *across : family.back(),
                       {slices, rows, kMostThreadsPerRow / (slices * rows), 0}, call.group_rows(), device);
    if (across == nullptr) general_.parts = std::min(general_.blocks * rows, call.group_rows());
    // Only the general kernels take a backward at which no gradient arrives.
    if (call.has_no_gradient()) kernel_ = &family.back().conditions;
    chosen_ = kernel_->access == Access::kGeneral ? general_ : grid_of(kernel, launch, call.group_rows(), device);
    if (kept_per_row() != 0 && !(call.signature->summed & call.present).empty()) cut_into_tiles(call, device);
  }

  int64_t most_parts() const { return std::max(chosen_.parts, general_.parts); }
  int kept_per_row() const { return writes_apart(*kernel_) ? kernel_->scratch_rows : 0; }

  // With those for other numbers of rows, so that one call prepares all of them for a graph.
  normkiln_status load(const Grid &grid, const CudaDevice &device, int64_t width, Target gpu) const {
    if (grid.kernel == general_.kernel) return device.load(*grid.kernel, gpu);
    for (const Kernel &kernel : family_) {
      if (cuda_obstacle(kernel, *leader_, width, kernel.conditions.rows.min, gpu) == Obstacle::kNone)
        NORMKILN_TRY(device.load(*kernel.cuda, gpu));
    }
    return NORMKILN_OK;
  }

  const Grid &grid_for(const Signature &signature, CudaArguments &arguments) const {
    arguments.access_shift = access_shift_;
    arguments.row_threads = threads_;
    return kernel_->access != Access::kGeneral && fit_to_chunks(signature, *kernel_, rows_, arguments) ? chosen_
                                                                                                       : general_;
  }

 private:
  // A forward has a block for each step of rows. A backward has as many as run at once, and each loops over the steps.
  static Grid grid_of(const Kernel &kernel, CudaLaunch block, int64_t rows, const CudaDevice &device) {
    int64_t blocks = ceil_div(rows, block.rows);
    if (kernel.conditions.pass == Pass::kBackward) {
      const int64_t wave = int64_t{device.multiprocessors} * block.blocks_at_once;
      blocks = std::min({blocks, wave * ceil_div(blocks, wave * kMostRowsPerThread), int64_t{device.most_blocks}});
    }
    return {kernel.cuda, block, blocks, blocks, kernel.conditions.form.channels_first != 0};
  }

  void cut_into_tiles(const Call &call, const CudaDevice &device) {
    const int64_t rows = call.group_rows(), wave = int64_t{device.multiprocessors} * chosen_.block.blocks_at_once;
    const int64_t tiles = ceil_div(call.width, int64_t{chosen_.block.row_threads} * kernel_->columns_per_thread);
    // A call too small for long parts still gets a block for each multiprocessor. Its partial sums then stay in L2.
    chosen_.parts = std::max({std::min(wave / tiles, rows / kLeastRowsPerPart),
                              std::min(device.multiprocessors / tiles, rows), ceil_div(rows, kMostRowsPerThread)});
    chosen_.blocks_that_write = std::min<int64_t>(chosen_.parts * tiles, device.most_blocks);
  }

  std::span<const Kernel> family_;
  const Kernel *leader_;
  const Conditions *kernel_;
  int64_t rows_;
  int access_shift_, threads_;
  Grid chosen_, general_;
};

class CudaCall {
 public:
  explicit CudaCall(const Call &call) : call_(call), signature_(*call.signature) {}

  normkiln_status plan(const Dispatch &dispatch) {
    const Matrix &x = call_.first();
    launched_ = dispatch.launched;
    if (!fits_halves(signature_.neighbours, x.width)) {
      return NORMKILN_FAIL(NORMKILN_UNSUPPORTED,
                           "on CUDA, rotate_half needs whole pairs and groups in each half of a row");
    }
    NORMKILN_TRY(open_cuda_device(*dispatch.table, call_.context.device_index, device_));
    NORMKILN_TRY(fill_cuda_arguments(call_, arguments_));
    NORMKILN_TRY(choose(dispatch, signature_.pass, main_));
    const int64_t size = size_of(compute_dtype(x.dtype));
    if (!(signature_.summed & call_.present).empty()) {
      sums_ = layout_.add(call_.groups * main_.most_parts() * signature_.summed.size() * x.width * size);
      kept_ = layout_.add(x.rows * main_.kept_per_row() * size);
    }
    if (x.last != 0) lacking_ = call_.lacking;
    for (const int i : lacking_ | call_.shared_row_outputs()) offsets_[i] = layout_.add(x.rows * size);
    totals_ = dispatch.table->cuda_totals[x.dtype == NORMKILN_F64 ? 1 : 0];
    return lacking_.empty() ? NORMKILN_OK : choose(dispatch, Pass::kForward, forward_);
  }

  size_t workspace_bytes() const { return workspace_for(layout_.size()); }

  normkiln_status run() {
    if (device_->is_current_default(stream())) return run_pass();
    const CudaDriver &driver = *device_->driver;
    NORMKILN_TRY(driver.check(driver.cuCtxPushCurrent_v2(device_->context), "entering the CUDA context"));
    normkiln_status status = device_->check_stream(stream());
    if (status == NORMKILN_OK) status = run_pass();
    CUctx_st *left = nullptr;
    const int popped = driver.cuCtxPopCurrent_v2(&left);
    return status != NORMKILN_OK ? status : driver.check(popped, "leaving the CUDA context");
  }

 private:
  CUstream_st *stream() const { return static_cast<CUstream_st *>(call_.context.stream); }

  [[gnu::noinline]] normkiln_status run_pass() {
    return signature_.pass == Pass::kForward ? run_forward(main_, signature_, arguments_) : run_backward();
  }

  normkiln_status choose(const Dispatch &dispatch, Pass pass, Choice &choice) {
    const normkiln_dtype dtype = call_.first().dtype;
    const std::span family = dispatch.family(Target::kCuda, pass, dtype, {signature_.op});
    if (family.empty()) {
      return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%s%sthis library was built without %s kernels for %s %s",
                           lacking_.empty() ? "" : signature_.tensors[*lacking_].name,
                           lacking_.empty() ? "" : " is needed, since ", name_of(pass), name_of(dtype),
                           signature_.name);
    }
    gpu_ = best_gpu(family.back().conditions.gpus, device_->capability);
    if (gpu_ == Target::kCuda) {
      return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "CUDA device %d is sm_%d, but this library was built for %s and later",
                           device_->index, device_->capability,
                           name_of(best_gpu(family.back().conditions.gpus, INT32_MAX)));
    }
    const std::span across = dispatch.family(Target::kCuda, pass, dtype, {signature_.op, 0, 1});
    choice = Choice(family, call_.is_channels_first() && !across.empty() ? across.data() : nullptr, call_, *device_,
                    gpu_, dispatch.most_backward_blocks);
    return NORMKILN_OK;
  }

  normkiln_status launch(const Grid &grid, CudaArguments &arguments, int64_t groups, unsigned grid_y = 1) const {
    if (launched_ != nullptr && grid.kernel != totals_) *launched_ = grid.kernel;
    unsigned in_x = grid.block.row_threads, in_y = grid.block.rows;
    if (grid.rows_in_x) std::swap(in_x, in_y);
    for (arguments.first_group = 0; arguments.first_group < groups; arguments.first_group += kMostGroupsAtOnce) {
      const auto grid_z = static_cast<unsigned>(std::min(groups - arguments.first_group, kMostGroupsAtOnce));
      NORMKILN_TRY(device_->launch(*grid.kernel, gpu_, {static_cast<unsigned>(grid.blocks), grid_y, grid_z},
                                   {in_x, in_y, 1}, stream(), arguments));
    }
    return NORMKILN_OK;
  }

  normkiln_status run_forward(const Choice &choice, const Signature &signature, CudaArguments &arguments) const {
    if (call_.first().rows == 0) return NORMKILN_OK;
    const Grid &whole = choice.grid_for(signature, arguments);
    NORMKILN_TRY(choice.load(whole, *device_, call_.width, gpu_));
    Grid part = whole;
    for (int64_t first = 0; first < whole.blocks; first += part.blocks) {
      part.blocks = std::min<int64_t>(whole.blocks - first, device_->most_blocks);
      arguments.first_row = first * whole.block.rows;
      NORMKILN_TRY(launch(part, arguments, call_.groups));
    }
    return NORMKILN_OK;
  }

  // The forward, with no other output, writes the row inputs that the backward lacks into the workspace.
  [[gnu::noinline]] normkiln_status compute_lacking(std::byte *scratch) {
    CudaArguments forward = arguments_;
    for (const int i : signature_.forward->all()) forward.tensors[i] = {};
    for (const int i : lacking_) arguments_.tensors[i] = dense_row_values(scratch + offsets_[i], call_.first().dtype);
    for (const int i : (signature_.inputs & signature_.elements) | lacking_) {
      if (signature_.in_forward[i] >= 0) forward.tensors[signature_.in_forward[i]] = arguments_.tensors[i];
    }
    return run_forward(forward_, *signature_.forward, forward);
  }

  // Its arguments take the place of the main kernel's, which have been launched.
  normkiln_status add_up(TensorSet targets, const std::byte *sums, int64_t parts, int64_t part_stride) {
    const int64_t width = call_.tensors[*targets].width;
    if (call_.tensors[*targets].last == 0) return NORMKILN_OK;
    const int64_t rows = fill_totals_arguments(call_, targets, sums, parts, part_stride, arguments_);
    arguments_.accumulates = call_.accumulates && signature_.summed.has(*targets) ? 1 : 0;
    const int64_t size = size_of(compute_dtype(call_.dtype));
    arguments_.has_whole_vectors = width * size % kVectorBytes == 0 ? 1 : 0;
    return launch({totals_, totals_->launch, ceil_div(width * size, int64_t{kTotalsLanes} * kVectorBytes), 0},
                  arguments_, rows, targets.size());
  }

  // Both kernels are loaded before either runs, so that a call that fails to load one writes no output.
  normkiln_status run_backward() {
    const Matrix &x = call_.first();
    std::byte *scratch = aligned(call_.context.workspace);
    if (!lacking_.empty()) NORMKILN_TRY(compute_lacking(scratch));
    const TensorSet columns = signature_.summed & call_.present;
    const TensorSet rows =
        x.last != 0 ? call_.shared_row_outputs() : signature_.rows & signature_.written & call_.present;
    for (const int i : rows) arguments_.tensors[i] = dense_row_values(scratch + offsets_[i], x.dtype);
    const Grid &grid = main_.grid_for(signature_, arguments_);
    NORMKILN_TRY(device_->load(*grid.kernel, gpu_));
    if (!(columns | rows).empty()) NORMKILN_TRY(device_->load(*totals_, gpu_));
    const int64_t parts = arguments_.parts = x.last != 0 ? grid.parts : 0;
    arguments_.sums = columns.empty() ? nullptr : scratch + sums_;
    arguments_.kept = scratch + kept_;
    if (parts > 0) NORMKILN_TRY(launch(grid, arguments_, call_.groups));
    arguments_.phase = Phase::kWrite;
    if (parts > 0 && grid.blocks_that_write > 0)
      NORMKILN_TRY(launch({grid.kernel, grid.block, grid.blocks_that_write, parts}, arguments_, call_.groups));

    // One launch serves neighbouring columns, unless they may repeat different rows.
    const int64_t row_bytes = x.width * size_of(compute_dtype(x.dtype));
    for (TensorSet left = columns, next; !left.empty(); left = left - next) {
      next = {};
      for (int i = *left; i <= signature_.main_output() && left.has(i) && (next.empty() || call_.broadcast.empty());
           i++)
        next.add(i);
      const std::byte *sums = scratch + sums_ + ((*next - *signature_.summed) * row_bytes);
      NORMKILN_TRY(add_up(next, sums, parts, signature_.summed.size() * x.width));
    }
    for (const int i : rows)
      NORMKILN_TRY(add_up({uint32_t{1} << i}, scratch + offsets_[i], std::min<int64_t>(parts, 1), 1));
    return NORMKILN_OK;
  }

  const Call &call_;
  const Signature &signature_;
  const CudaDevice *device_ = nullptr;
  CudaArguments arguments_{};
  Choice main_{}, forward_{};
  const CudaKernel *totals_ = nullptr;
  const CudaKernel **launched_ = nullptr;
  TensorSet lacking_;
  ScratchLayout layout_;
  Target gpu_ = Target::kCuda;
  size_t sums_ = 0, kept_ = 0;
  std::array<size_t, kMostTensors>
      offsets_{};  // in the workspace, of each row input that is lacking and each row output that is shared
};

}  // namespace

normkiln_status run_on_cuda(const Call &given, const Call &call, const Dispatch &dispatch, size_t *workspace_size) {
  CudaCall cuda(call);
  NORMKILN_TRY(cuda.plan(dispatch));
  if (workspace_size != nullptr) {
    *workspace_size = cuda.workspace_bytes();
    return NORMKILN_OK;
  }
  if (call.context.workspace == nullptr && cuda.workspace_bytes() > 0) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT,
                         "the workspace is null, but this call needs %zu bytes of it on the CUDA device",
                         cuda.workspace_bytes());
  }
  NORMKILN_TRY(check_memory(given, cuda.workspace_bytes()));
  return cuda.run();
}

}  // namespace normkiln::internal

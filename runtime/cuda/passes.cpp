#include "runtime/cuda/passes.h"

#include <algorithm>
#include <bit>

#include "runtime/call/error.h"
#include "runtime/call/scratch.h"
#include "runtime/cuda/arguments.h"
#include "runtime/cuda/driver.h"

namespace normkiln::internal {
namespace {

// A thread adds this many rows into its sums of dweight and dbias, at most. More would break the promised bound.
constexpr int64_t kMostRowsPerThread = 256;

constexpr int kGeneralColumnsPerThread = 8;
constexpr int kGeneralBlock = 256;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Grid {
  const CudaKernel *kernel;
  CudaLaunch block;
  int64_t blocks;
  int64_t parts;  // the partial sums that a backward leaves
  bool rows_in_x = false;
};

// The kernel that the width chooses, and the one that stands in for it where the layout does not suit it. That one then
// sums in the same order, so the layout changes no bit of y or dx.
class Choice {
 public:
  Choice() = default;
  Choice(std::span<const Kernel> family, const Kernel *across, const Matrix &x, CudaDevice device, int most_blocks) {
    device.most_blocks = std::min(device.most_blocks, most_blocks);
    const Kernel &kernel = select_cuda(family, x.width);
    access_ = kernel.conditions.access;
    access_shift_ = std::countr_zero(static_cast<unsigned>(columns_per_access(kernel.conditions)));
    threads_ = kernel.cuda->launch.threads_per_row;
    if (access_ == Access::kGeneral) {
      const auto wanted = static_cast<unsigned>(ceil_div(x.width, kGeneralColumnsPerThread));
      threads_ = std::min(static_cast<int>(std::bit_ceil(wanted)), kMostThreadsPerRow);
    }
    const int slices = across != nullptr ? std::min(threads_, kMostPixelSlices) : threads_;
    const int rows = across != nullptr ? kWarp : std::max(kGeneralBlock / threads_, 1);
    general_ = grid_of(across != nullptr ? *across : family.back(),
                       {slices, rows, kMostThreadsPerRow / (slices * rows), 0}, x.rows, device);
    if (across == nullptr) general_.parts = std::min(general_.blocks * rows, x.rows);
    chosen_ = access_ == Access::kGeneral ? general_ : grid_of(kernel, kernel.cuda->launch, x.rows, device);
  }

  int64_t most_parts() const { return std::max(chosen_.parts, general_.parts); }

  const Grid &grid_for(CudaArguments &arguments) const {
    arguments.access_shift = access_shift_;
    arguments.threads_per_row = threads_;
    return access_ != Access::kGeneral && fit_to_registers(access_, arguments) ? chosen_ : general_;
  }

 private:
  // A forward has a block for each step of rows. A backward has as many as run at once, and each loops over the steps.
  static Grid grid_of(const Kernel &kernel, CudaLaunch block, int64_t rows, const CudaDevice &device) {
    int64_t blocks = ceil_div(rows, block.rows_per_block);
    if (kernel.conditions.pass == Pass::kBackward) {
      const int64_t wave = int64_t{device.multiprocessors} * block.blocks_per_sm;
      blocks = std::min({blocks, wave * ceil_div(blocks, wave * kMostRowsPerThread), int64_t{device.most_blocks}});
    }
    return {kernel.cuda, block, blocks, blocks, kernel.conditions.form.channels_first != 0};
  }

  Access access_;
  int access_shift_, threads_;
  Grid chosen_, general_;
};

class CudaCall {
 public:
  explicit CudaCall(const Call &call) : call_(call) {}

  normkiln_status plan(const Dispatch &dispatch) {
    const Matrix &x = call_.x;
    NORMKILN_TRY(open_cuda_device(*dispatch.table, call_.context.device_index, device_));
    NORMKILN_TRY(fill_cuda_arguments(call_, arguments_));
    NORMKILN_TRY(choose(dispatch, call_.pass, main_));
    if (call_.pass == Pass::kForward) return NORMKILN_OK;

    const int64_t size = size_of(compute_dtype(x.dtype));
    if (call_.dweight.present() || call_.dbias.present()) {
      totals_ = dispatch.table->cuda_totals[x.dtype == NORMKILN_F64 ? 1 : 0];
      sums_ = layout_.add(main_.most_parts() * 2 * x.width * size);
    }
    lacks_statistics_ = x.last != 0 && lacks_statistics(call_);
    if (!lacks_statistics_) return NORMKILN_OK;
    mean_ = layout_.add(call_.mean.present() || !centres(call_.op) ? 0 : x.rows * size);
    rstd_ = layout_.add(call_.rstd.present() ? 0 : x.rows * size);
    return choose(dispatch, Pass::kForward, forward_);
  }

  size_t workspace_bytes() const { return workspace_for(layout_.size()); }

  normkiln_status run() {
    const CudaDriver &driver = *device_->driver;
    NORMKILN_TRY(driver.check(driver.cuCtxPushCurrent_v2(device_->context), "entering the CUDA context"));
    const normkiln_status status = call_.pass == Pass::kForward ? run_forward(main_, arguments_) : run_backward();
    CUctx_st *left = nullptr;
    const int popped = driver.cuCtxPopCurrent_v2(&left);
    return status != NORMKILN_OK ? status : driver.check(popped, "leaving the CUDA context");
  }

 private:
  normkiln_status choose(const Dispatch &dispatch, Pass pass, Choice &choice) const {
    const std::span family = dispatch.family(Target::kCuda, pass, call_.x.dtype, {call_.op});
    if (family.empty()) {
      return NORMKILN_FAIL(NORMKILN_UNSUPPORTED, "%sthis library was built without %s kernels for %s %s",
                           pass != call_.pass ? "mean and rstd are needed, since " : "", name_of(pass),
                           name_of(call_.x.dtype), name_of(call_.op));
    }
    const std::span across = dispatch.family(Target::kCuda, pass, call_.x.dtype, {call_.op, 0, 1});
    choice = Choice(family, is_channels_first(call_) && !across.empty() ? across.data() : nullptr, call_.x, *device_,
                    dispatch.most_backward_blocks);
    return NORMKILN_OK;
  }

  normkiln_status launch(const Grid &grid, CUfunc_st *function, CudaArguments &arguments, int grid_y = 1) const {
    void *parameter = &arguments;
    int in_x = grid.block.threads_per_row, in_y = grid.block.rows_per_block;
    if (grid.rows_in_x) std::swap(in_x, in_y);
    const int result =
        device_->driver->cuLaunchKernel(function, grid.blocks, grid_y, 1, in_x, in_y, 1, grid.block.shared_bytes,
                                        static_cast<CUstream_st *>(call_.context.stream), &parameter, nullptr);
    return device_->driver->check(result, "launching ", grid.kernel->entry);
  }

  normkiln_status run_forward(const Choice &choice, CudaArguments &arguments) const {
    if (call_.x.rows == 0) return NORMKILN_OK;
    const Grid &whole = choice.grid_for(arguments);
    CUfunc_st *function = nullptr;
    NORMKILN_TRY(device_->load(*whole.kernel, function));
    Grid part = whole;
    for (int64_t first = 0; first < whole.blocks; first += part.blocks) {
      part.blocks = std::min<int64_t>(whole.blocks - first, device_->most_blocks);
      arguments.first_row = first * whole.block.rows_per_block;
      NORMKILN_TRY(launch(part, function, arguments));
    }
    return NORMKILN_OK;
  }

  // The forward, without its output, writes the statistics that the backward lacks into the workspace.
  [[gnu::noinline]] normkiln_status compute_statistics(std::byte *scratch) {
    CudaArguments forward = arguments_;
    forward.dy = forward.addend = forward.out = forward.weight = forward.mean = forward.rstd = {};
    if (!call_.mean.present() && centres(call_.op))
      forward.mean = arguments_.mean = dense_statistic(scratch + mean_, call_.x.dtype);
    if (!call_.rstd.present()) forward.rstd = arguments_.rstd = dense_statistic(scratch + rstd_, call_.x.dtype);
    return run_forward(forward_, forward);
  }

  // Both kernels are loaded before either runs, so that a call that fails to load one writes no output.
  normkiln_status run_backward() {
    if (call_.x.width == 0) return NORMKILN_OK;
    std::byte *scratch = aligned(call_.context.workspace);
    if (lacks_statistics_) NORMKILN_TRY(compute_statistics(scratch));
    const Grid &grid = main_.grid_for(arguments_);
    CUfunc_st *rows = nullptr, *totals = nullptr;
    NORMKILN_TRY(device_->load(*grid.kernel, rows));
    if (totals_ != nullptr) NORMKILN_TRY(device_->load(*totals_, totals));
    arguments_.sums = totals_ != nullptr ? scratch + sums_ : nullptr;
    arguments_.parts = grid.parts;
    if (grid.blocks > 0) NORMKILN_TRY(launch(grid, rows, arguments_));
    if (totals_ == nullptr) return NORMKILN_OK;
    return launch({totals_, totals_->launch, ceil_div(call_.x.width, kWarp), 0}, totals, arguments_,
                  gradients_of(call_.op));
  }

  const Call &call_;
  const CudaDevice *device_ = nullptr;
  CudaArguments arguments_{};
  Choice main_{}, forward_{};
  const CudaKernel *totals_ = nullptr;  // null if no sum over the rows is wanted
  bool lacks_statistics_ = false;
  ScratchLayout layout_;
  size_t sums_ = 0, mean_ = 0, rstd_ = 0;
};

}  // namespace

normkiln_status cuda_workspace_size(const Call &call, const Dispatch &dispatch, size_t &size) {
  CudaCall cuda(call);
  NORMKILN_TRY(cuda.plan(dispatch));
  size = cuda.workspace_bytes();
  return NORMKILN_OK;
}

normkiln_status run_on_cuda(const Call &call, const Dispatch &dispatch) {
  CudaCall cuda(call);
  NORMKILN_TRY(cuda.plan(dispatch));
  if (call.context.workspace == nullptr && cuda.workspace_bytes() > 0) {
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT,
                         "the workspace is null, but this call needs %zu bytes of it on the CUDA device",
                         cuda.workspace_bytes());
  }
  NORMKILN_TRY(check_memory(call, cuda.workspace_bytes()));
  return cuda.run();
}

}  // namespace normkiln::internal

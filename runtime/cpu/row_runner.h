// Runs kernels over a range of a call's rows. A tensor that kernels cannot use in place is copied a block at a time.
#pragma once

#include "runtime/call/call.h"
#include "runtime/call/select.h"

namespace normkiln::internal {

class RowRunner {
 public:
  // For a call that has elements.
  normkiln_status plan(const Call &call, const Dispatch &dispatch);

  const KernelFunction *support() const { return support_; }
  size_t scratch_bytes() const { return scratch_bytes_; }

  // `arguments` brings the parameters and the partial sums. Each thread needs its own scratch.
  void run(KernelArguments &arguments, int64_t begin, int64_t end, std::byte *scratch) const;

 private:
  using Family = std::span<const Kernel>;

  // The kernels for one way through memory: along rows, or across pixels.
  struct Route {
    Family family;
    Family statistics;  // the forward, for a backward that lacks mean or rstd
    bool across;
    int64_t block_rows;
  };

  struct Operand {
    const Matrix *matrix;
    bool copied;
    size_t offset;  // in the scratch, of the copy or of what stands in for an absent tensor
  };
  enum : uint8_t { kX, kDy, kAddend, kMean, kRstd, kOut, kSum, kOperands };

  [[gnu::noinline]] normkiln_status plan_blocks(const Dispatch &dispatch, Target target, Form form);
  [[gnu::noinline]] void run_blocks(KernelArguments &arguments, int64_t begin, int64_t end, std::byte *scratch) const;

  // These give the number of rows that found a kernel.
  int64_t run_block(const Route &route, KernelArguments &arguments, int64_t row, int64_t count,
                    std::byte *scratch) const;
  int64_t compute_statistics(const Route &route, KernelArguments &arguments, int64_t count, std::byte *scratch) const;
  [[gnu::noinline]] int64_t run_kernels(Family family, bool across, KernelArguments &arguments, int64_t rows,
                                        bool may_stream) const;

  const Call *call_;
  Route along_;
  const KernelFunction *support_;
  bool exceeds_cache_;
  size_t scratch_bytes_;
  bool in_one_piece_;  // kernels can use every tensor as it is, and the members below are not set

  Route across_;  // it has no kernels unless the call is channels-first
  std::array<Operand, kOperands> operands_;
  size_t discarded_;  // where kernels write an output that nobody wants
};

}  // namespace normkiln::internal

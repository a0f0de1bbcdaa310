// Runs kernels over a range of a call's rows. A tensor that kernels cannot use in place is copied a block at a time.
#pragma once

#include "runtime/call.h"
#include "runtime/select.h"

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
  // A block of rows, as a kernel sees it.
  struct Block {
    std::byte *data;
    int32_t stride;
  };

  struct Operand {
    const Matrix *matrix;
    bool copied;
    size_t offset;  // in the scratch, of the copy or of what stands in for an absent tensor

    Block open(int64_t row, int64_t count, std::byte *scratch, bool read) const;
    void close(int64_t row, int64_t count, std::byte *scratch) const;
  };

  [[gnu::noinline]] normkiln_status plan_blocks(std::span<const Kernel> forward_family);
  [[gnu::noinline]] void run_blocks(KernelArguments &arguments, int64_t begin, int64_t end, std::byte *scratch) const;
  void run_block(KernelArguments &arguments, int64_t row, int64_t count, std::byte *scratch) const;
  void compute_statistics(KernelArguments &arguments, int64_t count, std::byte *scratch) const;
  void run_kernels(std::span<const Kernel> family, KernelArguments &arguments, int64_t rows, bool writes_output) const;

  const Call *call_;
  std::span<const Kernel> family_;
  const KernelFunction *support_;
  bool exceeds_cache_;
  size_t scratch_bytes_;
  bool in_one_piece_;  // kernels can use every tensor as it is, and the members below are not set

  std::span<const Kernel> forward_family_;  // only for a backward that lacks mean or rstd
  Operand x_, dy_, out_, mean_, rstd_;
  size_t discarded_row_;  // where kernels write an output that nobody wants
  int64_t block_rows_;
};

}  // namespace normkiln::internal

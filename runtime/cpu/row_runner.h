// Runs kernels over a range of a call's rows. A tensor that kernels cannot use in place is copied a block at a time.
#pragma once

#include "runtime/call/call.h"
#include "runtime/call/select.h"

namespace normkiln::internal {

// Kernels count rows, and the elements between two steps, in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;
constexpr int64_t kLongestStride = INT32_MAX / kMaxRowsPerStep;

// Gives the number of rows that found a kernel. It adds the outputs' addresses to those of the request.
[[gnu::noinline]] int64_t run_kernels(std::span<const Kernel> family, const Signature &signature, Request request,
                                      KernelArguments &arguments, int64_t rows);

[[gnu::noinline]] int64_t most_scratch_bytes(std::span<const Kernel> family, int64_t width);

class RowRunner {
 public:
  // For a call that has elements.
  normkiln_status plan(const Call &call, const Dispatch &dispatch);

  // Goes over to the kernel that splits columns, and gives the values that it keeps for a row. 0: none takes this call.
  int32_t split_columns();

  const KernelFunction *support() const { return support_; }
  bool reads_in_place() const { return request_.has_plain_columns; }  // its columns
  size_t scratch_bytes() const { return scratch_bytes_; }

  // `arguments` brings the width, the scalars, the columns, and for each shared row output a place for these rows. Each
  // thread needs its own scratch.
  void run(KernelArguments &arguments, int64_t begin, int64_t end, int64_t first_column, std::byte *scratch) const;

 private:
  using Family = std::span<const Kernel>;

  // The kernels for one way through memory: along rows, or across pixels.
  struct Route {
    Family family;
    Family forward;  // for a backward that lacks some of its row inputs
    bool across;
    TensorSet copied;
    int64_t block_rows;
  };

  void plan_request(bool discards);
  int64_t stand_in_bytes(int tensor, int64_t rows) const;
  [[gnu::noinline]] void copy(const Matrix &m, int64_t row, int64_t count, std::byte *dense, bool gathers) const;

  // These give the number of rows that found a kernel.
  int64_t run_block(const Route &route, KernelArguments arguments, int64_t row, int64_t count, int64_t first_column,
                    std::byte *scratch) const;
  int64_t run_forward(const Route &route, KernelArguments &arguments, int64_t count, std::byte *scratch) const;

  const Call *call_;
  TensorSet by_row_;      // the tensors that are present and have something for each row
  TensorSet zeros_;       // the element and row inputs that kernels read although they are absent
  TensorSet short_runs_;  // those that are copied only to join their runs
  Route along_;
  const KernelFunction *support_;
  Request request_;
  size_t scratch_bytes_;
  Route across_;                              // it has no kernels unless the call is channels-first
  std::array<size_t, kMostTensors> offsets_;  // in the scratch, of a copy or of what stands in for an absent tensor
  size_t discarded_;                          // where kernels write a main output that nobody wants
  size_t of_kernels_;                         // their own scratch
};

}  // namespace normkiln::internal

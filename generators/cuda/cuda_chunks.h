// What the vector and scalar CUDA kernels share. A thread's columns are a few chunks, of one access each, which it
// holds in registers as they are stored.
#pragma once

#include <set>

#include "generators/cuda/cuda_rows.h"

namespace normkiln::compiler {

class ChunkedRows : public CudaRows {
 protected:
  using Tensors = std::vector<const Tensor *>;
  using Visit = std::function<void(int chunk, const Columns &)>;

  // A chunk is in words of 32 bits or, if an access is scalar, in the one value's bits.
  struct Held {
    normkiln_dtype dtype;
    std::vector<Values> chunks;
  };

  // With `threads_vary`, the launch chooses the shape of a block.
  ChunkedRows(const KernelSpec &spec, bool threads_vary);

  Expr position_of(int chunk) const { return first_position_ + row_threads_ * (chunk * per_access_); }
  Expr column_of(int chunk) const { return column_at(first_position_) + row_threads_ * (chunk * turn_columns()); }
  Expr is_inside(int chunk) const;
  Expr address_of(const Expr &row, int chunk, int element_size) const;

  Expr row_address(const Tensor &tensor) override;
  Values row_addresses(const Tensors &tensors, const Expr &row);
  void before_rows() override;
  void before_row() override;

  Values load_chunk(const Expr &when, const Expr &row, int chunk, normkiln_dtype dtype, const Values &otherwise,
                    ptx::Use use);
  void store_chunk(const Expr &when, const Expr &row, int chunk, normkiln_dtype dtype, const Values &words);
  void prefetch(const Expr &when, const Tensor &input, const Expr &row, int first_chunk = 0);

  void hold(const Tensor &input);
  void hold(const Rounded &element);

  // Asks for the columns now, so that they arrive beside the row. Only a sweep waits for them.
  void hold_columns();

  // All three visit the thread's chunks. `add_up` is given each chunk's columns after its outputs are written.
  void sum_each_vector(const std::vector<Term> &terms, const std::function<void(int chunk, const Values &)> &take);
  void add_terms(const std::vector<Term> &terms, const Values &sums);
  void write_chunks(const Visit &add_up);

  CudaLaunch launch_;
  int per_access_;  // these count columns
  int floats_per_access_;
  int chunks_;
  Expr first_position_;
  int surely_inside_;         // so many chunks, at every width that the kernel takes
  bool loads_ahead_ = false;  // a sweep loads for the next chunk before it stores this one
  std::map<std::string, Held> held_;

 private:
  int turn_columns() const {
    return neighbours_.halves ? per_access_ / 2 : per_access_;
  }  // for each thread, from a chunk to the next
  Expr address_of_group(const Tensor &tensor, const Expr &row, int chunk) const;
  void write_chunk(const Output<Expr> &output, const Expr &row, int chunk, const Columns &columns);

  Values filled_with(const Expr &bits) const;
  Values unpacked(const Values &words, normkiln_dtype dtype) const;
  Values unpacked(const Held &held, int chunk);
  Values packed(const Expr &value, normkiln_dtype dtype, const Columns &columns);
  Values rounded_sum(const Rounded &element, const std::array<Values, 2> &words);

  // Gives the words of each chunk of an element input.
  std::function<Values(int chunk)> reader_of(const Tensor &input, bool is_known_given);
  Values read_column(const Tensor &input, normkiln_dtype dtype, int chunk);
  void sweep(const Values &users, const Visit &visit);
  void sweep_with(const Values &users, normkiln_dtype of_columns, bool has_extras, const Visit &visit);

  bool threads_vary_;
  int sweeps_ = 0;
  std::map<const Tensor *, std::vector<Values>> held_columns_;  // room for f32, of which 16 bits fill the first half
  Expr has_wide_columns_;                                       // if those are held
  std::map<const Tensor *, Expr> rows_of_;                      // the inputs' addresses
};

}  // namespace normkiln::compiler

// The CUDA back end of the formulas. It writes down what one thread does, as the formulas ask for it.
//
// This class shares rows among blocks, and adds up what the threads of a row have summed. How a thread reaches its own
// columns is left to the kinds of kernel. Until then, an element or a column is a variable with its buffer's
// name.
#pragma once

#include "generators/cuda/cuda_tensor.h"

namespace normkiln::compiler {

constexpr int kMostTerms = 3;

class CudaRows : public Rows {
 public:
  // `formulas` runs a generator over this object.
  Halide::Internal::Stmt thread(const std::function<void()> &formulas);

  bool depends_on_gpu() const { return depends_on_gpu_; }  // in more than its first line

  Expr width() const override { return width_; }
  Values sums(const std::string &name, const std::vector<Term> &terms) override;
  Rotated rotate(Fn rotation, const Expr &value) override;
  Expr sum_of_groups(const Term &term, bool of_magnitudes) override;
  Values per_row(const std::string &name, const Values &values) override;
  Values settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                const std::function<Values(const Values &)> &step) override;
  Halide::Func finish() override;

 protected:
  using Columns = std::map<std::string, Values>;  // some columns of each tensor, in the compute type

  // The stored sum of two element inputs, which later sweeps read in their place. In a call without the second, if that
  // is optional and reads as -0, it is the first.
  struct Rounded {
    std::string name;
    Expr value;
    Expr is_computed;
    const Tensor *otherwise;
    std::array<const Tensor *, 2> operands;
  };

  CudaRows(const KernelSpec &spec, Expr row_threads, Expr block_rows);

  virtual void before_rows() {}
  virtual void before_row() {}
  virtual void after_rows() {}
  virtual Expr row_address(const Tensor &tensor) = 0;
  virtual void open(const Tensor & /*input*/) {}
  virtual void open(const Rounded & /*element*/) {}
  virtual Values sum_row(const std::vector<Term> &terms);
  virtual Values sum_own_columns(const std::vector<Term> &terms) = 0;
  virtual void write_own_columns() = 0;

  // In cuda_neighbours.cpp. A thread takes its turn at the columns in the order of their positions. With halves, the
  // accesses to the first half alternate there with those to the second.
  Expr column_at(const Expr &position) const;
  Expr is_in_row(const Expr &position) const;
  Expr group_of(const Expr &column) const { return column / neighbours_.group_size; }
  Expr starts_group(const Expr &column) const { return (column & (neighbours_.group_size - 1)) == 0; }
  // Adds what `users` need from other columns to those of one access. All threads of a warp have to come here.
  void gather_neighbours(const Values &users, Columns &columns);

  // The values of the row that the expressions use, apart from the kernel's arguments.
  Values row_values_in(Values exprs) const;

  void enter_step(const Expr &first_row);

  // Whether the GPU has an instruction for f8. Asking makes the kernel depend on it.
  bool converts_f8() const;
  Expr narrowed(const Expr &value, normkiln_dtype to) const;

  bool uses(const Values &exprs, const std::string &tensor) const;
  std::vector<const Tensor *> used(const Values &exprs, Kind kind) const;
  static Expr is_given(const Tensor &input);
  static Expr at(const Expr &e, const Columns &columns, size_t index);
  static Values parts_of(const std::vector<Term> &terms);
  Values parts_of_outputs() const;
  Values zeroed(const std::string &name, size_t count);  // variables that are set to zero here

  // A value of a dtype from its bits, and the bits that an absent input stands for.
  Expr widened(const Expr &bits, normkiln_dtype dtype) const;
  static Expr bits_if_absent(const Tensor &input, normkiln_dtype dtype);

  // Corrects a column whose default those bits cannot hold.
  Expr or_default(const Tensor &input, normkiln_dtype dtype, const Expr &value) const;

  // For a row that a thread cannot hold. `add` takes `count` steps, of `columns` of the thread's each.
  Values sum_in_segments(const std::vector<Term> &terms, const Expr &count, int columns,
                         const std::function<void(const Expr &step, const Values &sums)> &add);

  // Mark the branch that they are in for scripts/cuda-cost: the usual call skips it, or has to have the extras.
  void mark_as_rare() { program_.run(ptx::comment("// rare")); }
  void mark_as_extra() { program_.run(ptx::comment("// extra")); }

  // Where a part of the partial sums starts, for the `index`th of column_sums_.
  Expr partial_sums(const Expr &part, size_t index) const;

  Neighbours neighbours_;
  int adjacent_;  // the columns of an access, if there are neighbours
  ThreadProgram program_;
  Expr row_threads_, block_rows_;
  Expr summing_threads_;  // those of the leader
  Halide::Type index_;    // of rows and blocks; only the general kernels need 64 bits
  Expr thread_, row_in_block_, block_, blocks_;
  Expr width_, rows_;  // rows count within the group
  Expr group_, group_start_;
  Expr turn_, row_;  // a backward's block takes a step of rows in each turn
  Expr row_exists_;  // a row past the end reads as zeros, of which a formula may make NaN
  std::vector<Rounded> rounded_;

  Expr shared_half_;  // sums alternate between two halves of a shared array, so that one barrier for each is enough

 private:
  // A rotation or a sum over groups, which is a variable of this name until a sweep gathers it.
  struct Gathered {
    std::string name;
    Fn fn;
    Term term;
  };

  Expr gathered(Fn fn, const Term &term);
  std::vector<const Gathered *> gathered_for(Values &exprs) const;
  Expr add_up_group(const Term &term, Values values);

  Expr read(const Tensor &input) override;
  Expr is_in_call(const Tensor &input) const override { return is_given(input); }
  Expr inverse_width() const override { return NORMKILN_CUDA_ARGUMENT(compute_type(), inverse_width); }
  Expr read_scalar(int index) override;
  Expr rounded(const Expr &value) override;
  Expr rounded_to(normkiln_dtype other, const Expr &value) const override;
  void store_for_row(const Tensor &output, const Expr &value) override;

  void add_across_warps(const std::vector<Term> &terms, const Values &sums);
  Expr any_that_runs_along(const Expr &condition);

  bool releases_early_;
  mutable bool depends_on_gpu_ = false;
  ThreadProgram::Array warp_sums_;
  std::vector<Gathered> gathered_;
};

// A row stays in the registers of its threads, or is read again for each sweep: in tiles, or in any layout.
std::unique_ptr<CudaRows> resident_rows(const KernelSpec &spec);
std::unique_ptr<CudaRows> tiled_rows(const KernelSpec &spec);
std::unique_ptr<CudaRows> general_rows(const KernelSpec &spec);

}  // namespace normkiln::compiler

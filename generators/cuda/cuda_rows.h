// The CUDA back end of the formulas. It writes down what one thread does, as the formulas ask for it.
//
// This class shares rows among blocks, and adds up what the threads of a row have summed. How a thread reaches its own
// columns is left to the two kinds of kernel. Until then, an element or a parameter is a variable with its tensor's
// name.
#pragma once

#include "generators/cuda/cuda_tensor.h"

namespace normkiln::compiler {

constexpr const char *kAddend = "addend";
constexpr int kMostTerms = 3;

class CudaRows : public Rows {
 public:
  // `formulas` runs a generator over this object.
  Halide::Internal::Stmt thread(const std::function<void()> &formulas);

  Expr width() const override { return width_; }
  Expr element(const Halide::ImageParam &tensor) override;
  Expr parameter(const Halide::ImageParam &tensor) override;
  Expr statistic(const Halide::ImageParam &tensor) override;
  Expr addend(const Halide::ImageParam &addend) override;
  Expr summed_element(const Halide::ImageParam &tensor, const Halide::ImageParam &addend) override;
  Values averages(const std::string &name, const std::vector<Term> &terms) override;
  Values per_row(const std::string &name, const Values &values) override;
  Values settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                const std::function<Values(const Values &)> &step) override;
  void save(const std::string &output, const Expr &value) override;
  void sum_over_rows(const std::string &output, const Term &term) override;
  Halide::Func write(const Expr &value) override;

 protected:
  using Columns = std::map<std::string, Values>;  // some columns of each tensor, in the compute type

  CudaRows(const KernelSpec &spec, Expr threads_per_row, Expr rows_per_block);

  virtual void before_rows() {}
  virtual void after_rows() {}
  virtual Expr row_address(const std::string &tensor) = 0;
  virtual void open_element(const std::string &tensor) = 0;
  virtual void open_addend() = 0;
  virtual Values sum_row(const std::vector<Term> &terms);
  virtual Values sum_own_columns(const std::vector<Term> &terms) = 0;
  virtual void write_own_columns(const Expr &value) = 0;

  static bool uses(const Values &exprs, const std::string &tensor);
  static Expr at(const Expr &e, const Columns &columns, size_t index);
  static Values parts_of(const std::vector<Term> &terms);
  Values with_column_sums(const Expr &value) const;
  Values zeroed(const std::string &name, size_t count);  // variables that are set to zero here

  // A value of a dtype from its bits, and the bits that an absent parameter or addend stands for.
  static Expr widened(const Expr &bits, normkiln_dtype dtype);
  static Expr bits_if_absent(const std::string &parameter, normkiln_dtype dtype);

  // Where a part of the partial sums starts, for the `index`th of column_sums_.
  Expr partial_sums(const Expr &part, size_t index) const;

  Conditions conditions_;
  ThreadProgram program_;
  Expr threads_per_row_, rows_per_block_;
  Expr thread_, row_in_block_, block_, blocks_;
  Expr width_, rows_;
  Expr turn_, row_;  // a backward's block takes a step of rows in each turn
  Expr row_exists_;  // a row past the end reads as zeros, which adds nothing to a sum over the rows
  std::vector<std::string> elements_, parameters_;
  std::string summed_;  // the element that the addend is added to, if any
  std::vector<std::pair<std::string, Term>> column_sums_;

  Expr shared_half_;  // sums alternate between two halves of a shared array, so that one barrier for each is enough

 private:
  void enter_step(const Expr &first_row);
  void add_across_warps(const Values &sums);
  Expr any_that_runs_along(const Expr &condition) const;

  ThreadProgram::Array warp_sums_;
};

// A row stays in the registers of its threads, or is read again for each sweep, in any layout.
std::unique_ptr<CudaRows> resident_rows(const KernelSpec &spec);
std::unique_ptr<CudaRows> general_rows(const KernelSpec &spec);

}  // namespace normkiln::compiler

// What the formulas are written in. An Expr here stands for a value at any column of any row; a back end decides where
// it is computed, and in which order a row is summed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "Halide.h"
#include "normkiln/normkiln.h"

namespace normkiln::compiler {

using Halide::Expr;
using Values = std::vector<Expr>;

// a * b + c, rounded once. Nothing else is ever fused.
Expr fused(const Expr &a, const Expr &b, const Expr &c);

// What a sum adds: `value`, or `value * factor` with no rounding between the product and the sum.
struct Term {
  Expr value;
  Expr factor = Expr();

  // LLVM drops an addition of -0, which saves an instruction, but a fused product needs its addition.
  Expr empty_sum() const { return Halide::Internal::make_const(value.type(), factor.defined() ? 0.0 : -0.0); }
  Expr added_to(const Expr &sum) const { return factor.defined() ? fused(value, factor, sum) : sum + value; }
};

// Kahan's sum. `excess` is what rounding has added to the total. It stays finite, so that an infinite total stays so.
struct Compensated {
  Expr total, excess;

  Compensated plus(const Expr &value) const {
    const Expr term = value - excess, next = total + term, error = (next - total) - term;
    const Expr zero = Halide::Internal::make_zero(error.type());
    return {next, select(error * zero == zero, error, zero)};
  }
};

class Rows {
 public:
  explicit Rows(normkiln_dtype dtype);
  Rows(const Rows &) = delete;
  Rows &operator=(const Rows &) = delete;
  virtual ~Rows() = default;

  Halide::Type storage_type() const { return storage_; }  // of x; 16-bit dtypes are held as their bits
  Halide::Type compute_type() const { return compute_; }
  virtual Expr width() const = 0;

  // Inputs, in the compute type: one value for each element, each column, or each row.
  virtual Expr element(const Halide::ImageParam &tensor) = 0;
  virtual Expr parameter(const Halide::ImageParam &tensor) = 0;
  virtual Expr statistic(const Halide::ImageParam &tensor) = 0;

  // In a call that has the tensor `addend`: its element; and the sum of two elements, rounded to the storage type,
  // which also goes to the output "sum". In other calls: -0, or nothing in a kernel for those alone; and the element of
  // `tensor`.
  virtual Expr addend(const Halide::ImageParam &addend) = 0;
  virtual Expr summed_element(const Halide::ImageParam &tensor, const Halide::ImageParam &addend) = 0;

  // Each term's average over its row, all in one pass.
  virtual Values averages(const std::string &name, const std::vector<Term> &terms) = 0;

  // The same values, computed once for each row.
  virtual Values per_row(const std::string &name, const Values &values) = 0;

  // Replaces a row's `state` by step(state) while unsettled(state), at most `limit` times.
  virtual Values settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                        const std::function<Values(const Values &)> &step) = 0;

  // Further outputs, by name: a value for each row, and a sum over the rows for each column.
  virtual void save(const std::string &output, const Expr &value) = 0;
  virtual void sum_over_rows(const std::string &output, const Term &term) = 0;

  // The main output, rounded to the storage type. It comes last. It and "sum" may be written over an input.
  virtual Halide::Func write(const Expr &value) = 0;

 private:
  Halide::Type storage_, compute_;
};

// Halide's exceptions do not derive from the standard ones.
template <typename Work>
void with_standard_errors(Work work) {
  try {
    work();
  } catch (const Halide::Error &error) {
    throw std::runtime_error(error.what());
  }
}

}  // namespace normkiln::compiler

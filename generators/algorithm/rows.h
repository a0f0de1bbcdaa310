// What the formulas are written in. An Expr here stands for a value at any column of any row; a back end decides where
// it is computed, and in which order a row is summed.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "Halide.h"
#include "generators/algorithm/routine.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

// a * b + c, rounded once. Nothing else is ever fused. Halide has no such operation, so it is a call of this name.
Expr fused(const Expr &a, const Expr &b, const Expr &c);
constexpr const char *kFusedCall = "normkiln:fused:";

// a + b, with no addition if b is the -0 that an absent tensor reads as.
Expr plus(const Expr &a, const Expr &b);

// The same value, in which each part that is used several times stands once. Walking it then takes linear time.
Expr compact(const Expr &value);

// Kahan's sum. `excess` is what rounding has added to the total.
struct Compensated {
  Expr total, excess;
};

// What a sum adds: `value`, or `value * factor` with no rounding between the product and the sum.
struct Term {
  Expr value;
  Expr factor = Expr();
  bool takes_largest = false;  // then "adding" two values keeps the one whose bits are the larger unsigned number
  Expr addend = Expr();        // of a product, in a sum over the rows

  // LLVM drops an addition of -0, which saves an instruction, but a fused product needs its addition.
  Expr empty_sum() const {
    return Halide::Internal::make_const(value.type(), factor.defined() || takes_largest ? 0.0 : -0.0);
  }
  Term unfused() const { return {value, {}, takes_largest}; }
  Expr added_to(const Expr &sum) const {
    return factor.defined() ? fused(value, factor, addend.defined() ? sum + addend : sum) : joined(sum, value);
  }

  // Of two partial sums. The excess stays finite, so that an infinite total stays so.
  Expr joined(const Expr &a, const Expr &b) const { return takes_largest ? larger_bits(a, b) : a + b; }
  Compensated joined(const Compensated &sum, const Expr &more) const;

  static Expr larger_bits(const Expr &a, const Expr &b);
};

// An operand, as a kernel reaches it.
struct Tensor : Operand {
  int index;  // in the signature
  normkiln_dtype stored_as;
  std::string buffer;  // its name in Halide, which clashes with no other
};

// The buffer of the main output, and the start of those of the other element outputs.
constexpr const char *kOutputBuffer = "out";

class Rows {
 public:
  explicit Rows(const Conditions &kernel);
  Rows(const Rows &) = delete;
  Rows &operator=(const Rows &) = delete;
  virtual ~Rows() = default;

  const Signature &signature() const { return signature_; }
  const std::vector<Tensor> &tensors() const { return tensors_; }
  const Conditions &conditions() const { return conditions_; }
  normkiln_dtype dtype() const { return conditions_.dtype; }
  Halide::Type compute_type() const;
  Target target() const { return conditions_.target; }
  bool has_long_formula() const { return has_long_formula_; }
  virtual Expr width() const = 0;

  // An input of any kind, in the compute type. An absent one reads as its signature says.
  Expr load(const std::string &name);

  // Whether the call has this gradient.
  Expr has(const std::string &gradient) const { return is_in_call(*tensor(gradient)); }

  // The value, rounded to the op's dtype as if it had been written and read again.
  Expr stored(const Expr &value);
  // Likewise for any other dtype.
  virtual Expr rounded_to(normkiln_dtype other, const Expr &value) const;

  // The value as one that each element has, even if it is the same throughout its row.
  virtual Expr spread(const Expr &value) { return value; }

  // Each term's sum or average over its row, all in one pass.
  virtual Values sums(const std::string &name, const std::vector<Term> &terms) = 0;
  Values averages(const std::string &name, const std::vector<Term> &terms);

  // The same element, for a back end that would rather read it back than compute it again in each later sweep.
  virtual Expr keep(const Expr &value) { return value; }

  // Stores an element that its output holds exactly, and gives it as keep() does. No input may be read after it, since
  // a back end may write it in the first sweep.
  virtual Expr store_and_keep(const std::string &name, const Expr &value);

  // Kernels across pixels have none of the next three.
  struct Rotated {
    Expr kept, rotated;
  };
  virtual Rotated rotate(Fn rotation, const Expr &value);

  // The term's sum over each group of columns, or that of its magnitudes. Like a group input, it is a value of groups,
  // which elements can use after from_groups().
  virtual Expr sum_of_groups(const Term &term, bool of_magnitudes);
  virtual Expr from_groups(const Expr &value) { return value; }

  // The same values, computed once for each row.
  virtual Values per_row(const std::string &name, const Values &values) = 0;

  // Replaces a row's `state` by step(state) while unsettled(state), at most `limit` times.
  virtual Values settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                        const std::function<Values(const Values &)> &step) = 0;

  // Outputs: an element, a group's or a row's value, or for each column a sum over the rows. An absent one is not
  // written.
  void store(const std::string &name, const Expr &value);
  void sum_over_rows(const std::string &name, Term term);

  std::vector<Routine> routines;  // that the values call

  // Comes last. One loop writes all element outputs, each of which may lie on an input.
  virtual Halide::Func finish() = 0;

 protected:
  template <typename Value>
  struct Output {
    const Tensor *tensor;
    Value value;
  };

  virtual Expr read(const Tensor &input) = 0;
  virtual Expr is_in_call(const Tensor &input) const = 0;
  virtual Expr as_output(const Expr &value) const { return value; }
  virtual Expr inverse_width() const = 0;
  virtual Expr read_scalar(int index) = 0;
  virtual Expr rounded(const Expr &value) = 0;
  virtual void store_for_row(const Tensor &output, const Expr &value) = 0;
  virtual void store_for_groups(const Tensor &output, const Expr &value) { outputs_.push_back({&output, value}); }

  const Tensor *tensor(const std::string &name) const { return &tensors_.at(signature().index_of(name)); }
  bool is_left_out(const Tensor &tensor) const;

  // Whether the value comes straight from read() or rounded(), so that storing it rounds nothing.
  bool is_stored(const Expr &value) const;

  Conditions conditions_;
  std::vector<const Tensor *> inputs_;  // all but the rows that the formula has loaded
  std::vector<Output<Expr>> outputs_;   // the main one first
  std::vector<Output<Term>> column_sums_;

 private:
  const Signature &signature_;
  bool has_long_formula_;
  std::vector<Tensor> tensors_;
  std::map<std::string, Expr> loaded_;
  Values stored_;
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

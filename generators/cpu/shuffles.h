// Expressions that move values between the lanes of vectors. They are built after Halide has vectorised, because the
// same sums spelt as Funcs run half as fast.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// Names for values that are used more than once.
class Bindings {
 public:
  Expr bind(const Expr &value);
  void bind(const std::string &name, const Expr &value) { lets_.emplace_back(name, value); }
  Halide::Internal::Stmt around(Halide::Internal::Stmt body) const;

 private:
  std::vector<std::pair<std::string, Expr>> lets_;
};

// Lane i of the result is the sum of vectors[i], whose upper half is added to its lower half until one lane is left.
// The number of vectors is a power of two.
Expr sum_lanes(const Values &vectors, const Term &term, Bindings &bindings);

// bf16 bits in column order to f32 in paired order, and back with rounding to nearest even.
Expr widen_words(const Expr &bits, Bindings &bindings);
Expr narrow_to_words(const Expr &value, Bindings &bindings);

// With AVX-512, the latter is a call of this name, on the even columns, the odd ones and the result.
constexpr const char *kRoundedCall = "rounded_to_bf16";

// The same rounding for values that stay f32.
Expr round_to_high_halves(const Expr &value, Bindings &bindings);

// Row i of the result is lane i of each vector. Their number is a power of two, and at most that of their lanes.
Values transposed(Values vectors, const std::function<Expr(const Expr &)> &bind);

// See rotate_lanes().
Expr rotate_each_pair(const Expr &value, bool paired, Bindings &bindings);

Expr evens_then_odds(const Expr &value, Bindings &bindings);
Expr interleave_halves(const Expr &value, Bindings &bindings);

}  // namespace normkiln::compiler

// The functions of op files, in f32 and f64. Halide's own call libm or differ between targets, so these are written
// from fused products and bit operations, which give the same bits everywhere.
#pragma once

#include "generators/algorithm/rows.h"
#include "generators/spec/formula.h"

namespace normkiln::compiler {

constexpr bool divides_slowly(Target target) { return target == Target::kCuda; }  // with a branch and a call for each

// Of a function that takes its arguments element by element. Where division is slow, a sigmoid goes without.
Expr apply(Fn function, const Values &args, bool divides_slowly);

// An unsigned number of the same size that orders as the value does, with every NaN last, held in a float. Both
// directions are free for a value that cannot be negative.
Expr to_order(const Expr &value, bool is_magnitude, Target target);
Expr from_order(const Expr &order, bool is_magnitude);

}  // namespace normkiln::compiler

// Between a dtype as it is stored and the type that it is computed in.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// Dtypes of 8 and 16 bits are held as their bits: Halide's own bf16 cast turns some NaNs into zero.
Halide::Type storage_type_of(normkiln_dtype dtype);

Expr bits_of(const Expr &value);
Expr is_not_a_number(const Expr &value);

// On the bits.
Expr sign_bit(const Expr &value);
Expr negated(const Expr &value);
Expr magnitude(const Expr &value);

// To f32, unless the dtype is f64.
Expr widen(const Expr &stored, normkiln_dtype dtype, bool converts_f16);

// Rounds f32 or f64 once, to nearest even. i8 and f8e4m3 saturate, and e8m0 rounds up.
Expr narrow(const Expr &given, normkiln_dtype dtype, bool converts_f16);

// Narrowed and widened again, in the value's own type.
Expr round_to(const Expr &value, normkiln_dtype dtype, bool converts_f16);

// A value in f32 that rounds to the dtype, if that is a smaller one, as the given f32 or f64 would.
Expr on_the_way_to(normkiln_dtype dtype, const Expr &value);

// Replaces every f32 NaN by one that rounding to bf16 cannot carry out of.
Expr plain_nan(const Expr &value);

}  // namespace normkiln::compiler

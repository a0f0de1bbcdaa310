// Between a dtype as it is stored and the type that it is computed in.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// 16-bit dtypes are held as their bits: Halide's own bf16 cast turns some NaNs into zero.
Halide::Type storage_type_of(normkiln_dtype dtype);

Expr widen(const Expr &stored, normkiln_dtype dtype, bool converts_f16);

// Rounds to nearest even.
Expr narrow(const Expr &value, normkiln_dtype dtype, bool converts_f16);

// Replaces every f32 NaN by one that rounding to bf16 cannot carry out of.
Expr plain_nan(const Expr &value);

}  // namespace normkiln::compiler

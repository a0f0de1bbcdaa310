// Markers say what Halide cannot. They are calls that it vectorises and unrolls without understanding them, until
// lower_markers() gives them their meaning.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// `value`, computed after the `effects`, which are markers below or uses of a Func that has to run first.
Expr after(const Expr &value, const Values &effects);

// Effects on the buffer of the given name. Vectorised, a store writes consecutive elements from its first index on.
// All that one definition stores is computed before any of it is written. Halide refuses compute_with for the
// backward's three outputs, and calling a kernel for each would read x and dy three times.
// With `written`, a streamed store leaves out the blocks within that many leading lanes.
Expr store_at(const std::string &buffer, const Expr &index, const Expr &value, const Expr &written = {});
Expr store_unless_null(const std::string &buffer, const Expr &index, const Expr &value, const Expr &written = {});
Expr prefetch(const std::string &buffer, Halide::Type element, const Expr &index);

// See Staging::make_room().
Expr make_room(const std::string &buffer, Halide::Type element, const Expr &index, int columns);

// The sum of the `lanes` elements of a buffer from `index` on, in the order of sum_lanes(). Paired lanes hold the even
// columns and then the odd ones. Without a read of `any_element` of the buffer, Halide would hoist the sum out of its
// loop.
Expr lane_sum(const std::string &buffer, const Expr &any_element, const Expr &index, int lanes, bool paired,
              bool takes_largest);

// Kept values. `places` has the index of a vector's first lane or, if it is paired, that of each half. A load needs
// something that has the vector's `lanes`, and a use of the `stage` that has stored it.
constexpr const char *kScratchBuffer = "scratch";
Expr store_kept(const Values &places, const Expr &value);
Expr load_kept(Halide::Type type, const Values &places, const Expr &lanes, const Expr &stage);

// Consecutive elements of a buffer that a marker has stored to.
Expr load_stored(const std::string &buffer, Halide::Type type, const Expr &index, const Expr &stage);

// The sum of the `count` kept values that start at the `places`, or of their magnitudes. The upper half of those at a
// place is added to the lower half until one is left, and the places come last.
Expr kept_sum(Halide::Type type, const Values &places, int count, const Term &term, bool of_magnitudes,
              const Expr &stage);

// In a vector of whole pairs, (a, b) becomes (-b, a).
Expr rotate_lanes(const Expr &value, bool paired);

// Vectors of bf16 bits or f32, between column order and paired order. narrow_paired() needs every NaN to be one whose
// low 16 bits are zero.
Expr widen_paired(const Expr &bits);
Expr narrow_paired(const Expr &value);
Expr round_paired(const Expr &value);  // the same as both of those, and so in any order
Expr pair(const Expr &value);
Expr unpair(const Expr &value);

// A Func of this name runs after the code that uses it, and so serves only for its effects.
// It is the start of the name, since Halide adds a number to a name whose hash it has met before.
constexpr const char *kRunsLast = "last_";

// Runs the production of `func` up to `limit` times, each time only if one of the `count` elements of `flags` is
// negative.
struct Repeat {
  std::string func;
  std::string flags;
  Halide::Type flag_type;
  int count;
  int limit;
};

// Also arranges the stores of each element output as Conditions::streams says.
Halide::Internal::Stmt lower_markers(const Halide::Internal::Stmt &body, const std::vector<Repeat> &repeats,
                                     int streams, int vector_bytes);

}  // namespace normkiln::compiler

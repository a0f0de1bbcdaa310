#include "generators/cpu/shuffles.h"

#include <algorithm>

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using namespace Halide;
using namespace Halide::Internal;

namespace {

Expr view_as(Type element, const Expr &e) {
  return Reinterpret::make(element.with_lanes(e.type().bits() * e.type().lanes() / element.bits()), e);
}

Expr half_of(const Expr &vector, int which) {
  const int lanes = vector.type().lanes() / 2;
  return Shuffle::make_slice(vector, which * lanes, 1, lanes);
}

// Partial sums of several vectors, and the vector that each lane came from.
struct Mixed {
  Expr sums;
  std::vector<int> source;
};

// Adds the lanes that are `distance` apart in a and in b, into one vector. Its two shuffles move either whole 128-bit
// blocks or lanes inside a block, which every target does in one instruction.
Mixed merge(const Mixed &a, const Mixed &b, int distance, const Term &term, Bindings &bindings) {
  const int lanes = a.sums.type().lanes(), block_lanes = 16 / a.sums.type().bytes();
  const int span = distance >= block_lanes ? lanes : std::min(lanes, block_lanes);
  std::vector<int> lower, upper, source;
  for (int start = 0; start < lanes; start += span) {
    for (const int side : {0, 1}) {
      for (int lane = start; lane < start + span; lane++) {
        if (lane & distance) continue;
        lower.push_back((side * lanes) + lane);
        upper.push_back((side * lanes) + lane + distance);
        source.push_back((side == 0 ? a : b).source[lane]);
      }
    }
  }
  const Values both = {a.sums, b.sums};
  return {bindings.bind(term.joined(Shuffle::make(both, lower), Shuffle::make(both, upper))), source};
}

}  // namespace

Expr Bindings::bind(const Expr &value) {
  if (value.as<Variable>()) return value;
  bind(unique_name('v'), value);
  return Variable::make(value.type(), lets_.back().first);
}

Stmt Bindings::around(Stmt body) const {
  for (auto let = lets_.rbegin(); let != lets_.rend(); ++let) body = LetStmt::make(let->first, let->second, body);
  return body;
}

Expr sum_lanes(const Values &vectors, const Term &term, Bindings &bindings) {
  const int lanes = vectors[0].type().lanes(), count = static_cast<int>(vectors.size());
  std::vector<Mixed> level;
  level.reserve(count);
  for (int i = 0; i < count; i++) level.push_back({bindings.bind(vectors[i]), std::vector<int>(lanes, i)});
  for (int distance = lanes / 2; distance >= 1; distance /= 2) {
    std::vector<Mixed> next;
    for (size_t i = 0; i < level.size(); i += 2) {
      next.push_back(merge(level[i], level[std::min(i + 1, level.size() - 1)], distance, term, bindings));
    }
    level = next;
  }
  Values pieces;
  std::vector<int> source, order(count);
  for (const Mixed &mixed : level) {
    pieces.push_back(mixed.sums);
    source.insert(source.end(), mixed.source.begin(), mixed.source.end());
  }
  for (int i = 0; i < count; i++) order[i] = static_cast<int>(std::ranges::find(source, i) - source.begin());
  return source.size() == 1 ? pieces[0] : Shuffle::make(pieces, order);
}

Expr widen_words(const Expr &bits, Bindings &bindings) {
  const Expr words = bindings.bind(view_as(UInt(32), bits));
  return Shuffle::make_concat(
      {view_as(Float(32), words << 16), view_as(Float(32), words & make_const(words.type(), 0xffff0000U))});
}

// Adding half a unit rounds ties away from zero. With AVX-512's masks, it is left out where only an even value's tie
// bit can be set. Elsewhere it is added to all: a tie leaves the low bits zero, and then the last bit is cleared.
Expr narrow_to_words(const Expr &value, Bindings &bindings) {
  const Expr both = bindings.bind(value);
  const int lanes = value.type().lanes();
  const bool has_masks = lanes == 32;
  const auto rounded = [&](int half) {
    const Expr bits = bindings.bind(view_as(UInt(32), half_of(both, half)));
    return bindings.bind(has_masks ? select((bits & 0x17fff) != 0, bits + 0x8000, bits) : bits + 0x8000);
  };
  const Expr even = rounded(0), odd = rounded(1);
  const auto alternate = [&](const Expr &a, int half_of_a, const Expr &b, int half_of_b) {
    std::vector<int> indices;
    for (int i = 0; i < lanes; i += 2) indices.insert(indices.end(), {i + half_of_a, lanes + i + half_of_b});
    return Shuffle::make({view_as(UInt(16), a), view_as(UInt(16), b)}, indices);
  };
  // NEON's 8 lanes have one instruction for each of these. Wider vectors do best with a shift and a blend.
  Expr high = lanes == 8 ? alternate(even, 1, odd, 1) : alternate(even >> 16, 0, odd, 1);
  if (has_masks)
    return Call::make(high.type(), kRoundedCall, {half_of(both, 0), half_of(both, 1), high}, Call::PureExtern);
  const Expr low = lanes == 8 ? alternate(even, 0, odd, 0) : alternate(even, 0, odd << 16, 1);
  return high & saturating_add(low, make_const(low.type(), 0xfffe));
}

Expr round_to_high_halves(const Expr &value, Bindings &bindings) {
  const Expr bits = bindings.bind(view_as(UInt(32), value));
  const bool has_masks = value.type().lanes() == 32;
  const Expr raised =
      has_masks ? select((bits & 0x17fff) != 0, bits + 0x8000, bits) : bits + 0x7fff + ((bits >> 16) & 1);
  return view_as(Float(32), raised & make_const(bits.type(), 0xffff0000U));
}

Values transposed(Values vectors, const std::function<Expr(const Expr &)> &bind) {
  const int count = static_cast<int>(vectors.size()), lanes = vectors[0].type().lanes();
  for (int round = 1; round < count; round *= 2) {
    Values next;
    for (int i = 0; i < count; i++) {
      std::vector<int> zipped(lanes);
      for (int lane = 0; lane < lanes; lane++) zipped[lane] = (lane % 2 * lanes) + (i % 2 * lanes / 2) + (lane / 2);
      next.push_back(bind(Shuffle::make({vectors[i / 2], vectors[(i + count) / 2]}, zipped)));
    }
    vectors = next;
  }
  Values rows;
  for (int i = 0; i < count * lanes; i += count)
    rows.push_back(Shuffle::make_slice(vectors[i / lanes], i % lanes, 1, count));
  return rows;
}

Expr rotate_each_pair(const Expr &value, bool paired, Bindings &bindings) {
  const Expr all = bindings.bind(value);
  if (paired) return Shuffle::make_concat({negated(half_of(all, 1)), half_of(all, 0)});
  const int lanes = value.type().lanes();
  std::vector<int> sources(lanes);
  for (int lane = 0; lane < lanes; lane++) sources[lane] = (lane ^ 1) + (lane % 2 * lanes);
  return Shuffle::make({negated(all), all}, sources);
}

Expr evens_then_odds(const Expr &value, Bindings &bindings) {
  const Expr all = bindings.bind(value);
  const int half = value.type().lanes() / 2;
  return Shuffle::make_concat({Shuffle::make_slice(all, 0, 2, half), Shuffle::make_slice(all, 1, 2, half)});
}

Expr interleave_halves(const Expr &value, Bindings &bindings) {
  const Expr all = bindings.bind(value);
  if (all.type().bits() != 8) return Shuffle::make_interleave({half_of(all, 0), half_of(all, 1)});
  // Bytes come from the lanes of floats, where a shift joins them, and one narrowing then serves both.
  const auto in_words = [&](int half) { return cast(UInt(32, all.type().lanes() / 2), half_of(all, half)); };
  return view_as(UInt(8), cast(UInt(16, all.type().lanes() / 2), in_words(0) | (in_words(1) << 8)));
}

}  // namespace normkiln::compiler

#include "generators/cpu/support_kernels.h"

#include "generators/algorithm/conversions.h"
#include "generators/cpu/cpu_base.h"
#include "generators/ir/thread_program.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

// out = convert(x), element by element.
Pipeline elementwise(normkiln_dtype from, int lanes, TailStrategy tail, const std::function<Expr(Expr)> &convert) {
  ImageParam x(storage_type_of(from), 1, "x");
  const Var column("column");
  Func out("out");
  out(column) = convert(x(column));
  out.vectorize(column, lanes, tail);
  x.dim(0).set_min(0);
  out.output_buffer().dim(0).set_bounds(0, Param<int>("width"));
  return out;
}

Pipeline add_to_totals(int lanes) {
  ImageParam x(Float(32), 1, "x");
  const Var column("column");
  Func out("out");
  out(column) = undef<double>();
  out(column) += cast<double>(x(column));
  out.update().vectorize(column, lanes, TailStrategy::RoundUp);
  x.dim(0).set_min(0);
  out.output_buffer().dim(0).set_bounds(0, Param<int>("width") / lanes * lanes);
  return out;
}

// Interleaves the lower or the upper halves of each block of a and b.
Expr zipped_in_blocks(const Expr &a, const Expr &b, int block, int half) {
  const int lanes = a.type().lanes();
  std::vector<int> indices(lanes);
  for (int i = 0; i < lanes; i++)
    indices[i] = (i % 2 * lanes) + (i / block * block) + (half * block / 2) + (i % block / 2);
  return Internal::Shuffle::make({a, b}, indices);
}

}  // namespace

// A vector is loaded in blocks of 16 bytes from several rows, so that no shuffle has to leave a block. The last tile in
// each direction overlaps the one before.
Internal::Stmt transposition(Type element, const TargetRow &target) {
  const int block = 16 / element.bytes(), lanes = target.vector_bytes / element.bytes();
  const auto number = [](const std::string &name) { return Internal::Variable::make(Int(32), name); };
  const auto part = [&](const std::string &buffer, const Expr &row, const Expr &column, int count) {
    const Expr first = (cast<int64_t>(row) * cast<int64_t>(number(stride_name(buffer)))) + cast<int64_t>(column);
    return Internal::Load::make(element.with_lanes(count), buffer, Internal::Ramp::make(first, Expr(int64_t{1}), count),
                                {}, {}, Internal::const_true(count), {});
  };
  ThreadProgram program;
  const auto tiles = [&](const std::string &size, int tile, const std::function<void(const Expr &)> &body) {
    program.loop("tile", (number(size) + (tile - 1)) / tile, [&](const Expr &index) {
      body(program.let("first", min(cast<int32_t>(index) * tile, number(size) - tile)));
    });
  };
  tiles("rows", lanes, [&](const Expr &row) {
    tiles("width", block, [&](const Expr &column) {
      Values vectors(block);
      for (int i = 0; i < block; i++) {
        Values parts;
        for (int r = i; r < lanes; r += block) parts.push_back(part("x", row + r, column, block));
        vectors[i] = Internal::Shuffle::make_concat(parts);
      }
      for (int round = 1; round < block; round *= 2) {
        const Values last = program.let("vector", vectors);
        for (int i = 0; i < block; i++) vectors[i] = zipped_in_blocks(last[i / 2], last[(i + block) / 2], block, i % 2);
      }
      for (int i = 0; i < block; i++) program.set(part(kOutputBuffer, column + i, row, lanes), vectors[i]);
    });
  });
  return program.finish();
}

Pipeline support_pipeline(Support kind, const TargetRow &target) {
  const int lanes = target.vector_bytes / 4;
  const auto plain = [&](normkiln_dtype from, normkiln_dtype to) {
    return elementwise(from, lanes, TailStrategy::GuardWithIf, [&](const Expr &x) {
      return narrow(widen(x, from, target.converts_f16), to, target.converts_f16);
    });
  };
  const auto paired = [&](normkiln_dtype from, const std::function<Expr(Expr)> &convert) {
    return elementwise(from, 2 * lanes, TailStrategy::RoundUp, convert);
  };
  switch (kind) {
    case Support::kF16ToF32:
      return plain(NORMKILN_F16, NORMKILN_F32);
    case Support::kF32ToF16:
      return plain(NORMKILN_F32, NORMKILN_F16);
    case Support::kBf16ToF32:
      return plain(NORMKILN_BF16, NORMKILN_F32);
    case Support::kF32ToBf16:
      return plain(NORMKILN_F32, NORMKILN_BF16);
    case Support::kBf16ToPaired:
      return paired(NORMKILN_BF16, widen_paired);
    case Support::kF32ToPaired:
      return paired(NORMKILN_F32, [](const Expr &x) { return pair(plain_nan(x)); });
    case Support::kPairedToBf16:
      return paired(NORMKILN_F32, [](const Expr &x) { return narrow_paired(plain_nan(x)); });
    case Support::kPairedToF32:
      return paired(NORMKILN_F32, unpair);
    default:
      return add_to_totals(lanes);
  }
}

}  // namespace normkiln::compiler

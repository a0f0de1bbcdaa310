#include "generators/cpu/support_kernels.h"

#include "generators/algorithm/conversions.h"
#include "generators/cpu/markers.h"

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

}  // namespace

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

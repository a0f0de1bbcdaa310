// The part of CudaRows that reaches other columns. A column's neighbours lie in its own access or in its warp, so a
// thread loads only the columns that it stores, and gets the others by shuffles.
#include <ranges>

#include "generators/algorithm/conversions.h"
#include "generators/cuda/cuda_rows.h"

namespace normkiln::compiler {

using namespace Halide;

Expr CudaRows::column_at(const Expr &position) const {
  if (!neighbours_.halves) return position;
  return position / (2 * adjacent_) * adjacent_ + (position & (adjacent_ - 1)) +
         (position / adjacent_ & 1) * (width_ / 2);
}

Expr CudaRows::is_in_row(const Expr &position) const {
  if (!neighbours_.halves) return position < width_;
  return position / (2 * adjacent_) * adjacent_ + (position & (adjacent_ - 1)) < width_ / 2;
}

Expr CudaRows::gathered(Fn fn, const Term &term) {
  gathered_.push_back(
      {"gathered" + std::to_string(gathered_.size()), fn, {compact(term.value), {}, term.takes_largest}});
  return Internal::Variable::make(compute_type(), gathered_.back().name);
}

Rows::Rotated CudaRows::rotate(Fn rotation, const Expr &value) { return {value, gathered(rotation, {value})}; }

Expr CudaRows::sum_of_groups(const Term &term, bool of_magnitudes) {
  return gathered(Fn::kGroupSum, {of_magnitudes ? magnitude(term.value) : term.value, {}, term.takes_largest});
}

// Gives those that the expressions need, in their order, and adds their arguments to the expressions.
std::vector<const CudaRows::Gathered *> CudaRows::gathered_for(Values &exprs) const {
  std::vector<const Gathered *> needed;
  for (const Gathered &each : gathered_ | std::views::reverse) {
    if (std::ranges::none_of(exprs, [&](const Expr &e) { return Internal::expr_uses_var(e, each.name); })) continue;
    needed.insert(needed.begin(), &each);
    exprs.push_back(each.term.value);
  }
  return needed;
}

// Adjacent values are added first, then adjacent sums of those, and so on. Only a group that is the whole row reaches
// into both halves.
Expr CudaRows::add_up_group(const Term &term, Values values) {
  for (int step = 1; step < adjacent_; step *= 2) {
    for (int i = 0; i < adjacent_; i += 2 * step)
      values[i] = program_.let("sum", term.joined(values[i], values[i + step]));
  }
  Expr sum = values[0];
  for (int apart = 1, threads = neighbours_.group_size / adjacent_; apart < threads; apart *= 2) {
    Expr mask = neighbours_.halves ? 2 * apart : apart;
    if (neighbours_.halves && 2 * apart == threads) mask = select(width_ == neighbours_.group_size, 1, mask);
    sum = program_.let("sum", term.joined(sum, program_.let("more", ptx::exchange(sum, mask))));
  }
  return sum;
}

void CudaRows::gather_neighbours(const Values &users, Columns &columns) {
  Values exprs = users;
  for (const Gathered *each : gathered_for(exprs)) {
    Values own, result;
    for (int lane = 0; lane < adjacent_; lane++)
      own.push_back(program_.let("own", at(each->term.value, columns, lane)));
    if (each->fn == Fn::kGroupSum) result.assign(adjacent_, add_up_group(each->term, own));
    for (int lane = 0; lane < adjacent_ && each->fn == Fn::kRotatePairs; lane++)
      result.push_back(lane % 2 == 0 ? negated(own[lane + 1]) : own[lane - 1]);
    for (int lane = 0; lane < adjacent_ && each->fn == Fn::kRotateHalf; lane++) {
      const Expr sign = select((thread_ & 1) == 0, sign_bit(own[lane]), Internal::make_zero(bits_of(own[lane]).type()));
      result.push_back(
          program_.let("partner", reinterpret(compute_type(), bits_of(ptx::exchange(own[lane], 1)) ^ sign)));
    }
    columns[each->name] = result;
  }
}

}  // namespace normkiln::compiler

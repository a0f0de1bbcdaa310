// The part of CpuRows that reaches other columns. A sweep keeps a row of values in scratch memory, and later ones read
// that at any place. So nothing is computed twice, and an output may still lie on an input.
#include "generators/cpu/cpu_rows.h"

namespace normkiln::compiler {

using namespace Halide;

// ---- Places ----

CpuRows::Kept CpuRows::reserve(int rows) {
  if (scratch_used_ + rows > conditions_.scratch_rows)
    throw std::logic_error("a kernel keeps more rows than its table says");
  return {std::exchange(scratch_used_, scratch_used_ + rows), rows};
}

Expr CpuRows::start_of(const Kept &kept) const {
  const Expr slots = (width_ + (kLargestGroup - 1)) / kLargestGroup * kLargestGroup;
  return cast<int64_t>(in_step_ * kept.rows + kept.first * conditions_.step) * cast<int64_t>(slots);
}

Values CpuRows::places_in(const Kept &kept, const Expr &column) const {
  if (!paired_) return {start_of(kept) + cast<int64_t>(column)};
  const Expr odd = (width_ + (kLargestGroup - 1)) / kLargestGroup * (kLargestGroup / 2 * kept.rows);
  const auto place = [&](const Expr &at) { return start_of(kept) + cast<int64_t>(at % 2 * odd + at / 2); };
  return {place(column), place(column + 1)};
}

Expr CpuRows::load_from(const Kept &kept, const Expr &offset) const {
  return load_kept(compute_type(), places_in(kept, piece_start() + offset), place_, kept.stage);
}

// ---- Stages, which give a use of themselves ----

Expr CpuRows::for_each_column(const Values &effects) {
  Func stage("keeps");
  const std::vector<Var> at = {lane_, piece_index_, in_step_, step_};
  stage(at) = 0;
  stage.compute_at(level_).hoist_storage_root();
  stage.bound(lane_, 0, piece_).bound(piece_index_, 0, group_ / piece_).bound(in_step_, 0, conditions_.step);
  vectorize_group(stage);

  const Expr all = compact(after(0, effects));
  const RDom group(0, whole_groups(), "kept_group");
  stage(at) = after(in_group(all, group), prefetches_while_summing(group));
  vectorize_group(stage.update(0).reorder(lane_, piece_index_, group, in_step_));
  if (may_be_ragged()) {
    const RDom ragged = once_if_ragged();
    stage(at) = after(in_tail(all), {ragged.x});
    vectorize_group(stage.update(1).reorder(lane_, piece_index_, ragged, in_step_));
  }
  sweeps_++;
  return stage(0, 0, in_step_, step_);
}

Expr CpuRows::for_each_group(const Expr &effect) {
  Func stage("groups");
  stage(in_step_, step_) = 0;
  const RDom group(0, width_ / signature().neighbours.group_size, "own_group");
  stage(in_step_, step_) = Internal::substitute(of_op_.name(), group.x, effect);
  stage.compute_at(level_).hoist_storage_root().bound(in_step_, 0, conditions_.step);
  return stage(in_step_, step_);
}

// ---- Elements ----

const CpuRows::Kept &CpuRows::kept_row(const Expr &value) {
  for (const Kept &kept : kept_rows_) {
    if (kept.value.same_as(value)) return kept;
  }
  Kept &kept = kept_rows_.emplace_back(reserve(1));
  kept.stage = for_each_column({store_kept(places_in(kept, piece_start()), value)});
  kept.value = load_from(kept, 0);
  return kept;
}

Expr CpuRows::keep(const Expr &value) { return phase_ ? value : kept_row(value).value; }

// A row that is kept as -v and then v has rotate_half(v) in its middle.
Rows::Rotated CpuRows::rotate(Fn rotation, const Expr &value) {
  if (rotation == Fn::kRotatePairs && piece_ > 1) return {value, rotate_lanes(value, paired_)};
  if (rotation == Fn::kRotatePairs) {
    const Kept &kept = kept_row(value);
    const Expr partner = load_from(kept, 1 - start_ % 2 * 2);
    return {kept.value, select(start_ % 2 == 0, negated(partner), partner)};
  }
  Kept twice = reserve(2);
  twice.stage = for_each_column({store_kept(places_in(twice, piece_start()), negated(value)),
                                 store_kept(places_in(twice, piece_start() + width_), value)});
  return {load_from(twice, width_), load_from(twice, width_ / 2)};
}

// ---- Groups ----

CpuRows::Kept CpuRows::kept_groups(const Expr &value) {
  Kept kept = reserve(1);
  const Values place = {start_of(kept) + cast<int64_t>(of_op_)};
  kept.stage = for_each_group(store_kept(place, value));
  kept.value = load_kept(compute_type(), place, 0, kept.stage);
  return kept;
}

Expr CpuRows::sum_of_groups(const Term &term, bool of_magnitudes) {
  const Kept &row = kept_row(term.value);
  const int size = signature().neighbours.group_size;
  return kept_groups(kept_sum(compute_type(), places_in(row, of_op_ * size), size, term, of_magnitudes, row.stage))
      .value;
}

// A piece lies in one group, or if it is wider, in two.
Expr CpuRows::from_groups(const Expr &value) {
  const Kept kept = kept_groups(paired_ ? plain_nan(value) : value);
  const int size = signature().neighbours.group_size;
  const auto of_group = [&](int next) {
    return load_kept(compute_type(), {start_of(kept) + cast<int64_t>(piece_start() / size + next)}, 0, kept.stage);
  };
  return piece_ <= size ? of_group(0) : select(pair(lane_) < size, of_group(0), of_group(1));
}

void CpuRows::store_for_groups(const Tensor &output, const Expr &value) {
  const Expr bits = compact(narrow(value, output.stored_as, target_.converts_f16));
  saves_.push_back(for_each_group(store_unless_null(output.buffer, index_in(output, of_op_, 0), bits)));
}

}  // namespace normkiln::compiler

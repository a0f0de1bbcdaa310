// The part of CpuRows that keeps values between sweeps, and so reaches other columns. A sweep stores a row of values,
// and later ones read that at any place. So nothing is computed twice, and an output may still lie on an input.
#include <ranges>

#include "generators/cpu/cpu_rows.h"
#include "generators/spec/kept_rows.h"

namespace normkiln::compiler {

using namespace Halide;

// ---- Places ----

CpuRows::Kept CpuRows::reserve(int rows) {
  if ((scratch_used_ + rows) * (schedule_.sums_ahead ? 2 : 1) > conditions_.scratch_rows)
    throw std::logic_error("a kernel keeps more rows than its table says");
  return {std::exchange(scratch_used_, scratch_used_ + rows), rows};
}

Expr CpuRows::start_of(const Kept &kept) const {
  const Expr slots = (width_ + (kLargestGroup - 1)) / kLargestGroup * kLargestGroup;
  const Expr first = kept.first + (schedule_.sums_ahead ? step_ % 2 * (conditions_.scratch_rows / 2) : 0);
  return cast<int64_t>(in_step_ * kept.rows + first * conditions_.step) * cast<int64_t>(slots);
}

Values CpuRows::places_in(const Kept &kept, const Expr &column) const {
  if (!paired_) return {start_of(kept) + cast<int64_t>(column)};
  const Expr odd = (width_ + (kLargestGroup - 1)) / kLargestGroup * (kLargestGroup / 2 * kept.rows);
  const auto place = [&](const Expr &at) { return start_of(kept) + cast<int64_t>(at % 2 * odd + at / 2); };
  return {place(column), place(column + 1)};
}

Expr CpuRows::index_in_kept_output() const {
  return cast<int64_t>(row()) * cast<int64_t>(kept_output_stride_) + cast<int64_t>(column_);
}

Expr CpuRows::load_from(const Kept &kept, const Expr &offset) const {
  return load_kept(compute_type(), places_in(kept, piece_start() + offset), place_,
                   kept.stage.defined() ? kept.stage : 0);
}

// ---- Stages, which give a use of themselves ----

Expr CpuRows::for_each_column(const Filled &filled, const Values &effects) {
  Func stage("keeps");
  const std::vector<Var> at = {lane_, piece_index_, in_step_, step_};
  stage(at) = 0;
  stage.compute_at(level_).hoist_storage_root();
  stage.bound(lane_, 0, piece_).bound(piece_index_, 0, group_ / piece_).bound(in_step_, 0, conditions_.step);
  vectorize_group(stage);

  const auto all = [&](bool is_tail) { return compact(after(after(0, effects), stores_into(filled, is_tail))); };
  const RDom group(0, whole_groups(), "kept_group");
  stage(at) = after(in_group(all(false), group), prefetches_while_summing(group));
  vectorize_group(stage.update(0).reorder(lane_, piece_index_, group, in_step_));
  if (may_be_ragged()) {
    const RDom ragged = once_if_ragged();
    stage(at) = after(in_tail(all(true)), {ragged.x});
    vectorize_group(stage.update(1).reorder(lane_, piece_index_, ragged, in_step_));
  }
  sweeps_++;
  for (Deferred *deferred : filled) deferred->kept.stage = stage(0, 0, in_step_, step_);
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

CpuRows::Deferred &CpuRows::defer(const Expr &value, const Kept &kept) {
  const Expr variable = Internal::Variable::make(compute_type(), "deferred" + std::to_string(deferred_.size()));
  return deferred_.emplace_back(Deferred{variable, compact(value), kept});
}

Expr CpuRows::keep(const Expr &value) {
  const auto is_it = [&](const Deferred &other) { return other.output == nullptr && other.variable.same_as(value); };
  return phase_ || std::ranges::any_of(deferred_, is_it) ? value : defer(value, reserve(1)).variable;
}

Expr CpuRows::store_and_keep(const std::string &name, const Expr &value) {
  const Tensor &output = *tensor(name);
  if (is_left_out(output) || !reads_outputs_back(conditions_)) return Rows::store_and_keep(name, value);
  Deferred &deferred = defer(value, {});
  deferred.output = &output;
  deferred.bits = compact(narrowed(value, output.stored_as));
  return deferred.variable;
}

Internal::Stmt CpuRows::with_place_to_keep(const Internal::Stmt &kernel) const {
  const auto found = std::ranges::find_if(deferred_, &Deferred::output);
  if (found == deferred_.end()) return kernel;
  const Tensor &own = *found->output, &main = tensors().back();
  const auto address = [](const Tensor &t) {
    return reinterpret<uint64_t>(Internal::Variable::make(Handle(), t.buffer));
  };
  const Expr is_absent = own.optional ? address(own) == 0 : Internal::const_false();
  return Internal::LetStmt::make(
      kKeptOutput, reinterpret(Handle(), select(is_absent, address(main), address(own))),
      Internal::LetStmt::make(kept_output_stride_.name(), select(is_absent, stride_of(main), stride_of(own)), kernel));
}

// The bits that an output holds.
Expr CpuRows::read_back(const Deferred &deferred) {
  return load_stored(kKeptOutput, deferred.bits.type(), index_in_kept_output(),
                     deferred.kept.stage.defined() ? deferred.kept.stage : 0);
}

// The value, for a sweep that computes what no earlier one has stored. Those are added to `filled`.
Expr CpuRows::resolved(const Expr &value, Filled &filled) {
  Expr result = value;
  for (Deferred &deferred : deferred_ | std::views::reverse) {
    const std::string &name = deferred.variable.as<Internal::Variable>()->name;
    if (!result.defined()) break;
    result = compact(result);
    if (!Internal::expr_uses_var(result, name)) continue;
    Expr own = deferred.source;
    if (deferred.kept.stage.defined()) {
      own = deferred.output != nullptr ? widened(read_back(deferred), deferred.output->stored_as)
                                       : load_from(deferred.kept, 0);
    } else if (std::ranges::count(filled, &deferred) == 0) {
      filled.push_back(&deferred);
    }
    result = Internal::substitute(name, own, result);
  }
  return result;
}

// Likewise, after a sweep of their own for those.
Expr CpuRows::resolved(const Expr &value) {
  Filled filled;
  Expr result = resolved(value, filled);
  if (filled.empty()) return result;
  for_each_column(filled);
  return resolved(value);
}

// In a call in place, the columns that the tail shares no longer hold the inputs, so they keep what they have.
Values CpuRows::stores_into(const Filled &filled, bool is_tail) {
  Values stores;
  Filled known = filled;
  for (const Deferred *deferred : filled) {
    if (deferred->output != nullptr) {
      const Expr bits = resolved(deferred->bits, known);
      stores.push_back(store_at(kKeptOutput, index_in_kept_output(),
                                is_tail ? select(is_new_in_tail(lane_), bits, read_back(*deferred)) : bits));
    } else {
      const Expr value = resolved(deferred->source, known), is_new = is_new_in_tail(paired_ ? pair(lane_) : lane_);
      const bool may_be_spoilt = is_tail && std::ranges::any_of(filled, &Deferred::output);
      stores.push_back(store_kept(places_in(deferred->kept, piece_start()),
                                  may_be_spoilt ? select(is_new, value, load_from(deferred->kept, 0)) : value));
    }
  }
  return stores;
}

const CpuRows::Kept &CpuRows::kept_row(const Expr &value) {
  const Expr variable = keep(value);
  resolved(variable);
  Kept &kept = std::ranges::find_if(deferred_, [&](const Deferred &d) { return d.variable.same_as(variable); })->kept;
  kept.value = variable;
  return kept;
}

// A row that is kept as -v and then v has rotate_half(v) in its middle.
Rows::Rotated CpuRows::rotate(Fn rotation, const Expr &value) {
  if (rotation == Fn::kRotatePairs && piece_ > 1) return {value, rotate_lanes(value, paired_)};
  if (rotation == Fn::kRotatePairs) {
    const Kept &kept = kept_row(value);
    const Expr partner = load_from(kept, 1 - start_ % 2 * 2);
    return {kept.value, select(start_ % 2 == 0, negated(partner), partner)};
  }
  Kept twice = reserve(2);
  const Expr known = resolved(value);
  twice.stage = for_each_column({}, {store_kept(places_in(twice, piece_start()), negated(known)),
                                     store_kept(places_in(twice, piece_start() + width_), known)});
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

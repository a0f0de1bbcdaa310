#include "generators/cpu/cpu_rows.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_const;
using Internal::make_zero;
using Internal::substitute;

namespace {

Values values_of(const FuncRef &f) { return f.size() == 1 ? Values{f} : Tuple(f).as_vector(); }

// The name that Halide gives the buffer of one value of a Func.
std::string buffer_of(const Func &f, size_t value) {
  return f.outputs() == 1 ? f.name() : f.name() + "." + std::to_string(value);
}

}  // namespace

CpuRows::CpuRows(const KernelSpec &spec, std::optional<Phase> phase)
    : CpuBase(spec, /*pairs=*/true),
      phase_(phase),
      piece_(std::min(group_, lanes_ * (paired_ ? 2 : 1))),
      vector_rows_(std::min<int>(conditions_.step, lanes_)),
      out_(phase == Phase::kMeasure ? kKeptBuffer : kOutputBuffer),
      level_(out_, step_) {
  for (const Tensor &tensor : tensors()) strides_.emplace_back(stride_name(tensor.buffer));
  if (phase != Phase::kWrite) return;
  kept_input_ = ImageParam(compute_type(), 2, kKeptBuffer);
  kept_input_.dim(0).set_min(0);
  kept_input_.dim(1).set_min(0).set_stride(kept_stride_);
}

// ---- Coordinates ----

Expr CpuRows::row() const { return step_ * conditions_.step + in_step_; }
Expr CpuRows::offset_in_group() const { return piece_index_ * piece_ + lane_; }
Expr CpuRows::whole_groups() const { return width_ / group_; }

bool CpuRows::may_be_ragged() const {
  return group_ > 1 && (conditions_.width.min != conditions_.width.max || conditions_.width.min % group_ != 0);
}

// Runs an update once for each piece of the tail that has a new column.
RDom CpuRows::once_if_ragged() const {
  RDom once(0, min(width_ % group_, 1), "ragged");
  once.where(is_new_in_tail(piece_ - 1));
  return once;
}

Expr CpuRows::in_group(const Expr &e, const Expr &group) const {
  const Expr column = group * group_ + offset_in_group();
  return substitute({{column_.name(), column},
                     {slot_.name(), column},
                     {start_.name(), group * group_},
                     {place_.name(), offset_in_group()}},
                    e);
}

Expr CpuRows::in_tail(const Expr &e) const {
  return substitute({{column_.name(), width_ - group_ + offset_in_group()},
                     {slot_.name(), whole_groups() * group_ + offset_in_group()},
                     {start_.name(), width_ - group_},
                     {place_.name(), offset_in_group()}},
                    e);
}

Expr CpuRows::is_new_in_tail(const Expr &lane) const {
  return piece_index_ * piece_ + lane >= group_ - width_ % group_;
}

Expr CpuRows::index_in(const Tensor &tensor, const Expr &column, const Expr &rows_ahead) const {
  return cast<int64_t>(row() + rows_ahead) * cast<int64_t>(stride_of(tensor)) + cast<int64_t>(column);
}

Expr CpuRows::stride_of_rows(const Tensor &column) const {
  if (!column.broadcasts || !steps_through_columns(conditions_)) return 0;
  return select(stride_of(column) == kSharedColumn, 0, stride_of(column));
}

// ---- Inputs ----

Expr CpuRows::read(const Tensor &input) {
  const bool is_in_place = input.kind == Kind::kColumn && conditions_.reads_in_place != 0;
  ImageParam buffer(storage_type_of(is_in_place ? dtype() : input.stored_as), input.kind == Kind::kRow ? 1 : 2,
                    input.buffer);
  buffer.dim(0).set_min(0);
  if (input.kind == Kind::kRow)
    return paired_ || phase_ ? per_row("saved_" + input.buffer, {buffer(row())})[0] : buffer(row());
  buffer.dim(1).set_min(0).set_stride(input.kind == Kind::kColumn ? stride_of_rows(input) : stride_of(input));
  if (is_in_place) return widened(buffer(start_ * min(stride_of(input), kSharedColumn) + place_, row()), dtype());
  if (input.kind == Kind::kColumn) return buffer(paired_ ? slot_ : column_, row());
  if (input.kind == Kind::kElement) return widened(buffer(column_, row()), input.stored_as);
  return cast(compute_type(), widen(buffer(of_op_, row()), input.stored_as, target_.converts_f16));
}

// ---- Prefetching ----

// In rows.
Expr CpuRows::prefetch_distance() const {
  return schedule_.prefetch_bytes == 0
             ? schedule_.prefetch_rows
             : max(schedule_.prefetch_bytes / size_of(dtype()) / width_, schedule_.prefetch_rows);
}

void CpuRows::prefetch_group(Values &effects, const Tensor &tensor, const Expr &column, int columns,
                             const Expr &rows_ahead) const {
  for (int offset = 0; offset < columns; offset += kCacheLine / size_of(tensor.stored_as)) {
    const Expr fetch =
        prefetch(tensor.buffer, storage_type_of(tensor.stored_as), index_in(tensor, column + offset, rows_ahead));
    effects.push_back(select(piece_index_ == 0, fetch, 0));
  }
}

// The first part of a later row is fetched while summing and the rest while writing, so that memory never idles.
Values CpuRows::prefetches_while_summing(const Expr &group) const {
  Values effects;
  if (sweeps_ > 0) return effects;
  const int early = schedule_.prefetch_early * group_ / kLargestGroup;
  for (const Tensor *input : element_inputs())
    prefetch_group(effects, *input, group * early, early, prefetch_distance());
  for (const Tensor *output : outputs_to_prefetch()) {
    if (schedule_.prefetch_output)
      prefetch_group(effects, *output, group * group_, group_, prefetch_distance() - schedule_.prefetch_rows);
  }
  return effects;
}

Values CpuRows::prefetches_while_writing(const Expr &group) const {
  Values effects;
  if (schedule_.prefetch == Prefetch::kNone) return effects;
  const int early = sweeps_ == 0 ? 0 : schedule_.prefetch_early * group_ / kLargestGroup, late = group_ - early;
  const Expr ahead = prefetch_distance() + (schedule_.sums_ahead ? conditions_.step : 0);
  for (const Tensor *input : element_inputs()) {
    for (int row = 0; row < schedule_.write_rows; row++)
      prefetch_group(effects, *input, whole_groups() * early + group * late, late, ahead + row);
  }
  // The first row fetches for all that share its loop. Between rows, a prefetch would make each store its partial sums.
  for (Expr &effect : effects) effect = select(in_step_ % schedule_.write_rows == 0, effect, 0);
  return effects;
}

// ---- Loops ----

void CpuRows::vectorize_rows(Stage stage) const {
  if (vector_rows_ > 1) stage.vectorize(in_step_, vector_rows_);
  stage.unroll(in_step_);
}

void CpuRows::vectorize_group(Stage stage) const {
  if (piece_ > 1) stage.vectorize(lane_);
  stage.unroll(piece_index_).never_partition_all();
}

void CpuRows::unroll_groups(Stage stage, const VarOrRVar &group) const {
  if (schedule_.unroll == 1) return;
  const int64_t most = conditions_.width.max / group_;
  if (conditions_.width.min == conditions_.width.max && most <= std::min(schedule_.unroll, kGroupsPerSegment)) {
    stage.unroll(group);
  } else {
    stage.unroll(group, schedule_.unroll, TailStrategy::GuardWithIf).partition(group, Partition::Auto);
  }
}

void CpuRows::schedule_per_row(Func f) {
  f.compute_at(level_).hoist_storage_root().bound(in_step_, 0, conditions_.step);
  vectorize_rows(f);
}

// ---- Sums ----

// For each place in a group, the sum over the groups of one segment, in rising order. The tail ends the last segment.
Func CpuRows::running_sums(const std::string &name, const std::vector<Term> &terms, const Filled &filled,
                           bool segmented) {
  Func sums(name + "_running");
  const std::vector<Var> at = {lane_, piece_index_, in_step_, step_, segment_};
  Values next;
  for (const Term &term : terms) next.push_back(term.empty_sum());
  sums(at) = Tuple(next);
  sums.bound(lane_, 0, piece_).bound(piece_index_, 0, group_ / piece_).bound_extent(in_step_, schedule_.sum_rows);
  vectorize_group(sums.unroll(in_step_));

  RDom in_segment(0, segmented ? kGroupsPerSegment : whole_groups(), "in_segment");
  const Expr group = segmented ? segment_ * kGroupsPerSegment + in_segment : in_segment;
  if (segmented) in_segment.where(group < whole_groups());
  const Values old = values_of(sums(at));
  for (size_t i = 0; i < terms.size(); i++) next[i] = in_group(terms[i].added_to(old[i]), group);
  next[0] = after(next[0], prefetches_while_summing(group));
  // With the last term, since a store may overwrite what the others read.
  next.back() = after(next.back(), {in_group(after(0, stores_into(filled, false)), group)});
  sums(at) = Tuple(next);
  const Var sweep("sweep");
  sums.update(0).split(piece_index_, sweep, piece_index_, std::max(group_ / piece_ / schedule_.sum_sweeps, 1));
  vectorize_group(
      sums.update(0).reorder(lane_, piece_index_, in_step_, in_segment, sweep).unroll(in_step_).unroll(sweep));
  unroll_groups(sums.update(0), in_segment.x);

  if (may_be_ragged()) {
    RDom ragged = once_if_ragged();
    if (segmented) ragged.where((segment_ + 1) * kGroupsPerSegment >= whole_groups());
    // Spelt with a remainder, the paired order makes Halide split the vector, and markers inside it lose their meaning.
    const Expr is_new = is_new_in_tail(paired_ ? pair(lane_) : lane_);
    for (size_t i = 0; i < terms.size(); i++) next[i] = select(is_new, in_tail(terms[i].added_to(old[i])), old[i]);
    next.back() = after(next.back(), {in_tail(after(ragged.x, stores_into(filled, true)))});
    sums(at) = Tuple(next);
    vectorize_group(sums.update(1).reorder(lane_, piece_index_, in_step_, ragged).unroll(in_step_));
  }
  return sums;
}

// Adds the upper half of a group's running sums to the lower half, until one piece is left. lane_sum() goes on in the
// same way, so the order does not depend on the size of a piece.
Func CpuRows::folded(const std::string &name, const std::vector<Term> &terms, Func sums) {
  std::vector<Values> pieces;
  pieces.reserve(group_ / piece_);
  for (int i = 0; i < group_ / piece_; i++) pieces.push_back(values_of(sums(lane_, i, in_step_, step_, segment_)));
  for (size_t half = pieces.size() / 2; half >= 1; half /= 2) {
    for (size_t i = 0; i < half; i++) {
      for (size_t term = 0; term < pieces[i].size(); term++)
        pieces[i][term] = terms[term].joined(pieces[i][term], pieces[i + half][term]);
    }
  }
  Func f(name + kFolded);
  f(lane_, in_step_, step_, segment_) = Tuple(pieces[0]);
  f.hoist_storage_root().bound(lane_, 0, piece_).bound(in_step_, 0, conditions_.step);
  f.split(in_step_, together_, jammed_, schedule_.sum_rows).unroll(jammed_).never_partition_all();
  if (piece_ > 1) f.vectorize(lane_);
  sums.compute_at(f, together_).hoist_storage_root();
  return f;
}

Values CpuRows::sums(const std::string &name, const std::vector<Term> &given) {
  if (phase_ == Phase::kWrite) {
    Values unused(given.size(), make_zero(compute_type()));  // per_row() gives what follows from the sums
    return unused;
  }
  Filled filled;
  std::vector<Term> terms = given;
  for (Term &term : terms) term.value = resolved(term.value, filled), term.factor = resolved(term.factor, filled);
  const bool segmented = conditions_.width.max / group_ > kGroupsPerSegment;
  Func lanes = folded(name, terms, running_sums(name, terms, filled, segmented));
  sweeps_++;
  const auto total_of = [&](size_t term, const Expr &segment) {
    return lane_sum(buffer_of(lanes, term), values_of(lanes(0, 0, step_, segment))[term], in_step_ * piece_, piece_,
                    paired_, terms[term].takes_largest);
  };

  const size_t count = terms.size();
  Func totals(name);
  Values next;
  if (segmented) {
    // The totals, and then the excess of each.
    for (const Term &term : terms) next.push_back(make_const(compute_type(), term.takes_largest ? 0.0 : -0.0));
    next.resize(2 * count, make_zero(compute_type()));
    totals(in_step_, step_) = Tuple(next);
    const RDom segment(0, (whole_groups() + kGroupsPerSegment - 1) / kGroupsPerSegment, "segments");
    const Values old = values_of(totals(in_step_, step_));
    for (size_t i = 0; i < count; i++) {
      const Compensated sum = terms[i].joined({old[i], old[count + i]}, total_of(i, segment));
      next[i] = sum.total;
      next[count + i] = sum.excess;
    }
    totals(in_step_, step_) = Tuple(next);
    vectorize_rows(totals.update().reorder(in_step_, segment));
    lanes.compute_at(totals, segment.x);
  } else {
    for (size_t i = 0; i < count; i++) next.push_back(total_of(i, 0));
    totals(in_step_, step_) = Tuple(next);
    lanes.compute_at(level_);
  }
  schedule_per_row(totals);

  Values result = values_of(totals(in_step_, step_));
  result.resize(count);
  for (Deferred *deferred : filled) deferred->kept.stage = result[0];
  return result;
}

// ---- Values of a row ----

void CpuRows::store_for_row(const Tensor &output, const Expr &value) {
  if (phase_ != Phase::kWrite) saves_.push_back(store_unless_null(output.buffer, row(), value));
}

Values CpuRows::per_row(const std::string &name, const Values &values) {
  Values sources = values;
  if (phase_ == Phase::kWrite) {
    for (size_t i = 0; i < sources.size(); i++) sources[i] = kept_input_(static_cast<int>(kept_.size() + i), row());
  }
  Values result = computed_per_row(name, sources);
  kept_.insert(kept_.end(), result.begin(), result.end());
  return result;
}

Values CpuRows::computed_per_row(const std::string &name, Values values) {
  if (paired_) std::ranges::transform(values, values.begin(), plain_nan);
  values[0] = after(values[0], std::exchange(saves_, {}));
  Func f(name);
  f(in_step_, step_) = Tuple(values);
  schedule_per_row(f);
  return values_of(f(in_step_, step_));
}

// A Func cannot depend on itself through another, so `again` overwrites the state through markers. It is skipped when
// no row of the step needs it, and leaves settled rows as they are, so a row's bits do not depend on its neighbours.
Values CpuRows::settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                       const std::function<Values(const Values &)> &step) {
  if (phase_ == Phase::kWrite) return state;
  const Type flag_type = Int(compute_type().bits());
  const auto with_flag = [&](Values values) {
    values.push_back(select(unsettled(values), make_const(flag_type, -1), make_zero(flag_type)));
    return values;
  };
  Func current("state"), again("again");
  current(in_step_, step_) = Tuple(with_flag(state));
  schedule_per_row(current);
  Values old = values_of(current(in_step_, step_));

  const LoopLevel outer = std::exchange(level_, LoopLevel(again, step_));
  const Values kept = kept_, next = with_flag(step({old.begin(), old.end() - 1}));
  level_ = outer;
  kept_ = kept;

  Values stores;
  for (size_t i = 0; i < old.size(); i++) {
    stores.push_back(store_at(buffer_of(current, i), in_step_, select(old.back() < 0, next[i], old[i])));
  }
  again(in_step_, step_) = after(in_step_, stores);
  schedule_per_row(again);
  repeats_.push_back({again.name(), buffer_of(current, state.size()), flag_type, conditions_.step, limit});

  old.pop_back();
  for (Expr &value : old) value = after(value, {again(in_step_, step_)});
  return old;
}

// ---- Outputs ----

// `stored` has the bits of each output.
Values CpuRows::stores_of(const Values &stored, const Expr &written) const {
  Values stores;
  for (size_t i = 0; i < stored.size(); i++) {
    const Tensor &output = *outputs_[i].tensor;
    const auto store = i > 0 && output.optional ? store_unless_null : store_at;
    stores.push_back(store(output.buffer, index_in(output, column_, 0), stored[i], written));
  }
  return stores;
}

// The tail shares columns with the group before it. For the sake of a call in place, it is computed before the groups
// and stored after them.
Expr CpuRows::write_tail(const Values &stored, const Values &additions) {
  const std::vector<Var> at = {lane_, piece_index_, in_step_, step_};
  const RDom ragged = once_if_ragged();
  Func tail(kTail), late(std::string(kRunsLast) + "stores");
  Values values = stored;
  Values zeros;
  for (const Expr &value : stored) zeros.push_back(make_zero(value.type()));
  tail(at) = Tuple(zeros);
  Values effects = additions;
  effects.emplace_back(ragged.x);
  values[0] = after(values[0], effects);
  for (Expr &value : values) value = in_tail(value);
  tail(at) = Tuple(values);
  late(at) = 0;
  // Streaming into a cache line for a second time sends it to memory twice, in parts.
  const Expr written =
      conditions_.streams == kStreamedBlock ? group_ - width_ % group_ - piece_index_ * piece_ : Expr();
  late(at) = in_tail(after(ragged + lane_, stores_of(values_of(tail(at)), written)));
  for (Func f : {tail, late}) {
    f.compute_at(out_, together_).hoist_storage_root();
    f.bound(lane_, 0, piece_).bound(piece_index_, 0, group_ / piece_).bound_extent(in_step_, schedule_.write_rows);
    vectorize_group(f.unroll(in_step_));
    vectorize_group(f.update().reorder(lane_, in_step_, piece_index_, ragged).unroll(in_step_));
  }
  return late(0, 0, in_step_, step_);
}

Func CpuRows::finish_measuring() {
  per_row("saves", {make_zero(compute_type())});
  Values stores;
  for (int i = 1; i < kept_per_row(); i++)
    stores.push_back(store_at(kKeptBuffer, (row() * kept_stride_) + i, kept_[i]));
  out_(in_step_, step_) = after(kept_[0], stores);
  out_.output_buffer().dim(0).set_bounds(0, 1);
  out_.output_buffer().dim(1).set_bounds(0, Param<int>("rows")).set_stride(kept_stride_);
  return out_;
}

Func CpuRows::finish() {
  if (phase_ == Phase::kMeasure) return finish_measuring();
  Values stored, additions;
  for (const auto &[output, value] : outputs_) stored.push_back(compact(resolved(narrowed(value, output->stored_as))));
  for (const auto &[output, term] : column_sums_) {
    ImageParam partial(compute_type(), 2, output->buffer);
    partial.dim(0).set_min(0);
    partial.dim(1).set_min(0).set_stride(stride_of_rows(*output));
    const Expr index = cast<int64_t>(row()) * cast<int64_t>(stride_of_rows(*output)) + cast<int64_t>(slot_);
    additions.push_back(store_at(output->buffer, index, resolved(term.added_to(partial(slot_, row())))));
  }
  Values effects = prefetches_while_writing(group_index_);
  for (const Deferred &deferred : deferred_) {
    if (deferred.output != nullptr) effects.push_back(resolved(deferred.variable));  // it is written even if unused
  }
  if (!saves_.empty()) effects.push_back(per_row("saves", {make_zero(compute_type())})[0]);
  for (const auto &[output, value] : outputs_) {
    if (conditions_.streams != kStaged) continue;
    const Expr start = index_in(*output, group_index_ * group_, 0);
    effects.push_back(
        select(piece_index_ == 0, make_room(output->buffer, storage_type_of(output->stored_as), start, group_), 0));
  }
  if (may_be_ragged()) effects.push_back(write_tail(stored, additions));
  const Values stores = stores_of(stored);  // Halide makes the main one itself
  effects.insert(effects.end(), stores.begin() + 1, stores.end());
  effects.insert(effects.end(), additions.begin(), additions.end());
  out_(lane_, piece_index_, group_index_, in_step_, step_) = in_group(after(stored[0], effects), group_index_);
  const int rows = conditions_.step;
  out_.output_buffer().dim(0).set_bounds(0, piece_);
  out_.output_buffer().dim(1).set_bounds(0, group_ / piece_).set_stride(piece_);
  out_.output_buffer().dim(2).set_bounds(0, whole_groups()).set_stride(group_);
  out_.output_buffer().dim(3).set_bounds(0, rows).set_stride(stride_of(tensors().back()));
  out_.output_buffer()
      .dim(4)
      .set_bounds(0, (Param<int>("rows") + (takes_shorter_step(conditions_) ? rows - 1 : 0)) / rows)
      .set_stride(stride_of(tensors().back()) * rows);
  out_.split(in_step_, together_, jammed_, schedule_.write_rows)
      .reorder(lane_, jammed_, piece_index_, group_index_, together_, step_)
      .unroll(jammed_);
  vectorize_group(out_);
  unroll_groups(out_, group_index_);
  return out_;
}

}  // namespace normkiln::compiler

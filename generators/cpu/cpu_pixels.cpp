// Each lane of a vector holds a row, and a step is a few vectors. The loops visit the columns one by one, in the order
// in which CpuRows adds them, so every result has the bits of a dense call.
#include "generators/cpu/cpu_pixels.h"

#include <bit>
#include <ranges>

#include "generators/cpu/cpu_base.h"
#include "generators/cpu/shuffles.h"
#include "generators/ir/thread_program.h"

namespace normkiln::compiler {

using namespace Halide;
using namespace Halide::Internal;

namespace {

// The formulas see these in place of a row, a column, and the place of that column's parameters.
constexpr const char *kInStep = "in_step", *kColumn = "column", *kSlot = "slot";

Expr integer(const std::string &name) { return Variable::make(Int(32), name); }

Expr element_of(const std::string &buffer, Type type, const Expr &index) {
  const int lanes = type.lanes();
  return Load::make(type, buffer, lanes == 1 ? index : Ramp::make(index, make_one(index.type()), lanes), {}, {},
                    const_true(lanes), {});
}

// Turns the value of one row into those of `lanes` rows, from `first` in the step on.
class Widen : public IRMutator {
 public:
  Widen(int first, int lanes) : first_(first), lanes_(lanes) {}
  using IRMutator::mutate;

  Expr mutate(const Expr &e) override {
    if (!expr_uses_var(e, kInStep) && !expr_uses_vars(e, widened_)) return Broadcast::make(e, lanes_);
    if (const auto *let = e.as<Let>()) return widen_let(*let);
    if (const auto *variable = e.as<Variable>()) return Variable::make(e.type().with_lanes(lanes_), variable->name);
    const Type type = e.type().with_lanes(lanes_);
    if (const auto *load = e.as<Load>()) return element_of(load->name, type, substitute(kInStep, first_, load->index));
    if (const auto *cast = e.as<Cast>()) return Cast::make(type, mutate(cast->value));
    if (const auto *bits = e.as<Reinterpret>()) return Reinterpret::make(type, mutate(bits->value));
    const auto *call = e.as<Call>();
    if (call == nullptr) return IRMutator::mutate(e);
    Values args;
    for (const Expr &arg : call->args) args.push_back(mutate(arg));
    return Call::make(type, call->name, args, call->call_type);
  }

 private:
  Expr widen_let(const Let &let) {
    if (let.value.type().is_int()) return mutate(substitute(let.name, let.value, let.body));  // an index stays scalar
    const Expr value = mutate(let.value);
    const auto *same = value.as<Broadcast>();
    const ScopedBinding<> binding(same == nullptr, widened_, let.name);
    return Let::make(let.name, same != nullptr ? same->value : value, mutate(let.body));
  }

  int first_, lanes_;
  Scope<> widened_;
};

class PixelRows : public CpuBase {
 public:
  explicit PixelRows(const KernelSpec &spec) : CpuBase(spec, /*pairs=*/false), step_(conditions_.step) {}

  Stmt kernel(const std::function<void(Rows &)> &formulas) {
    loop("step", integer("rows") / step_, [&](const Expr &step) {
      first_row_ = program_.let("first_row", cast<int64_t>(step * step_));
      formulas(*this);
    });
    return program_.finish();
  }

  Expr read(const Tensor &input) override {
    if (input.kind == Kind::kElement) return widened(place_in(input), input.stored_as);
    return element_of(input.buffer, compute_type(),
                      input.kind == Kind::kRow ? row() : integer(paired_ ? kSlot : kColumn));
  }

  // ---- Values of a row ----

  Values sums(const std::string &name, const std::vector<Term> &terms) override {
    const size_t count = terms.size();
    Values totals;
    if (conditions_.width.max / group_ <= kGroupsPerSegment) {
      totals = sum_segment(terms, 0);
    } else {
      for (const Term &term : terms) totals.push_back(make_const(compute_type(), term.takes_largest ? 0.0 : -0.0));
      totals = per_row(name, totals);
      const Values excess = per_row("excess", Values(count, make_zero(compute_type())));
      loop("segment", (width_ / group_ + (kGroupsPerSegment - 1)) / kGroupsPerSegment, [&](const Expr &segment) {
        const Values sums = sum_segment(terms, segment * kGroupsPerSegment);
        for (size_t i = 0; i < count; i++) {
          const Compensated next = terms[i].joined({totals[i], excess[i]}, sums[i]);
          assign({totals[i], excess[i]}, {next.total, next.excess});
        }
      });
    }
    sweeps_++;
    return totals;
  }

  Values per_row(const std::string &name, const Values &values) override {
    Values places;
    for (const Expr &value : values) places.push_back(program_.local(name, value.type(), step_)(integer(kInStep)));
    assign(places, values);
    return places;
  }

  // A settled row keeps its state, so a row's bits do not depend on its neighbours.
  Values settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                const std::function<Values(const Values &)> &step) override {
    const Values current = per_row("state", state);
    loop("repeat", limit, [&](const Expr &) {
      Expr flags = const_false(lanes_);
      for (int first = 0; first < step_; first += lanes_)
        flags = flags || Widen(first, lanes_).mutate(unsettled(current));
      program_.when(Reinterpret::make(UInt(lanes_), flags) != make_zero(UInt(lanes_)), [&] {
        Values next = step(current);
        for (size_t i = 0; i < next.size(); i++) next[i] = select(unsettled(current), next[i], current[i]);
        assign(current, next);
      });
    });
    return current;
  }

  // ---- Outputs ----

  void store_for_row(const Tensor &output, const Expr &value) override {
    program_.when(is_given(output), [&] { assign({element_of(output.buffer, compute_type(), row())}, {value}); });
  }

  // The columns come a vector of slots at a time. What they add to the sums over the rows is kept, and then transposed.
  Func finish() override {
    const int slots = std::min(lanes_, group_);
    Values operands;
    std::vector<ThreadProgram::Array> kept;
    for (const auto &[output, term] : column_sums_) {
      for (const Expr &operand : {term.value, term.factor, term.addend}) {
        if (!operand.defined() || find(operands, operand) < operands.size()) continue;
        operands.push_back(operand);
        kept.push_back(program_.local("kept", compute_type(), slots * step_));
      }
    }
    loop("slots", (width_ + (group_ - 1)) / group_ * (group_ / slots), [&](const Expr &vector) {
      loop("lane", slots, [&](const Expr &lane) {
        const Expr slot = vector * slots + lane;
        at_column(slot / group_, place_of_slot(slot % group_), [&] {
          prefetch_inputs(false);
          Values places, values = operands;
          for (const ThreadProgram::Array &array : kept) places.push_back(array(lane * step_ + integer(kInStep)));
          Values conditions(places.size(), const_true());
          for (const auto &[output, value] : outputs_ | std::views::reverse) {
            places.push_back(place_in(*output));
            values.push_back(compact(narrowed(value, output->stored_as)));
            conditions.push_back(output->optional && output != &tensors().back() ? is_given(*output) : const_true());
          }
          assign(places, values, conditions);
        });
      });
      if (!kept.empty()) add_in_row_order(operands, kept, vector * slots, slots);
    });
    return lambda(0);  // the statement is complete without a pipeline, but a generator wants an output
  }

 private:
  void loop(const std::string &name, const Expr &count, const std::function<void(const Expr &)> &body) {
    program_.loop(name, count, [&](const Expr &index) { body(index.as<Cast>()->value); });
  }

  static size_t find(const Values &values, const Expr &wanted) {
    return std::ranges::find_if(values, [&](const Expr &e) { return equal(e, wanted); }) - values.begin();
  }
  static Expr is_given(const Tensor &output) {
    return reinterpret<uint64_t>(Variable::make(Handle(), output.buffer)) != 0;
  }

  Expr row() const { return first_row_ + cast<int64_t>(integer(kInStep)); }
  Expr index_in(const Tensor &tensor) const {
    return cast<int64_t>(integer(kColumn)) * cast<int64_t>(integer(stride_name(tensor.buffer))) + row();
  }
  Expr place_in(const Tensor &tensor) const {
    return element_of(tensor.buffer, storage_type_of(tensor.stored_as), index_in(tensor));
  }

  // For each row of the step. All of a vector's values are computed before any is stored.
  void assign(const Values &places, const Values &values, const Values &conditions = {}) {
    const int lanes = std::max(lanes_, 16 / places.back().type().bytes());
    for (int first = 0; first < step_; first += lanes) {
      const auto vector_of = [&](const Expr &e) { return Widen(first, lanes).mutate(substitute(column_, e)); };
      Values vectors;
      for (const Expr &value : values) vectors.push_back(program_.let("vector", vector_of(value)));
      for (size_t i = 0; i < places.size(); i++) {
        const auto set = [&] { program_.set(vector_of(places[i]), vectors[i]); };
        conditions.empty() || is_const_one(conditions[i]) ? set() : program_.when(conditions[i], set);
      }
    }
  }

  // ---- Columns ----

  // Paired slots hold a vector of even columns, and then one of odd ones.
  Expr place_of_slot(const Expr &slot) const {
    return paired_ ? slot / (2 * lanes_) * (2 * lanes_) + slot % lanes_ * 2 + slot / lanes_ % 2 : slot;
  }
  Expr slot_of_place(const Expr &place) const {
    return paired_ ? place / (2 * lanes_) * (2 * lanes_) + place % 2 * lanes_ + place / 2 % lanes_ : place;
  }

  // The last group of a ragged row ends with the row, and leaves out the columns that it shares with the one before.
  void at_column(const Expr &group, const Expr &place, const std::function<void()> &body) {
    const Expr start = group * group_, column = program_.let(kColumn, min(start, width_ - group_) + place);
    column_ = {{kColumn, column}, {kSlot, start + slot_of_place(place)}};
    program_.when(column >= start, body);
    column_.clear();
  }

  // Some lines of a later step are fetched while summing and the rest while writing, so that memory never idles.
  void prefetch_inputs(bool summing) {
    const int per_line = kCacheLine / size_of(dtype()), early = schedule_.prefetch_early * step_ / kLargestGroup;
    const auto fetch = [&](const Tensor &tensor, int row) {
      program_.run(prefetch(tensor.buffer, storage_type_of(tensor.stored_as),
                            substitute(kInStep, row, substitute(column_, index_in(tensor)))));
    };
    for (int first = 0; first < step_ && !(summing && sweeps_ > 0); first += per_line) {
      for (const Tensor *output : outputs_to_prefetch()) {
        if (summing && schedule_.prefetch_output) fetch(*output, first);
      }
      if (schedule_.prefetch == Prefetch::kNone || (first < early) != summing) continue;
      for (const Tensor *input : element_inputs()) fetch(*input, first + schedule_.prefetch_rows);
    }
  }

  // ---- Sums ----

  // Each place in a group has its own running sum, and then the upper half of those is added to the lower. Taking the
  // places with their bits reversed makes that a sum of neighbours, for which one partial sum for each level is enough.
  Values sum_segment(const std::vector<Term> &terms, const Expr &first_group) {
    const int levels = std::countr_zero(static_cast<unsigned>(group_));
    const Expr left = width_ / group_ - first_group;
    const Expr groups =
        program_.let("groups", select(left > kGroupsPerSegment, kGroupsPerSegment, left + min(width_ % group_, 1)));
    const ThreadProgram::Array partial =
        program_.local("partial", compute_type(), (levels + 1) * static_cast<int>(terms.size()) * step_);
    const auto at_level = [&](const Expr &level) {
      Values places;
      for (int i = 0; i < std::ssize(terms); i++)
        places.push_back(partial((level * static_cast<int>(terms.size()) + i) * step_ + integer(kInStep)));
      return places;
    };
    loop("place", group_, [&](const Expr &turn) {
      Expr place = 0;
      for (int bit = 0; bit < levels; bit++) place += turn / (1 << bit) % 2 * (group_ >> (bit + 1));
      place = program_.let("place", place);
      Values next;
      for (const Term &term : terms) next.push_back(term.empty_sum());
      const Values sums = per_row("running", next);
      loop("group", groups, [&](const Expr &group) {
        at_column(first_group + group, place, [&] {
          prefetch_inputs(true);
          for (size_t i = 0; i < terms.size(); i++) next[i] = terms[i].added_to(sums[i]);
          assign(sums, next);
        });
      });
      const Expr finished = program_.let("finished", count_trailing_zeros(turn + 1));
      loop("level", finished, [&](const Expr &level) {
        next = at_level(level);
        for (size_t i = 0; i < terms.size(); i++) next[i] = terms[i].joined(next[i], sums[i]);
        assign(sums, next);
      });
      assign(at_level(finished), sums);
    });
    return at_level(levels);
  }

  void add_in_row_order(const Values &operands, const std::vector<ThreadProgram::Array> &kept, const Expr &first_slot,
                        int slots) {
    const auto bind = [&](const Expr &value) { return program_.let("transposed", value); };
    loop("rows", step_ / lanes_, [&](const Expr &vector) {
      std::vector<Values> rows;
      for (const ThreadProgram::Array &array : kept) {
        Values columns;
        for (int i = 0; i < slots; i++)
          columns.push_back(Widen(0, lanes_).mutate(array(i * step_ + vector * lanes_ + integer(kInStep))));
        rows.push_back(transposed(program_.let("kept", columns), bind));
      }
      for (const auto &[output, term] : column_sums_) {
        const Expr place = element_of(output->buffer, compute_type().with_lanes(slots), first_slot);
        Expr sum = place;
        for (int row = 0; row < lanes_; row++) {
          const auto of = [&](const Expr &operand) {
            return operand.defined() ? rows[find(operands, operand)][row] : Expr();
          };
          sum = bind(Term{of(term.value), of(term.factor), false, of(term.addend)}.added_to(sum));
        }
        program_.set(place, sum);
      }
    });
  }

  int step_;
  Expr first_row_;
  ThreadProgram program_;
  std::map<std::string, Expr> column_;  // what kColumn and kSlot stand for at present
};

}  // namespace

Stmt across_pixels(const KernelSpec &spec, const std::function<void(Rows &)> &formulas) {
  return PixelRows(spec).kernel(formulas);
}

}  // namespace normkiln::compiler

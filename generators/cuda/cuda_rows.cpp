#include "generators/cuda/cuda_rows.h"

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_zero;
using ptx::is_surely;

namespace {

constexpr int kMostWarps = 32;

}  // namespace

CudaRows::CudaRows(const KernelSpec &spec, Expr row_threads, Expr block_rows)
    : Rows(spec.conditions),
      neighbours_(signature().neighbours),
      adjacent_(adjacent_columns(neighbours_, dtype())),
      row_threads_(std::move(row_threads)),
      block_rows_(std::move(block_rows)),
      summing_threads_(is_follower(conditions_) ? NORMKILN_CUDA_ARGUMENT(UInt(32), row_threads) : row_threads_),
      index_(UInt(conditions_.access == Access::kGeneral ? 64 : 32)),
      thread_(ptx::special(conditions_.form.channels_first != 0 ? "tid.y" : "tid.x")),
      row_in_block_(is_surely(block_rows_ == 1)
                        ? cast<uint32_t>(0)
                        : ptx::special(conditions_.form.channels_first != 0 ? "tid.x" : "tid.y")),
      block_(cast(index_, ptx::special("ctaid.x"))),
      blocks_(cast(index_, ptx::special("nctaid.x"))),
      width_(conditions_.width.min == conditions_.width.max ? Expr(static_cast<uint32_t>(conditions_.width.max))
                                                            : NORMKILN_CUDA_ARGUMENT(UInt(32), width)),
      rows_(NORMKILN_CUDA_ARGUMENT(index_, rows)),
      group_(signature().broadcasting.empty() ? cast(index_, 0)
                                              : NORMKILN_CUDA_ARGUMENT(index_, first_group) + ptx::special("ctaid.z")),
      group_start_(group_ * rows_),
      shared_half_(program_.variable("half", cast<uint32_t>(0))),
      releases_early_(spec.cuda.releases_early),
      warp_sums_(program_.shared("warp_sums", compute_type(), 2 * kMostTerms * kMostWarps)) {}

// ---- Rows ----

void CudaRows::enter_step(const Expr &first_row) {
  row_ = program_.let("row", first_row + cast(index_, row_in_block_));
  row_exists_ = is_surely(block_rows_ == 1) ? Internal::const_true() : program_.let("exists", row_ < rows_);
  before_row();
}

Internal::Stmt CudaRows::thread(const std::function<void()> &formulas) {
  const Expr step_rows = cast(index_, block_rows_);
  program_.run(ptx::wait_for_earlier(releases_early_));
  before_rows();
  if (conditions_.pass == Pass::kForward) {
    enter_step(NORMKILN_CUDA_ARGUMENT(index_, first_row) + block_ * step_rows);
    formulas();
  } else {
    const Expr turns = (rows_ - 1 - block_ * step_rows) / (blocks_ * step_rows) + 1;
    const Expr only_writes = NORMKILN_CUDA_ARGUMENT(UInt(32), phase) == static_cast<int>(Phase::kWrite);
    program_.loop("turn", writes_apart(conditions_) ? select(only_writes, 0, turns) : turns, [&](const Expr &turn) {
      turn_ = turn;
      enter_step((cast(index_, turn) * blocks_ + block_) * step_rows);
      formulas();
    });
  }
  after_rows();
  return program_.finish();
}

// ---- Inputs ----

Expr CudaRows::read(const Tensor &input) {
  if (input.kind == Kind::kRow) {
    const Expr address = row_address(input);
    const Expr when = is_norm(signature().op) ? row_exists_ : row_exists_ && is_given(input);
    return program_.let(input.buffer, ptx::load(when, address, make_zero(compute_type())));
  }
  if (input.kind != Kind::kColumn || input.broadcasts) open(input);
  return Internal::Variable::make(compute_type(), input.buffer);
}

Expr CudaRows::read_scalar(int index) {
  return ptx::argument(compute_type(), static_cast<int>(offsetof(CudaArguments, scalar) + (index * sizeof(uint64_t))));
}

Expr CudaRows::rounded(const Expr &value) {
  const auto element_of = [&](const Expr &e) {
    const auto *variable = e.as<Internal::Variable>();
    const std::vector elements = variable != nullptr ? used({e}, Kind::kElement) : std::vector<const Tensor *>();
    return elements.size() == 1 && elements[0]->buffer == variable->name ? elements[0] : nullptr;
  };
  const auto *sum = value.as<Internal::Add>();
  const Tensor *a = sum != nullptr ? element_of(sum->a) : nullptr, *b = a != nullptr ? element_of(sum->b) : nullptr;
  if (b == nullptr) return rounded_to(dtype(), value);
  const bool may_skip = b->optional && b->if_absent == 0 && std::signbit(b->if_absent);
  rounded_.push_back({"rounded" + std::to_string(rounded_.size()),
                      value,
                      may_skip ? is_given(*b) : Internal::const_true(),
                      may_skip ? a : nullptr,
                      {a, b}});
  open(rounded_.back());
  return Internal::Variable::make(compute_type(), rounded_.back().name);
}

Expr CudaRows::rounded_to(normkiln_dtype other, const Expr &value) const {
  return widened(narrowed(value, other), other);
}

bool CudaRows::converts_f8() const {
  depends_on_gpu_ = true;
  return row_of(best_gpu(conditions_.gpus, INT32_MAX)).converts_f8;
}

Expr CudaRows::narrowed(const Expr &value, normkiln_dtype to) const {
  if (to != NORMKILN_F8E4M3 || !converts_f8()) return ptx::narrow(value, to);
  return cast<uint8_t>(ptx::narrow_to_f8(on_the_way_to(to, value), 0.0F));
}

// The program's names have a dot, and no others do.
Values CudaRows::row_values_in(Values exprs) const {
  gathered_for(exprs);
  struct Finder : Internal::IRGraphVisitor {
    using IRGraphVisitor::visit;
    void visit(const Internal::Variable *op) override {
      if (op->name.find('.') != std::string::npos) found.emplace(op->name, op);
    }
    std::map<std::string, Expr> found;
  } finder;
  for (const Expr &e : exprs) e.accept(&finder);
  Values values;
  for (const auto &[name, value] : finder.found) values.push_back(value);
  return values;
}

Expr CudaRows::is_given(const Tensor &input) {
  return input.optional || input.spared_in != 0 ? TensorArgument(input).is_present() : Internal::const_true();
}

std::vector<const Tensor *> CudaRows::used(const Values &exprs, Kind kind) const {
  std::vector<const Tensor *> found = inputs_;
  std::erase_if(found, [&](const Tensor *input) { return input->kind != kind || !uses(exprs, input->buffer); });
  return found;
}

bool CudaRows::uses(const Values &exprs, const std::string &tensor) const {
  Values all = exprs;
  gathered_for(all);
  return std::ranges::any_of(all, [&](const Expr &e) { return Internal::expr_uses_var(e, tensor); });
}

Expr CudaRows::at(const Expr &e, const Columns &columns, size_t index) {
  std::map<std::string, Expr> values;
  for (const auto &[tensor, column] : columns) values[tensor] = column[index];
  return Internal::substitute(values, e);
}

Values CudaRows::parts_of(const std::vector<Term> &terms) {
  Values parts;
  for (const Term &term : terms) parts.push_back(term.added_to(term.value));
  return parts;
}

Values CudaRows::parts_of_outputs() const {
  Values parts;
  for (const auto &[output, value] : outputs_) parts.push_back(value);
  for (const auto &[output, term] : column_sums_) parts.push_back(term.added_to(term.value));
  return parts;
}

Expr CudaRows::widened(const Expr &bits, normkiln_dtype dtype) const {
  return cast(compute_type(), widen(reinterpret(storage_type_of(dtype), bits), dtype, /*converts_f16=*/true));
}

Expr CudaRows::bits_if_absent(const Tensor &input, normkiln_dtype dtype) {
  const auto value = static_cast<float>(input.if_absent);
  if (size_of(dtype) == 1) return cast<uint8_t>(0);  // it has no default
  if (size_of(dtype) == 2)
    return Expr(dtype == NORMKILN_F16 ? float16_t(value).to_bits() : bfloat16_t(value).to_bits());
  return dtype == NORMKILN_F32 ? Expr(std::bit_cast<uint32_t>(value)) : Expr(std::bit_cast<uint64_t>(input.if_absent));
}

Expr CudaRows::or_default(const Tensor &input, normkiln_dtype dtype, const Expr &value) const {
  const auto wanted = static_cast<float>(input.if_absent);
  const bool is_held = dtype == NORMKILN_F16 ? static_cast<float>(float16_t(wanted)) == wanted
                                             : static_cast<float>(bfloat16_t(wanted)) == wanted;
  return size_of(dtype) != 2 || is_held ? value : select(is_given(input), value, wanted);
}

// ---- Sums ----

Values CudaRows::zeroed(const std::string &name, size_t count) {
  Values variables;
  for (size_t i = 0; i < count; i++) {
    variables.push_back(program_.variable(name, make_zero(compute_type())));
    program_.set(variables[i], make_zero(compute_type()));
  }
  return variables;
}

// A segment is as many columns as a thread can keep in registers, so one segment has the bits of such a kernel.
// Segments are added by Kahan's sum.
Values CudaRows::sum_in_segments(const std::vector<Term> &terms, const Expr &count, int columns,
                                 const std::function<void(const Expr &, const Values &)> &add) {
  const int per_segment = kMostColumnsPerThread / columns;
  Values totals = zeroed("total", terms.size());
  const Values excess = zeroed("excess", terms.size());
  program_.loop("segment", (count + (per_segment - 1)) / per_segment, [&](const Expr &segment) {
    const Values sums = zeroed("sum", terms.size());
    const Expr first = segment * per_segment, left = count - first;
    program_.loop("step", select(left < per_segment, left, per_segment), [&](const Expr &i) { add(first + i, sums); });
    for (size_t i = 0; i < terms.size(); i++) {
      const Compensated next =
          terms[i].joined({program_.let("total", totals[i]), program_.let("excess", excess[i])}, sums[i]);
      program_.set(totals[i], next.total);
      program_.set(excess[i], next.excess);
    }
  });
  return totals;
}

// Each lane takes the sums of one warp, or what changes no sum, and they are added as those of threads are.
void CudaRows::add_across_warps(const std::vector<Term> &terms, const Values &sums) {
  program_.run(ptx::comment("// warps"));
  const Expr warps = Internal::simplify(summing_threads_ / kWarp);
  const Expr first = program_.let("first", shared_half_ * (kMostTerms * kMostWarps) + row_in_block_ * warps);
  const auto place = [&](int term, const Expr &warp) { return warp_sums_(first + term * kMostWarps + warp); };
  const int count = static_cast<int>(sums.size());
  if (count > kMostTerms) throw std::logic_error("too many sums in one sweep");
  const Expr has_sums = is_follower(conditions_) ? thread_ < summing_threads_ : Internal::const_true();
  program_.when((thread_ & (kWarp - 1)) == 0 && has_sums, [&] {
    for (int i = 0; i < count; i++) program_.set(place(i, thread_ / kWarp), sums[i]);
  });
  program_.run(ptx::barrier());
  program_.set(shared_half_, shared_half_ ^ 1);

  const int lanes =
      static_cast<int>(std::bit_ceil(Internal::as_const_uint(warps).value_or(kMostThreadsPerRow / kWarp)));
  const Expr warp = thread_ & (lanes - 1);
  for (int i = 0; i < count; i++) program_.set(sums[i], terms[i].unfused().empty_sum());
  program_.when(warp < warps, [&] {
    for (int i = 0; i < count; i++) program_.set(sums[i], place(i, warp));
  });
  for (int mask = lanes / 2; mask > 0; mask /= 2) {
    for (int i = 0; i < count; i++) program_.set(sums[i], terms[i].joined(sums[i], ptx::exchange(sums[i], mask)));
  }
}

// Addition commutes, so every thread of a row ends with the same bits.
Values CudaRows::sum_row(const std::vector<Term> &terms) {
  Values sums = sum_own_columns(terms);
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    for (size_t i = 0; i < sums.size() && !is_surely(summing_threads_ <= mask); i++) {
      const Expr more = program_.let("more", ptx::exchange(sums[i], mask));
      program_.set(sums[i], select(mask < summing_threads_, terms[i].joined(sums[i], more), sums[i]));
    }
  }
  program_.when(summing_threads_ > kWarp, [&] { add_across_warps(terms, sums); });
  return sums;
}

Values CudaRows::sums(const std::string &name, const std::vector<Term> &terms) {
  return program_.let(name, sum_row(terms));
}

// ---- Values of a row ----

Values CudaRows::per_row(const std::string &name, const Values &values) { return program_.let(name, values); }

// Rows that share a warp, or a barrier, have to take a branch together.
Expr CudaRows::any_that_runs_along(const Expr &condition) {
  if (is_follower(conditions_)) return is_surely(block_rows_ == 1) ? condition : ptx::any_in_block(condition);
  if (is_surely(row_threads_ == kWarp || block_rows_ == 1)) return condition;
  // See launch_for(): there a row of several warps has its block to itself.
  if (conditions_.columns_per_thread != 0 && conditions_.pass == Pass::kForward) return ptx::any_in_warp(condition);
  Expr any = program_.variable("any", Internal::const_false());
  const bool is_across = conditions_.form.channels_first != 0;
  program_.when(
      is_across ? Internal::const_true() : row_threads_ > kWarp && block_rows_ > 1,
      [&] { program_.set(any, ptx::any_in_block(condition)); },
      [&] { program_.set(any, ptx::any_in_warp(condition)); });
  return any;
}

// A settled row keeps its state, so a row's bits do not depend on its neighbours.
Values CudaRows::settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                        const std::function<Values(const Values &)> &step) {
  Values current;
  for (const Expr &value : state) {
    current.push_back(program_.variable("state", make_zero(value.type())));
    program_.set(current.back(), value);
  }
  const Expr again = program_.variable("again", Internal::const_false());
  program_.set(again, any_that_runs_along(unsettled(current)));
  program_.when(again, [&] {
    mark_as_rare();
    program_.loop("repeat", limit, [&](const Expr &) {
      program_.when(again, [&] {
        mark_as_rare();
        const Values old = program_.let("old", current), next = program_.let("next", step(old));
        for (size_t i = 0; i < old.size(); i++) program_.set(current[i], select(unsettled(old), next[i], old[i]));
        program_.set(again, any_that_runs_along(unsettled(current)));
      });
    });
  });
  return program_.let("settled", current);
}

// ---- Outputs ----

void CudaRows::store_for_row(const Tensor &output, const Expr &value) {
  const Expr address = row_address(output);
  const bool may_be_empty = conditions_.access == Access::kGeneral;  // as on the CPU, no columns give NaN
  program_.run(ptx::store(row_exists_ && thread_ == 0 && TensorArgument(output).is_present(), address,
                          may_be_empty ? select(width_ == 0, Internal::make_const(value.type(), NAN), value) : value));
}

Expr CudaRows::partial_sums(const Expr &part, size_t index) const {
  const Expr row = (cast<uint64_t>(group_) * NORMKILN_CUDA_ARGUMENT(UInt(64), parts) + cast<uint64_t>(part)) *
                       signature().summed.size() +
                   (column_sums_[index].tensor->index - *signature().summed);
  return NORMKILN_CUDA_ARGUMENT(UInt(64), sums) + row * cast<uint64_t>(width_) * compute_type().bytes();
}

// The statement is complete without a pipeline, but a generator wants an output.
Func CudaRows::finish() {
  for (auto &output : outputs_) output.value = compact(output.value);
  write_own_columns();
  return lambda(0);
}

}  // namespace normkiln::compiler

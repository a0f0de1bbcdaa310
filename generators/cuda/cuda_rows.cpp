#include "generators/cuda/cuda_rows.h"

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_zero;

namespace {

constexpr int kMostWarps = 32;

bool is_surely(const Expr &condition) { return Internal::is_const_one(Internal::simplify(condition)); }

}  // namespace

CudaRows::CudaRows(const KernelSpec &spec, Expr threads_per_row, Expr rows_per_block)
    : Rows(spec.conditions.dtype),
      conditions_(spec.conditions),
      threads_per_row_(std::move(threads_per_row)),
      rows_per_block_(std::move(rows_per_block)),
      thread_(ptx::special(conditions_.form.channels_first != 0 ? "tid.y" : "tid.x")),
      row_in_block_(is_surely(rows_per_block_ == 1)
                        ? cast<uint32_t>(0)
                        : ptx::special(conditions_.form.channels_first != 0 ? "tid.x" : "tid.y")),
      block_(cast<uint64_t>(ptx::special("ctaid.x"))),
      blocks_(cast<uint64_t>(ptx::special("nctaid.x"))),
      width_(conditions_.width.min == conditions_.width.max ? Expr(static_cast<uint32_t>(conditions_.width.max))
                                                            : NORMKILN_CUDA_ARGUMENT(UInt(32), width)),
      rows_(NORMKILN_CUDA_ARGUMENT(UInt(64), rows)),
      shared_half_(program_.variable("half", cast<uint32_t>(0))),
      warp_sums_(program_.shared("warp_sums", compute_type(), 2 * kMostTerms * kMostWarps)) {}

// ---- Rows ----

void CudaRows::enter_step(const Expr &first_row) {
  row_ = program_.let("row", first_row + cast<uint64_t>(row_in_block_));
  row_exists_ = is_surely(rows_per_block_ == 1) ? Internal::const_true() : program_.let("exists", row_ < rows_);
}

Internal::Stmt CudaRows::thread(const std::function<void()> &formulas) {
  const Expr step_rows = cast<uint64_t>(rows_per_block_);
  before_rows();
  if (conditions_.pass == Pass::kForward) {
    enter_step(NORMKILN_CUDA_ARGUMENT(UInt(64), first_row) + block_ * step_rows);
    formulas();
  } else {
    program_.loop("turn", (rows_ - 1 - block_ * step_rows) / (blocks_ * step_rows) + 1, [&](const Expr &turn) {
      turn_ = turn;
      enter_step((cast<uint64_t>(turn) * blocks_ + block_) * step_rows);
      formulas();
    });
  }
  after_rows();
  return Internal::substitute("eps", cast<double>(NORMKILN_CUDA_ARGUMENT(compute_type(), eps)), program_.finish());
}

// ---- Inputs ----

Expr CudaRows::element(const ImageParam &tensor) {
  elements_.push_back(tensor.name());
  open_element(tensor.name());
  return Internal::Variable::make(compute_type(), tensor.name());
}

Expr CudaRows::addend(const ImageParam & /*addend*/) {
  open_addend();
  return Internal::Variable::make(compute_type(), kAddend);
}

Expr CudaRows::summed_element(const ImageParam &tensor, const ImageParam & /*addend*/) {
  Expr sum = element(tensor);
  summed_ = tensor.name();
  open_addend();
  return sum;
}

Expr CudaRows::parameter(const ImageParam &tensor) {
  parameters_.push_back(tensor.name());
  return Internal::Variable::make(compute_type(), tensor.name());
}

Expr CudaRows::statistic(const ImageParam &tensor) {
  const Expr address = row_address(tensor.name());
  return program_.let(tensor.name(), ptx::load(row_exists_, address, make_zero(compute_type())));
}

bool CudaRows::uses(const Values &exprs, const std::string &tensor) {
  return std::ranges::any_of(exprs, [&](const Expr &e) { return Internal::expr_uses_var(e, tensor); });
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

Values CudaRows::with_column_sums(const Expr &value) const {
  Values parts = {value};
  for (const auto &[output, term] : column_sums_) parts.push_back(term.added_to(term.value));
  return parts;
}

Expr CudaRows::widened(const Expr &bits, normkiln_dtype dtype) {
  return widen(reinterpret(storage_type_of(dtype), bits), dtype, /*converts_f16=*/true);
}

Expr CudaRows::bits_if_absent(const std::string &parameter, normkiln_dtype dtype) {
  constexpr std::array<uint64_t, 4> kOne = {0x3f800000, 0x3c00, 0x3f80, 0x3ff0000000000000};
  const int bits = 8 * size_of(dtype);
  if (parameter == kAddend) return Internal::make_const(UInt(bits), uint64_t{1} << (bits - 1));
  return Internal::make_const(UInt(bits), parameter == "weight" ? kOne.at(dtype - 1) : uint64_t{0});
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

void CudaRows::add_across_warps(const Values &sums) {
  const Expr warps = Internal::simplify(threads_per_row_ / kWarp);
  const Expr first = program_.let("first", shared_half_ * (kMostTerms * kMostWarps) + row_in_block_ * warps);
  const auto place = [&](int term, const Expr &warp) { return warp_sums_(first + term * kMostWarps + warp); };
  const int count = static_cast<int>(sums.size());
  if (count > kMostTerms) throw std::logic_error("too many sums in one sweep");
  program_.when((thread_ & (kWarp - 1)) == 0, [&] {
    for (int i = 0; i < count; i++) program_.set(place(i, thread_ / kWarp), sums[i]);
  });
  program_.run(ptx::barrier());
  program_.set(shared_half_, shared_half_ ^ 1);

  for (int i = 0; i < count; i++) program_.set(sums[i], place(i, 0));
  const auto add_next = [&](const Expr &done) {
    for (int i = 0; i < count; i++) program_.set(sums[i], sums[i] + place(i, done + 1));
  };
  const std::optional<uint64_t> known = Internal::as_const_uint(warps);
  if (!known) return program_.loop("warp", warps - 1, add_next);
  for (uint32_t done = 0; done + 1 < *known; done++) add_next(Expr(done));
}

// Addition commutes, so every thread of a row ends with the same bits.
Values CudaRows::sum_row(const std::vector<Term> &terms) {
  Values sums = sum_own_columns(terms);
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    program_.when(mask < threads_per_row_, [&] {
      for (const Expr &sum : sums) program_.set(sum, sum + ptx::exchange(sum, mask));
    });
  }
  program_.when(threads_per_row_ > kWarp, [&] { add_across_warps(sums); });
  return sums;
}

Values CudaRows::averages(const std::string &name, const std::vector<Term> &terms) {
  Values result;
  for (const Expr &sum : sum_row(terms)) result.push_back(sum * NORMKILN_CUDA_ARGUMENT(compute_type(), inverse_width));
  return program_.let(name, result);
}

// ---- Values of a row ----

Values CudaRows::per_row(const std::string &name, const Values &values) { return program_.let(name, values); }

// Rows that share a warp, or a barrier, have to take a branch together.
Expr CudaRows::any_that_runs_along(const Expr &condition) const {
  if (is_surely(threads_per_row_ == kWarp || rows_per_block_ == 1)) return condition;
  return is_surely(threads_per_row_ < kWarp) ? ptx::any_in_warp(condition) : ptx::any_in_block(condition);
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
  program_.loop("repeat", select(again, limit, 0), [&](const Expr &) {
    program_.when(again, [&] {
      const Values old = program_.let("old", current), next = program_.let("next", step(old));
      for (size_t i = 0; i < old.size(); i++) program_.set(current[i], select(unsettled(old), next[i], old[i]));
      program_.set(again, any_that_runs_along(unsettled(current)));
    });
  });
  return program_.let("settled", current);
}

// ---- Outputs ----

void CudaRows::save(const std::string &output, const Expr &value) {
  const Expr address = row_address(output);
  program_.run(ptx::store(row_exists_ && thread_ == 0 && TensorArgument(output).is_present(), address, value));
}

void CudaRows::sum_over_rows(const std::string &output, const Term &term) { column_sums_.emplace_back(output, term); }

Expr CudaRows::partial_sums(const Expr &part, size_t index) const {
  const Expr row = part * 2 + (column_sums_[index].first == "dweight" ? 0 : 1);
  return NORMKILN_CUDA_ARGUMENT(UInt(64), sums) + row * cast<uint64_t>(width_) * compute_type().bytes();
}

// The statement is complete without a pipeline, but a generator wants an output.
Func CudaRows::write(const Expr &value) {
  write_own_columns(value);
  return lambda(0);
}

}  // namespace normkiln::compiler

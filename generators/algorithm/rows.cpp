#include "generators/algorithm/rows.h"

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using Halide::Internal::Call;

Expr fused(const Expr &a, const Expr &b, const Expr &c) {
  return Call::make(a.type(), kFusedCall, {a, b, c}, Call::PureExtern);
}

Expr plus(const Expr &a, const Expr &b) {
  const std::optional<double> number = Halide::Internal::as_const_float(b);
  return number && *number == 0 && std::signbit(*number) ? a : a + b;
}

Expr compact(const Expr &value) { return Halide::Internal::common_subexpression_elimination(value); }

Expr Term::larger_bits(const Expr &a, const Expr &b) {
  const Halide::Type bits = a.type().with_code(Halide::Type::UInt);
  return reinterpret(a.type(), max(reinterpret(bits, a), reinterpret(bits, b)));
}

Compensated Term::joined(const Compensated &sum, const Expr &more) const {
  if (takes_largest) return {joined(sum.total, more), sum.excess};
  const Expr term = more - sum.excess, next = sum.total + term, error = (next - sum.total) - term;
  const Expr zero = Halide::Internal::make_zero(error.type());
  return {next, select(error * zero == zero, error, zero)};
}

Rows::Rows(const Conditions &kernel)
    : conditions_(kernel), signature_(signature_of(kernel)), has_long_formula_(is_long(kernel.form.op)) {
  for (const int i : signature().all()) {
    const Operand &operand = signature().tensors[i];
    const std::string prefix = !operand.is_output() ? "in" : operand.kind == Kind::kElement ? kOutputBuffer : "per";
    tensors_.push_back({operand, i, operand.dtype_in_kernel(kernel.dtype),
                        i == signature().main_output() ? prefix : prefix + "_" + operand.name});
  }
}

Halide::Type Rows::compute_type() const { return storage_type_of(compute_dtype(conditions_.dtype)); }

// A test in a CPU's loop would cost every call, so the extras have kernels of their own there.
bool Rows::is_left_out(const Tensor &tensor) const {
  return conditions_.target != Target::kCuda &&
         !tensors_in_kernel(signature(), dtype(), conditions_.form).has(tensor.index);
}

bool Rows::is_stored(const Expr &value) const {
  return std::ranges::any_of(stored_, [&](const Expr &other) { return other.same_as(value); });
}

Expr Rows::load(const std::string &name) {
  Expr &value = loaded_[name];
  if (value.defined()) return value;
  const std::span scalars = signature().scalars;
  if (const auto found = std::ranges::find(scalars, name, &Operand::name); found != scalars.end())
    return value = read_scalar(static_cast<int>(found - scalars.begin()));
  const Tensor &input = *tensor(name);
  if (is_left_out(input)) return value = Halide::Internal::make_const(compute_type(), input.if_absent);
  if (input.kind != Kind::kRow) inputs_.push_back(&input);
  value = read(input);
  if (input.kind == Kind::kElement && input.stored_as == dtype()) stored_.push_back(value);
  return value;
}

Expr Rows::stored(const Expr &value) { return is_stored(value) ? value : stored_.emplace_back(rounded(value)); }

Expr Rows::rounded_to(normkiln_dtype other, const Expr &value) const {
  return round_to(value, other, row_of(target()).converts_f16);
}

Rows::Rotated Rows::rotate(Fn /*rotation*/, const Expr & /*value*/) {
  throw std::logic_error("this kernel cannot rotate");
}

Expr Rows::sum_of_groups(const Term & /*term*/, bool /*of_magnitudes*/) {
  throw std::logic_error("this kernel has no groups");
}

Values Rows::averages(const std::string &name, const std::vector<Term> &terms) {
  Values result = sums(name, terms);
  for (Expr &sum : result) sum *= inverse_width();
  return result;
}

void Rows::store(const std::string &name, const Expr &value) {
  const Tensor &output = *tensor(name);
  if (is_left_out(output)) return;
  if (output.kind == Kind::kRow) return store_for_row(output, as_output(value));
  if (output.kind == Kind::kGroup) return store_for_groups(output, as_output(value));
  outputs_.insert(output.index == signature().main_output() ? outputs_.begin() : outputs_.end(),
                  {&output, as_output(value)});
}

Expr Rows::store_and_keep(const std::string &name, const Expr &value) {
  store(name, value);
  return value;
}

void Rows::sum_over_rows(const std::string &name, Term term) {
  for (Expr *part : {&term.value, &term.factor, &term.addend}) {
    if (part->defined()) *part = as_output(*part);
  }
  column_sums_.push_back({tensor(name), term});
}

}  // namespace normkiln::compiler

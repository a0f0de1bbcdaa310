#include "tools/verify/problem.h"

#include <cstring>
#include <numeric>

#include "runtime/abi/cuda_kernel.h"

namespace normkiln::verify {
namespace {

// FNV-1a.
uint64_t seed_of(std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 0x100000001b3;
  return hash;
}

// Nearly all inputs come from this loop, so it calls nothing. A centre of -0 keeps the sign of a zero.
[[gnu::flatten, gnu::noinline]] Random fill_run(Array &array, Problem::Run run, Random random, double centre,
                                                double deviation) {
  for (size_t i = 0; i < run.size; i++) array.set(run[i], centre + (deviation * random.bell()));
  return random;
}

Problem::Run elements_of(const Problem &p, int64_t row) {
  return {p.index(row, 0), p.index(0, 1), static_cast<size_t>(p.width())};
}

// An element has the same values in every layout.
void fill_randomly(Array &array, const Operand &operand, const Problem &p) {
  Random random(seed_of(operand.name));
  if (operand.kind != Kind::kElement) {
    const double centre = operand.kind == Kind::kColumn ? operand.if_absent : 1;
    fill_run(array, {0, 1, static_cast<size_t>(array.size())}, random, centre, 0.3);
    return;
  }
  const double scale = array.dtype() == NORMKILN_I8 ? 45 : 1;
  for (int64_t row = 0; row < p.rows(); row++) random = fill_run(array, elements_of(p, row), random, -0.0, scale);
}

bool same_values(const Operand &operand, const Problem &a, const Problem &b) {
  const Array &ours = a[operand.name], &theirs = b[operand.name];
  if (operand.kind != Kind::kElement || a.variant.pixels == b.variant.pixels || !ours || !theirs)
    return ours.same_bits(theirs);
  Array moved(theirs.dtype(), theirs.size());
  for (int64_t row = 0; row < a.rows(); row++) {
    const Problem::Run to = elements_of(a, row), from = elements_of(b, row);
    for (size_t i = 0; i < to.size; i++) std::memcpy(moved.data(to[i]), theirs.data(from[i]), size_of(moved.dtype()));
  }
  return ours.same_bits(moved);
}

bool is_eps(const compiler::Formula &formula, std::string_view name) {
  std::vector<bool> uses;  // the scalar
  for (const compiler::Node &node : formula.nodes) {
    if ((node.fn == compiler::Fn::kLayerNorm || node.fn == compiler::Fn::kRmsNorm) && uses[node.args[1]]) return true;
    uses.push_back(node.name == name || std::ranges::any_of(node.args, [&](int argument) { return uses[argument]; }));
  }
  return name.starts_with("eps");
}

}  // namespace

std::vector<Pass> passes_of(normkiln_op op) {
  return {kPasses.begin(), kPasses.begin() + (has_pass(op, Pass::kBackward) ? 2 : 1)};
}

int64_t width_for(normkiln_op op, int64_t width, Target target) {
  const Neighbours neighbours = signature_of(op, Pass::kForward).neighbours;
  const int64_t multiple = neighbours.width_multiple();
  width = (width + multiple - 1) / multiple * multiple;
  return target != Target::kCuda || fits_halves(neighbours, width) ? width : width + multiple;
}

// SplitMix64.
uint64_t Random::next() {
  uint64_t z = state_ += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// The sum of three uniform numbers of 21 bits.
double Random::bell() {
  constexpr uint64_t kMask = (1 << 21) - 1;
  const uint64_t bits = next();
  const auto sum = static_cast<int64_t>((bits & kMask) + ((bits >> 21) & kMask) + ((bits >> 42) & kMask));
  return (static_cast<double>(sum) * 0x1p-20) - 3;
}

Problem::Problem(normkiln_dtype dtype, int64_t rows, int64_t width, normkiln_dtype parameter_dtype, Placement placement,
                 const Variant &variant)
    : shape{rows, width}, variant(variant) {
  if (parameter_dtype == 0) parameter_dtype = compute_dtype(dtype);
  grouped_shape = {rows, width / signature(Pass::kForward).neighbours.width_multiple()};
  if (variant.pixels != 0) {
    grouped_images = {rows / variant.pixels, variant.pixels, grouped_shape[1]};
    image_shape = {rows / variant.pixels, variant.pixels, width};
    image_strides = {variant.pixels * width, 1, variant.pixels};
  }
  for (const Pass pass : passes_of(variant.op)) {
    for (const int i : signature(pass).all() - (variant.residual ? TensorSet() : signature(pass).extras)) {
      const Operand &operand = signature(pass).tensors[i];
      if (operand.offset == 0 || tensors[operand.name]) continue;
      add_tensor(operand, operand.dtype == DtypeRule::kEither ? parameter_dtype : operand.dtype_in_kernel(dtype),
                 placement, operand.shape_like < 0 ? operand.name : signature(pass).tensors[operand.shape_like].name);
    }
  }
}

void Problem::add_tensor(const Operand &operand, normkiln_dtype dtype, Placement placement,
                         const std::string &shape_like) {
  std::vector<int64_t> own = variant.leading.empty() ? std::vector{rows()} : variant.leading;
  if (operand.kind == Kind::kColumn) own.clear();
  if (variant.leading_of.contains(shape_like)) own = variant.leading_of.at(shape_like);
  own.push_back(operand.kind == Kind::kRow ? 1 : operand.kind == Kind::kGroup ? grouped_shape[1] : width());
  Array &array = tensors[operand.name] =
      Array(dtype, std::reduce(own.begin(), own.end(), int64_t{1}, std::multiplies()), placement);
  if (!variant.leading.empty()) shapes_[operand.name] = own;
  if (!operand.is_output()) fill_randomly(array, operand, *this);
}

const Array &Problem::operator[](const std::string &name) const {
  static const Array kAbsent;
  const auto found = tensors.find(name);
  return found == tensors.end() ? kAbsent : found->second;
}

// A norm's backward takes what its forward normalised, which after a residual is the sum.
const Array &Problem::tensor(Pass pass, int index) const {
  const bool takes_sum = is_norm(variant.op) && pass == Pass::kBackward && index == 0 && (*this)["sum"];
  return (*this)[takes_sum ? "sum" : signature(pass).tensors[index].name];
}

std::vector<const Array *> Problem::outputs(Pass pass) const {
  std::vector<const Array *> arrays;
  for (const int i : signature(pass).outputs()) arrays.push_back(&tensor(pass, i));
  return arrays;
}

void Problem::erase_outputs(Pass pass) const {
  for (const Array *output : outputs(pass)) std::ranges::fill(output->bytes(), std::byte{0xff});
}

int64_t Problem::bytes_moved(Pass pass) const {
  int64_t bytes = 0;
  for (const int i : (signature(pass).elements | signature(pass).grouped) & signature(pass).used_in[dtype() - 1])
    bytes += std::ssize(tensor(pass, i).bytes());
  return bytes;
}

double Problem::scalar(const std::string &name) const {
  if (scalars.contains(name)) return scalars.at(name);
  if (is_norm(variant.op)) return eps;
  const compiler::Formula &formula = compiler::find_op(variant.op)->formula(Pass::kForward, dtype());
  std::array<int, 2> earlier{};  // the others, and those that are an eps
  for (const Operand &operand : signature(Pass::kForward).scalars) {
    if (operand.name == name) break;
    earlier[is_eps(formula, operand.name) ? 1 : 0]++;
  }
  return is_eps(formula, name) ? eps * (1 + earlier[1]) : 0.7 + (0.4 * earlier[0]);
}

Problem::Run Problem::run_of(Pass pass, int index, int64_t row) const {
  const Operand &operand = signature(pass).tensors[index];
  const auto columns = static_cast<size_t>(width());
  if (operand.kind == Kind::kElement) return elements_of(*this, row);
  if (operand.kind == Kind::kGroup) return {row * grouped_shape[1], 1, static_cast<size_t>(grouped_shape[1])};
  int64_t group = operand.kind == Kind::kRow ? row : 0;
  if (const auto found = shapes_.find(operand.name); found != shapes_.end()) {
    const std::vector<int64_t> &own = found->second;
    group = 0;
    for (int64_t back = 1, step = 1; back < std::ssize(own); back++) {
      const int64_t size = own.rbegin()[back], of_x = variant.leading.rbegin()[back - 1];
      group += row % of_x % size * step;
      row /= of_x, step *= size;
    }
  }
  return operand.kind == Kind::kRow ? Run{group, 0, 1} : Run{group * width(), 1, columns};
}

// The forward's other elements are a tenth as large, and leave the first what is hard about it. An op file's keep their
// values in a plain row, where they reach more of its functions' ranges, and so do all of 8 bits.
void Problem::fill_row(int64_t row, double centre, double deviation) {
  Random random(row + 5);
  const Signature &forward = signature(Pass::kForward);
  for (const int i : forward.elements & forward.inputs) {
    Array &array = tensors[forward.tensors[i].name];
    if (!array || (i != 0 && !is_norm(variant.op) && (deviation == 1 || size_of(array.dtype()) == 1))) continue;
    random =
        fill_run(array, elements_of(*this, row), random, i == 0 ? centre : -0.0, i == 0 ? deviation : deviation / 10);
  }
}

void Problem::make_rows_awkward() {
  Array &x = tensors[signature(Pass::kForward).tensors[0].name];
  const bool f16 = x.dtype() == NORMKILN_F16;
  const double far = size_of(x.dtype()) == 2 ? 50 : 1e6;
  const std::array<std::array<double, 2>, 9> kinds = {
      {{0, 1}, {far, 1}, {0, 1}, {0.49, 1}, {-3, 1}, {0, f16 ? 1e4 : 3e14}, {1234.567, 0}, {1e-3, 1e-4}, {0, 0}}};
  for (int64_t row = 0; row < rows(); row++) {
    const auto [centre, deviation] = kinds[row % kinds.size()];
    fill_row(row, centre, deviation);
    if (row % kinds.size() == 2) x.set(index(row, row / 9 % width()), 3000);
  }
}

Arguments Problem::arguments(Pass pass) const {
  Arguments args(signature(pass));
  for (const Operand &operand : signature(pass).scalars) write_field(args.data(), operand.offset, scalar(operand.name));
  for (const int i : signature(pass).all()) {
    const Array &array = tensor(pass, i);
    const Kind kind = signature(pass).tensors[i].kind;
    if (!array) continue;
    if (!shapes_.empty()) {
      const std::vector<int64_t> &own = shapes_.at(signature(pass).tensors[i].name);
      args.set(i, {array.data(), array.dtype(), static_cast<int32_t>(own.size()), own.data(), nullptr});
    } else if (kind == Kind::kGroup) {
      const std::span own = variant.pixels != 0 ? std::span<const int64_t>(grouped_images) : grouped_shape;
      args.set(i, {array.data(), array.dtype(), static_cast<int32_t>(own.size()), own.data(), nullptr});
    } else if (kind == Kind::kElement && variant.pixels != 0) {
      args.set(i, {array.data(), array.dtype(), 3, image_shape.data(), image_strides.data()});
    } else {
      args.set(i, {array.data(), array.dtype(), kind == Kind::kElement ? 2 : 1, &shape[kind == Kind::kColumn ? 1 : 0],
                   nullptr});
    }
  }
  return args;
}

TensorSet Problem::overwritable(Pass pass) const {
  TensorSet inputs;
  for (const int i : signature(pass).inputs &signature(pass).used_in[dtype() - 1])
    inputs.add(i, signature(pass).tensors[i].overwritable && tensor(pass, i));
  return inputs;
}

Arguments Problem::arguments_in_place(Pass pass, int turn) const {
  Arguments args = arguments(pass);
  std::vector<int> inputs;
  for (const int i : overwritable(pass)) inputs.push_back(i);
  if (inputs.empty()) return args;
  std::ranges::rotate(inputs, inputs.begin() + (turn % std::ssize(inputs)));
  for (int i = signature(pass).main_output(); i >= 0; i--) {
    const Array &output = tensor(pass, i);
    const auto input = std::ranges::find(inputs, output.dtype(), [&](int in) { return tensor(pass, in).dtype(); });
    if (!(signature(pass).written & signature(pass).elements).has(i) || input == inputs.end()) continue;
    std::ranges::copy(tensor(pass, *input).bytes(), output.data());
    args.move(*input, output.data());
    inputs.erase(input);
  }
  return args;
}

bool Problem::same_in(const Problem &other, Role role) const {
  return std::ranges::all_of(passes_of(variant.op), [&](Pass pass) {
    return std::ranges::all_of(signature(pass).tensors, [&](const Operand &operand) {
      return operand.role != role || same_values(operand, *this, other);
    });
  });
}

bool Problem::same_rows(const Problem &other) const { return same_in(other, Role::kWritten); }
bool Problem::same_outputs(const Problem &other) const { return same_rows(other) && same_in(other, Role::kSummed); }

}  // namespace normkiln::verify

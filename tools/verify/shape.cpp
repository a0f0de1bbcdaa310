#include "tools/verify/shape.h"

#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "runtime/cpu/columns.h"
#include "runtime/cpu/tasks.h"

namespace normkiln::tools {
namespace {

bool is_left_out(const Operand &operand, const Habits &habits) {
  return operand.optional && operand.kind == Kind::kColumn && habits.parameters == Habits::kNone;
}

normkiln_dtype parameter_dtype(normkiln_dtype dtype, const Habits &habits) {
  return habits.parameters == Habits::kF32 ? compute_dtype(dtype) : dtype;
}

// A comma or a space, and what stands on each side of it.
struct Gap {
  std::string left, right;

  std::string before() const { return left.substr(left.find_last_of("xX") + 1); }
  std::string after() const { return right.substr(0, right.find_first_of("xX")); }
  bool is_beside_a_number() const { return before() == left || after() == right; }
  bool may_mark_thousands() const { return before().size() <= 3 && after().size() == 3; }
  bool marks_thousands() const { return may_mark_thousands() && right[0] == '0'; }
  // 8x768,512x768 is surely a list, and 8x50,257x768 or 8x32,768x64 hardly. Images, though, are often 7x7.
  bool is_ambiguous(bool channels_first) const {
    if (is_beside_a_number() || marks_thousands()) return true;
    if (channels_first || !may_mark_thousands()) return false;
    const int64_t width = std::strtol(before().c_str(), nullptr, 10), rows = std::strtol(after().c_str(), nullptr, 10);
    return width < 32 || width % 8 != 0 || ((1000 * width) + rows) % 2048 == 0;
  }
};

[[noreturn]] void refuse_with_readings(const std::vector<Gap> &gaps) {
  const auto as_shape = [](std::string item) {
    item.erase(0, std::min(item.find_first_not_of('0'), item.size() - 1));
    return item.find_first_of("xX") == std::string::npos ? "1x" + item : item;
  };
  std::string typed = gaps[0].left, one = typed, thousands = typed, several = as_shape(typed);
  for (const Gap &gap : gaps) {
    typed += "," + gap.right;
    one += (gap.is_beside_a_number() && !gap.marks_thousands() ? "x" : "") + gap.right;
    thousands += (gap.may_mark_thousands() ? "" : "x") + gap.right;
    const bool stays_ambiguous = Gap{as_shape(gap.left), as_shape(gap.right)}.is_ambiguous(false);
    several += (stays_ambiguous ? " --shape " : ",") + as_shape(gap.right);
  }
  throw std::runtime_error("--shape " + typed + " is ambiguous; write " + one + " for one shape, or " + several +
                           " for " + std::to_string(gaps.size() + 1) + " shapes" +
                           (thousands == one ? "" : ", or " + thousands + " if a comma marks thousands"));
}

}  // namespace

const std::vector<Habit> &all_habits() {
  static const std::vector<Habit> kHabits = {
      {"parameters", &Habits::parameters, {"f32", "same", "none"}, "Weight and bias in f32, in x's dtype, or absent"},
      {"statistics", &Habits::lacks_statistics, {"saved", "none"}, "Whether a norm's mean and rstd are passed"},
      {"memory", &Habits::from_malloc, {"aligned", "malloc"}, "Tensors at a page, or 16 bytes behind one"}};
  return kHabits;
}

std::string Shape::text() const {
  std::string text = sizes();
  for (const Habit &habit : all_habits()) {
    if (habits.*habit.member != 0) text += std::string(",") + habit.name + "=" + habit.values[habits.*habit.member];
  }
  return text;
}

void require_width(normkiln_op op, const Shape &shape) {
  if (width_for(op, shape.width) == shape.width) return;
  throw std::runtime_error(std::string(name_of(op)) + " needs a width that is a multiple of " +
                           std::to_string(width_for(op, 1)) + ", but the shape is " + shape.sizes());
}

Problem problem_for(const Case &call) {
  require_width(call.op, call.shape);
  const Habits &habits = call.shape.habits;
  Problem problem(call.dtype, call.shape.rows, call.shape.width, parameter_dtype(call.dtype, habits),
                  habits.from_malloc != 0 ? Placement::kAsFromMalloc : Placement::kStartsAtGuard, call.variant());
  for (const Pass pass : passes_of(call.op)) {
    for (const Operand &operand : problem.signature(pass).tensors) {
      const bool is_statistic = is_norm(call.op) && operand.kind == Kind::kRow;
      const bool is_of_forward = pass == Pass::kBackward && !operand.is_output();
      if ((is_left_out(operand, habits) && !is_of_forward) || (is_statistic && habits.lacks_statistics != 0))
        problem[operand.name] = Array();
    }
  }
  return problem;
}

Request request_for(const Machine &machine, const Conditions &family, const Shape &shape) {
  const Signature &signature = signature_of(family);
  Request request = plain_request(machine, signature, family.dtype, family.form, shape.rows, shape.width, shape.pixels);
  if (shape.habits.from_malloc != 0) request.address_bits |= 16;
  request.has_plain_columns = shape.pixels == 0 && std::ranges::all_of(signature.tensors, [&](const Operand &operand) {
                                const normkiln_dtype own = is_left_out(operand, shape.habits)
                                                               ? normkiln_dtype{}
                                                               : parameter_dtype(family.dtype, shape.habits);
                                return operand.kind != Kind::kColumn || is_plain_column(operand, own, family.dtype);
                              });
  return request;
}

Shape parse_shape(const std::string &text, bool channels_first) {
  constexpr int64_t kMostElements = int64_t{1} << 48;
  Shape shape = {1, 1};
  std::vector<int64_t> sizes;
  for (const char *next = text.data(), *end = next + text.size();; next++) {
    shape.rows *= shape.width;
    const auto [stop, error] = std::from_chars(next, end, shape.width);
    if (error != std::errc() || shape.width < 1 || (stop != end && *stop != 'x' && *stop != 'X')) {
      throw std::runtime_error("--shape is \"" + text + "\"; expected positive sizes such as 8192x768");
    }
    if (shape.width > kMostElements / shape.rows)
      throw std::runtime_error("--shape " + text + " has over 2^48 elements");
    sizes.push_back(shape.width);
    next = stop;
    if (stop == end) break;
  }
  if (channels_first) {
    if (sizes.size() < 3)
      throw std::runtime_error("--shape is " + text +
                               "; with --channels-first, expected images, channels and pixels, such as 32x96x56x56");
    const int64_t rows = shape.rows * shape.width / sizes[1];
    shape = {rows, sizes[1], rows / sizes[0]};
  }
  if (shape.width > NORMKILN_MAX_WIDTH) {
    throw std::runtime_error("--shape " + text + " is wider than the limit of " + std::to_string(NORMKILN_MAX_WIDTH));
  }
  return shape;
}

void refuse_ambiguous_shapes(const std::string &text, bool channels_first) {
  constexpr const char *kBetween = ", ()[]";
  std::vector<Gap> run;
  std::string last;
  for (size_t start = 0, end = 0; (start = text.find_first_not_of(kBetween, end)) != std::string::npos;) {
    end = text.find_first_of(kBetween, start);
    const std::string item = text.substr(start, end - start);
    // What is no shape at all has its own message.
    if (item.find_first_not_of("0123456789xX") != std::string::npos || item.front() > '9' || item.back() > '9') return;
    const Gap gap = {std::exchange(last, item), item};
    if (!gap.left.empty() && gap.is_ambiguous(channels_first)) {
      run.push_back(gap);
    } else if (!run.empty()) {
      break;
    }
  }
  if (!run.empty()) refuse_with_readings(run);
}

void require_form(normkiln_op op, bool residual, const std::vector<Pass> &passes) {
  if (is_norm(op)) return;
  const std::string name = name_of(op);
  if (residual)
    throw std::runtime_error("a residual is for layer_norm and rms_norm; " + name + " always takes all its inputs");
  if (std::ranges::none_of(passes, [&](Pass pass) { return has_pass(op, pass); }))
    throw std::runtime_error(name + " has no backward: " + compiler::find_op(op)->lacks_backward());
}

Selection::Selection(const Case &call) : dispatch(library_dispatch(call.op)), form(call.variant().form()) {
  const Shape &shape = call.shape;
  require_width(call.op, shape);
  const Signature &signature = signature_of(call.op, call.pass);
  expect_ok(dispatch.choose_target(signature, call.dtype, {form.op, form.extras}, target));
  dense = dispatch.family(target, call.pass, call.dtype, {form.op, form.extras});
  family = shape.width > 1 ? dispatch.family(target, call.pass, call.dtype, form) : dense;
  request = request_for(dispatch.machine, {.pass = call.pass, .dtype = call.dtype, .form = form}, shape);
  if (signature.summed.empty()) return;
  parts = cut_into_parts({shape.rows, shape.width}, call.threads, dispatch);
  request.splits_columns = parts.slices > 1;
  if (request.splits_columns) request.splits_columns = select(family, request, 1) != nullptr;
  if (!request.splits_columns) parts.slices = 1;
}

namespace {

std::span<const Kernel> cuda_family(const Case &call) {
  const bool across = call.shape.pixels >= kLeastPixelsPerStep && call.shape.width > 1;
  const std::span family = library_dispatch(call.op).family(Target::kCuda, call.pass, call.dtype, {call.op, 0, across});
  if (!family.empty()) return call.shape.pixels > 1 && call.shape.width > 1 ? family.last(1) : family;
  throw std::runtime_error(std::string("this library was built without CUDA ") + name_of(call.pass) + " kernels for " +
                           name_of(call.dtype) + " " + name_of(call.op));
}

Target gpu_for(std::span<const Kernel> family, int capability) {
  const Target gpu = best_gpu(family.back().conditions.gpus, capability);
  if (gpu != Target::kCuda) return gpu;
  throw std::runtime_error("this library was built without kernels for sm_" + std::to_string(capability));
}

}  // namespace

CudaSelection::CudaSelection(const Case &call)
    : family(cuda_family(call)),
      gpu(gpu_for(family, call.capability)),
      leader(select_cuda(family, call.shape.width, gpu)),
      chosen(select_for_rows(family, leader, call.shape.width, call.shape.rows, gpu)) {}

std::vector<Share> shares_of(const Case &call) {
  require_width(call.op, call.shape);
  if (call.device == NORMKILN_CUDA) return {{&CudaSelection(call).chosen, call.shape.rows}};
  Selection selection(call);
  select_first(selection.family, selection.request, call.shape.rows);
  Request for_copy = selection.request;
  for_copy.address_bits = kCannotStream;
  std::vector<Share> shares;
  for (int64_t left = call.shape.rows_at_once(); left > 0; left -= shares.back().rows) {
    const Kernel *kernel = select(selection.family, selection.request, left);
    if (kernel == nullptr) kernel = select(selection.dense, for_copy, left);
    shares.push_back({kernel, rows_taken(*kernel, left)});
  }
  return shares;
}

}  // namespace normkiln::tools

#include "tools/verify/shape.h"

#include <charconv>
#include <stdexcept>

namespace normkiln::tools {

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
  const Signature &signature = signature_of(call.op, call.pass);
  expect_ok(dispatch.choose_target(signature, call.dtype, {form.op, form.extras}, target));
  dense = dispatch.family(target, call.pass, call.dtype, {form.op, form.extras});
  family = shape.width > 1 ? dispatch.family(target, call.pass, call.dtype, form) : dense;
  request = plain_request(dispatch.machine, signature, call.dtype, form, shape.rows, shape.width, shape.pixels);
}

std::span<const Kernel> cuda_family(const Case &call) {
  const bool across = call.shape.pixels >= kLeastPixelsPerStep && call.shape.width > 1;
  const std::span family = library_dispatch(call.op).family(Target::kCuda, call.pass, call.dtype, {call.op, 0, across});
  if (!family.empty()) return call.shape.pixels > 1 && call.shape.width > 1 ? family.last(1) : family;
  throw std::runtime_error(std::string("this library was built without CUDA ") + name_of(call.pass) + " kernels for " +
                           name_of(call.dtype) + " " + name_of(call.op));
}

std::vector<Share> shares_of(const Case &call) {
  if (call.device == NORMKILN_CUDA) return {{&select_cuda(cuda_family(call), call.shape.width), call.shape.rows}};
  const Selection selection(call);
  Request for_copy = selection.request;
  for_copy.address_bits = kCannotStream;
  std::vector<Share> shares;
  for (int64_t left = call.shape.rows_at_once(); left > 0; left -= shares.back().rows) {
    const Kernel *kernel = select(selection.family, selection.request, left);
    if (kernel == nullptr) kernel = select(selection.dense, for_copy, left);
    shares.push_back({kernel, whole_steps(*kernel, left)});
  }
  return shares;
}

}  // namespace normkiln::tools

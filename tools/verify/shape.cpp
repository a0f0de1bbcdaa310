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

}  // namespace normkiln::tools

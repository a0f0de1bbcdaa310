// A call as the command line names it, and the kernels that it runs.
#pragma once

#include <string>
#include <vector>

#include "tools/verify/kernels.h"

namespace normkiln::tools {

using namespace normkiln::verify;

struct Shape {
  int64_t rows, width;
  int64_t pixels = 0;  // of an image, if the data is channels-first

  std::string text() const {
    const std::string sizes = std::to_string(pixels == 0 ? rows : rows / pixels) + "x" + std::to_string(width);
    return pixels == 0 ? sizes : sizes + "x" + std::to_string(pixels);
  }
  int64_t rows_at_once() const { return pixels == 0 ? rows : pixels; }
  auto operator<=>(const Shape &) const = default;
};

// Such as 8192x768 or 8x1024x768, whose last size is the width. A channels-first shape, such as 32x96x56x56, has it
// second.
Shape parse_shape(const std::string &text, bool channels_first);

// One kind of call.
struct Case {
  Shape shape;
  normkiln_dtype dtype;
  Pass pass;
  normkiln_op op;
  bool residual;
  normkiln_device device;

  Variant variant() const { return {op, residual, shape.pixels}; }
};

// Throws if the op has none of the passes, or takes no optional residual.
void require_form(normkiln_op op, bool residual, const std::vector<Pass> &passes);

// What the runtime would choose among, on the CPU and on CUDA.
struct Selection {
  explicit Selection(const Case &call);

  Dispatch dispatch;
  Form form;
  Target target{};
  std::span<const Kernel> family, dense;
  Request request{};
};

std::span<const Kernel> cuda_family(const Case &call);

// The kernels that an aligned call runs, with the rows that each takes: of each image, if it is channels-first.
struct Share {
  const Kernel *kernel;
  int64_t rows;
};
std::vector<Share> shares_of(const Case &call);

}  // namespace normkiln::tools

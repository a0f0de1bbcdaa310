// A call as the command line names it, and the kernels that it runs.
#pragma once

#include <string>
#include <vector>

#include "runtime/cpu/tasks.h"
#include "tools/verify/kernels.h"

namespace normkiln::tools {

using namespace normkiln::verify;

// How a caller passes its tensors. Each member is a flag, and a key in a file of shapes, whose values are below.
struct Habits {
  enum : int { kF32, kSame, kNone };
  int parameters = kF32;  // or f64 for f64
  int lacks_statistics = 0;
  int from_malloc = 0;

  auto operator<=>(const Habits &) const = default;
};

struct Habit {
  const char *name;
  int Habits::*member;
  std::vector<std::string> values;  // the default first
  const char *help;
};
const std::vector<Habit> &all_habits();

struct Shape {
  int64_t rows, width;
  int64_t pixels = 0;  // of an image, if the data is channels-first
  Habits habits = {};

  std::string sizes() const {
    const std::string sizes = std::to_string(pixels == 0 ? rows : rows / pixels) + "x" + std::to_string(width);
    return pixels == 0 ? sizes : sizes + "x" + std::to_string(pixels);
  }
  std::string text() const;  // with the habits that are not the default
  int64_t rows_at_once() const { return pixels == 0 ? rows : pixels; }
  auto operator<=>(const Shape &) const = default;
};

// Such as 8192x768 or 8x1024x768, whose last size is the width. A channels-first shape, such as 32x96x56x56, has it
// second.
Shape parse_shape(const std::string &text, bool channels_first);

// Commas and spaces part the shapes of one flag, but people also write them between the sizes of a shape, and before
// thousands. Throws, with each reading, if the text can mean either.
void refuse_ambiguous_shapes(const std::string &text, bool channels_first);

// One kind of call.
struct Case {
  Shape shape;
  normkiln_dtype dtype;
  Pass pass;
  normkiln_op op;
  bool residual;
  normkiln_device device;
  int threads = 1;
  int capability = row_of(kGpus.back()).capability;  // of the GPU

  Variant variant() const { return {op, residual, shape.pixels}; }
};

// The tensors of such a call.
Problem problem_for(const Case &call);

// What the runtime would ask of a kernel for it.
Request request_for(const Machine &machine, const Conditions &family, const Shape &shape);

// Throws if the op's rotations or groups do not fit the width.
void require_width(normkiln_op op, const Shape &shape);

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
  Parts parts = {1, 1, 1, 1, 1};  // of a backward that sums columns
};

struct CudaSelection {
  explicit CudaSelection(const Case &call);

  std::span<const Kernel> family;
  Target gpu;
  const Kernel &leader, &chosen;
};

// The kernels that a call runs, with the rows that each takes: of each image, if it is channels-first.
struct Share {
  const Kernel *kernel;
  int64_t rows;
};
std::vector<Share> shares_of(const Case &call);

}  // namespace normkiln::tools

// The tensors of one forward and backward call.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/verify/arguments.h"
#include "tools/verify/array.h"

namespace normkiln::verify {

// The same numbers on every platform, which the standard distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  uint64_t next();
  int64_t below(int64_t limit) { return static_cast<int64_t>(next() % limit); }
  double bell();  // nearly normal, with mean 0 and deviation 1

 private:
  uint64_t state_;
};

struct Variant {
  normkiln_op op = NORMKILN_LAYER_NORM;
  bool residual = false;  // with a sum, and with dsum
  int64_t pixels = 0;     // of an image of channels-first data, which divides the rows; 0: dense rows

  // For broadcasting, in dense rows: x's leading sizes, whose product is the rows, and those of the columns and row
  // inputs that have their own. {2, 1} makes a column of (2, 1, width), and a row of (2, 1, 1).
  std::vector<int64_t> leading = {};
  std::map<std::string, std::vector<int64_t>> leading_of = {};

  Form form() const { return {op, residual, pixels != 0}; }
};

std::vector<Pass> passes_of(normkiln_op op);

// The least from `width` on that the op takes there.
int64_t width_for(normkiln_op op, int64_t width, Target target = Target::kBaseline);

struct Problem {
  // It has each tensor of both passes. Columns have the compute dtype unless `parameter_dtype` is given. Inputs are
  // seeded and centred; outputs start as NaN. Assign Array() to a tensor to leave it out.
  Problem(normkiln_dtype dtype, int64_t rows, int64_t width, normkiln_dtype parameter_dtype = {},
          Placement placement = Placement::kEndsAtGuard, const Variant &variant = {});

  const Signature &signature(Pass pass) const { return signature_of(variant.op, pass); }
  Array &operator[](const std::string &name) { return tensors[name]; }
  const Array &operator[](const std::string &name) const;  // absent if the op has none
  const Array &tensor(Pass pass, int index) const;
  std::vector<const Array *> outputs(Pass pass) const;  // the main one last
  void erase_outputs(Pass pass) const;                  // back to NaN
  int64_t bytes_moved(Pass pass) const;

  // Each of an op's scalars has a value of its own, unless `scalars` gives one.
  double scalar(const std::string &name) const;

  // Where a tensor has its values for one row.
  struct Run {
    int64_t start, stride;
    size_t size;
    int64_t operator[](size_t column) const { return start + (static_cast<int64_t>(column) * stride); }
  };
  Run run_of(Pass pass, int index, int64_t row) const;

  normkiln_dtype dtype() const { return tensor(Pass::kForward, 0).dtype(); }
  int64_t rows() const { return shape[0]; }
  int64_t width() const { return shape[1]; }

  int64_t index(int64_t row, int64_t column) const {
    const int64_t pixels = variant.pixels;
    return pixels == 0 ? (row * width()) + column : (((row / pixels * width()) + column) * pixels) + (row % pixels);
  }

  void fill_row(int64_t row, double centre, double deviation);
  // Makes rows differ in what is hard about them: a far mean, an outlier, a large or a small scale, no variance.
  void make_rows_awkward();

  Arguments arguments(Pass pass) const;
  // Each element output starts as a copy of an input that it may overwrite, and takes its place. Each turn pairs them
  // differently.
  Arguments arguments_in_place(Pass pass, int turn = 0) const;
  int turns_in_place(Pass pass) const { return overwritable(pass).size(); }

  bool same_rows(const Problem &other) const;  // every output but the sums over the rows, in any layout
  bool same_outputs(const Problem &other) const;

  std::array<int64_t, 2> shape, grouped_shape{};
  Variant variant;
  std::array<int64_t, 3> image_shape{}, image_strides{}, grouped_images{};  // of the channels-first view
  double eps = 1e-5;  // of the first norm; the others' are multiples
  std::map<std::string, double> scalars;
  std::map<std::string, Array> tensors;

 private:
  void add_tensor(const Operand &operand, normkiln_dtype dtype, Placement placement, const std::string &shape_like);
  TensorSet overwritable(Pass pass) const;
  bool same_in(const Problem &other, Role role) const;

  std::map<std::string, std::vector<int64_t>> shapes_;  // of every tensor, if the variant has leading sizes
};

}  // namespace normkiln::verify

// The shipped library, and two of op files, in one program.
#include <normkiln/ops.h>

#include <cmath>
#include <cstdio>
#include <normkiln/normkiln.hpp>

#include "mine.h"
#include "twice.h"

namespace {

using normkiln::Shape;
using normkiln::Tensor;
using normkiln::View;
namespace ops = normkiln::ops;

int failures = 0;

void expect(bool holds, const char *promise) {
  if (!holds) failures += std::printf("FAILED: %s\n", promise);
}

bool is_near(const Tensor &tensor, const Shape &shape, float first) {
  return tensor && tensor.shape() == shape && std::abs(*tensor.data<float>() - first) < 1e-4F;
}

template <typename Call>
bool is_refused(Call call, normkiln_status status, const std::string &text) {
  try {
    call();
  } catch (const normkiln::Error &error) {
    return error.status() == status && std::string(error.what()).find(text) != std::string::npos;
  }
  return false;
}

}  // namespace

int main() {
  const std::vector<float> counting = {0, 1, 2, 3}, ones = {1, 1, 1, 1};
  const View x(counting.data(), {1, 2, 2}), one(ones.data(), {1, 2, 2}), weight(ones.data(), {2, 2});
  const Tensor gate({1, 2, 2});

  const auto [total, q, scale] = ops::add_rms_norm_i8(x, one, {}, 1e-6, 2);
  expect(is_near(total, x.shape(), 1) && is_near(scale, {1}, 1.46059F / 127), "elements and rows have their shapes");
  expect(q.dtype() == NORMKILN_I8 && q.data<int8_t>()[3] == 127, "an output has its own dtype");
  expect(std::get<1>(ops::add_rms_norm_f8(x, one, {}, 1e-6)).data<uint8_t>()[3] == 0x7e, "f8e4m3 reaches 448");
  expect(is_near(ops::scaled(one), x.shape(), 2), "one output comes alone");
  expect(is_near(normkiln::LayerNorm(2).forward(x), x.shape(), -1), "the norms are there too");

  const auto [sum, y] = ops::add_norm_gate(x, one, gate, weight, 1e-6, 2);
  const auto [dx, dresidual, dgate, dweight] =
      ops::add_norm_gate_backward({}, {}, gate, weight, 1e-6, sum, {}, {}, one, 2);
  expect(is_near(y, x.shape(), 0.18257F) && is_near(dweight, weight.shape(), 0.18257F), "a column has its gradient");
  expect(is_near(dx, x.shape(), 0.12172F) && is_near(dresidual, x.shape(), 0.12172F), "what is not read has one too");
  expect(is_near(dgate, x.shape(), 0.09129F), "gradients are in the order of the inputs");
  expect(!std::get<1>(ops::rms_norm_gemma_backward(x, {}, 1e-6, {}, one)), "an absent column has no gradient");

  normkiln_context cuda{};
  cuda.struct_size = sizeof(cuda);
  cuda.device = NORMKILN_CUDA;
  expect(is_refused([&] { ops::scaled(x, 1, &cuda); }, NORMKILN_INVALID_ARGUMENT, "CPU memory"), "CUDA is refused");
  expect(is_refused([&] { ops::scaled({}); }, NORMKILN_INVALID_ARGUMENT, "scaled: x"), "so is an absent input");
  expect(is_refused([&] { ops::layer_norm_i8(x, {}, {}, 0, 4); }, NORMKILN_SHAPE_MISMATCH, "layer_norm_i8: "),
         "and too many dimensions");
  return failures == 0 ? 0 : 1;
}

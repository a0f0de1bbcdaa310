// Normalises what another Halide library computes.
#include <HalideBuffer.h>

#include <normkiln/normkiln.hpp>

extern "C" int ramp(halide_buffer_t *);

int main() try {
  Halide::Runtime::Buffer<float> x(2);
  if (ramp(x) != 0) return 1;
  const normkiln::Tensor y = normkiln::LayerNorm(2, 0).forward(normkiln::View(x.data(), {2}));
  return y.data<float>()[0] == -1 && y.data<float>()[1] == 1 ? 0 : 1;
} catch (const std::exception &) {
  return 1;
}

// Compiled with -O3 and with the freedom to reorder sums, without which a compiler leaves them scalar.
#include "tools/bench/plain_loop.h"

#include <bit>

namespace normkiln::tools {

using namespace normkiln::verify;

namespace {

struct Call {
  const void *x, *weight, *bias;
  void *y;
  int64_t rows, width;
  float eps;
};

float widened(float value) { return value; }
float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

template <typename T>
T narrowed(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if constexpr (sizeof(T) == 2) return static_cast<T>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  return static_cast<T>(value);
}

// P is the type of the parameters.
template <typename T, typename P, bool kCentres, bool kHasParameters>
[[gnu::always_inline]] inline void normalise(const T *__restrict x, const P *__restrict weight,
                                             const P *__restrict bias, T *__restrict y, const Call call) {
  const int64_t width = call.width;
  for (int64_t row = 0; row < call.rows; row++, x += width, y += width) {
    float sum = 0, squares = 0;
    for (int64_t i = 0; kCentres && i < width; i++) sum += widened(x[i]);
    const float mean = sum / static_cast<float>(width);
    for (int64_t i = 0; i < width; i++) squares += (widened(x[i]) - mean) * (widened(x[i]) - mean);
    const float rstd = 1 / __builtin_sqrtf((squares / static_cast<float>(width)) + call.eps);
    for (int64_t i = 0; i < width; i++) {
      float value = (widened(x[i]) - mean) * rstd;
      if constexpr (kHasParameters) value *= widened(weight[i]);
      if constexpr (kHasParameters && kCentres) value += widened(bias[i]);
      y[i] = narrowed<T>(value);
    }
  }
}

template <typename T, typename P, bool kCentres, bool kHasParameters>
struct Loop {
  [[gnu::always_inline]] static void run(const Call &c) {
    normalise<T, P, kCentres, kHasParameters>(static_cast<const T *>(c.x), static_cast<const P *>(c.weight),
                                              static_cast<const P *>(c.bias), static_cast<T *>(c.y), c);
  }
  static void lowest(const Call &call) { run(call); }
#ifdef __x86_64__
  [[gnu::target("avx2,fma")]] static void avx2(const Call &call) { run(call); }
  [[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma")]] static void avx512(const Call &call) { run(call); }
#endif

  static auto compiled_for([[maybe_unused]] Target target) {
#ifdef __x86_64__
    if (target != Target::kBaseline) return target == Target::kAvx2 ? avx2 : avx512;
#endif
    return lowest;
  }
};

template <typename T, typename P, bool kHasParameters = true>
auto loop_for(normkiln_op op, Target target) {
  return op == NORMKILN_LAYER_NORM ? Loop<T, P, true, kHasParameters>::compiled_for(target)
                                   : Loop<T, P, false, kHasParameters>::compiled_for(target);
}

}  // namespace

std::optional<Peer> plain_loop(const Problem &problem, Pass pass) {
  const Variant &variant = problem.variant;
  const bool is_f32 = problem.dtype() == NORMKILN_F32;
  if (!is_norm(variant.op) || pass != Pass::kForward || variant.residual || variant.pixels != 0) return std::nullopt;
  if (!is_f32 && problem.dtype() != NORMKILN_BF16) return std::nullopt;
  const Array &weight = problem["weight"];
  const Target target = machine_for().best_target;
  const auto loop =
      !weight  ? (is_f32 ? loop_for<float, float, false> : loop_for<uint16_t, float, false>)(variant.op, target)
      : is_f32 ? loop_for<float, float>(variant.op, target)
      : weight.dtype() == NORMKILN_F32 ? loop_for<uint16_t, float>(variant.op, target)
                                       : loop_for<uint16_t, uint16_t>(variant.op, target);
  const Call call = {problem["x"].data(), weight.data(),   problem["bias"].data(),         problem["y"].data(),
                     problem.rows(),      problem.width(), static_cast<float>(problem.eps)};
  return Peer{[=] { loop(call); }, name_of(target)};
}

}  // namespace normkiln::tools

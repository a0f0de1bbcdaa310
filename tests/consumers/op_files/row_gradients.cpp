// The gradients of row outputs come last, so a call that has none of them need not know of them.
#include <cstdio>

#include "rows.h"

int main() {
  const float counting[] = {1, 2, 3, 4}, ones[] = {1, 1, 1, 1}, two = 2;
  const normkiln::View x(counting, {1, 4}), one(ones, {1, 4});
  using normkiln::ops::with_rows_backward;
  const auto plain = with_rows_backward({}, {}, {}, /*sum=*/x, {}, {}, {}, /*dsum=*/one, {}, 1, nullptr);
  const auto with_row = with_rows_backward(x, {}, {}, x, {}, {}, {}, one, {}, 1, nullptr, /*dm_=*/{&two, {1}});

  float dx[4];
  const int64_t shape[] = {1, 4};
  normkiln_with_rows_backward_args args{};
  args.struct_size = sizeof(args);
  args.x = args.sum = {counting, NORMKILN_F32, 2, shape, nullptr};
  args.dx = {dx, NORMKILN_F32, 2, shape, nullptr};
  args.dm_ = {&two, NORMKILN_F32, 1, shape, nullptr};
  static_assert(offsetof(decltype(args), accumulate) < offsetof(decltype(args), do_));
  if (normkiln_with_rows_backward(&args, nullptr) != NORMKILN_OK) return std::puts(normkiln_last_error()), 1;
  return plain[0].data<float>()[3] == 1 && with_row[0].data<float>()[3] == 5 && dx[3] == 4 ? 0 : 1;
}

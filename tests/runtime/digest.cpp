// Prints the target that runs, and then a digest of every output for many shapes. tests/runtime/same_bits compares
// them.
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>

#include "tools/verify/kernels.h"

namespace {

using namespace normkiln::verify;

uint64_t digest_of(const Problem &p) {
  uint64_t digest = 0;
  for (const Array *output : {&p.y, &p.mean, &p.rstd, &p.dx, &p.dweight, &p.dbias, &p.sum}) {
    for (int64_t i = 0; i < output->size(); i++) {
      const double value = (*output)[i];
      digest = Random(digest ^ (std::isnan(value) ? 1 : std::bit_cast<uint64_t>(value))).next();
    }
  }
  return digest;
}

void print_digest(normkiln_dtype dtype, int64_t rows, int64_t width, const Variant &variant = {}) {
  Problem problem(dtype, rows, width, width % 2 == 0 ? dtype : compute_dtype(dtype), Placement::kStartsAtGuard,
                  variant);
  problem.make_rows_awkward();
  problem.fill_row(9, 0, dtype == NORMKILN_F16 ? 1e-6 : 1e-40);  // subnormal
  if (width % 5 == 0) problem.x.set(problem.index(10, 0), INFINITY);
  const normkiln_forward_args forward = problem.forward_args();
  const normkiln_backward_args backward = problem.backward_args();
  expect_ok(normkiln_forward(&forward, nullptr));
  expect_ok(normkiln_backward(&backward, nullptr));
  std::printf("%s %" PRId64 "x%" PRId64 " %016" PRIx64 "\n", name_of(dtype), rows, width, digest_of(problem));
}

}  // namespace

int main() {
  std::printf("%s\n", name_of(library_dispatch().machine.best_target));
  for (const normkiln_dtype dtype : kDtypes) {
    for (int64_t width = 1; width <= 130; width++) print_digest(dtype, 37, width);
    for (const int64_t width : {255, 256, 511, 768, 1001, 1024, 2048, 2049, 2079, 2080, 4096, 9001})
      print_digest(dtype, 13, width);
    for (const int64_t width : {3, 20, 32, 45, 96, 250, 2115}) {
      for (const normkiln_op op : kOps) {
        for (const Variant &variant : {Variant{op}, Variant{op, true}, Variant{op, false, 83}})
          print_digest(dtype, 83, width, variant);
      }
    }
    print_digest(dtype, 700, 41);  // several chunks of rows
  }
}

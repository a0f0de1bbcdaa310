// Prints the target that runs, and then digests of every output for many shapes:  digest [cuda|few]
// `few` takes fewer widths, for a run under emulation.
// same_bits compares them between targets, and the norms' with those of the release, in tests/released.
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>

#include "tools/verify/kernels.h"

namespace {

using namespace normkiln::verify;

constexpr std::array kOutputs = {"y", "mean", "rstd", "dx", "dweight", "dbias", "sum"};

uint64_t digest_of(const Problem &problem, uint64_t digest) {
  std::vector<const char *> names(kOutputs.begin(), kOutputs.end());
  if (!is_norm(problem.variant.op)) {
    names.clear();
    for (const Pass pass : passes_of(problem.variant.op)) {
      for (const int i : problem.signature(pass).outputs()) names.push_back(problem.signature(pass).tensors[i].name);
    }
  }
  for (const char *name : names) {
    const Array &output = problem[name];
    for (int64_t i = 0; i < output.size(); i++)
      digest = Random(digest ^ (std::isnan(output[i]) ? 1 : std::bit_cast<uint64_t>(output[i]))).next();
  }
  return digest;
}

int64_t widest = INT64_MAX;

// One line, for several widths.
void print_digest(normkiln_device device, normkiln_dtype dtype, int64_t rows, const std::vector<int64_t> &widths,
                  const Variant &variant = {}) {
  uint64_t digest = 0;
  for (int64_t width : widths) {
    width = width_for(variant.op, width);
    if (width > widest) continue;
    Problem problem(dtype, rows, width, width % 16 == 0 || width % 4 == 2 ? dtype : compute_dtype(dtype),
                    Placement::kStartsAtGuard, variant);
    problem.make_rows_awkward();
    problem.fill_row(9, 0, dtype == NORMKILN_F16 ? 1e-6 : 1e-40);  // subnormal
    if (width % 5 == 0) problem["x"].set(problem.index(10, 0), INFINITY);
    for (const Pass pass : passes_of(variant.op)) run(problem, pass, library_dispatch(variant.op, device));
    digest = digest_of(problem, digest);
  }
  std::printf("%s%s%s %s, %" PRId64 " rows of %" PRId64 " to %" PRId64 ": %016" PRIx64 "\n", name_of(variant.op),
              variant.residual ? " residual" : "", variant.pixels != 0 ? " channels-first" : "", name_of(dtype), rows,
              widths.front(), widths.back(), digest);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): an error should end it
int main(int argc, char **argv) {
  const std::string_view mode = argc > 1 ? argv[1] : "";
  const bool cuda = mode == "cuda";
  if (mode == "few") widest = 512;
  const normkiln_device device = cuda ? NORMKILN_CUDA : NORMKILN_CPU;
  std::printf("%s\n", name_of(machine_for(device).best_target));
  std::vector<int64_t> narrow;
  for (int64_t width = 1; width <= 130; width += mode.empty() ? 1 : 7) narrow.push_back(width);
  for (const normkiln_dtype dtype : kDtypes) {
    print_digest(device, dtype, 37, narrow);
    print_digest(device, dtype, 13, {255, 256, 511, 768, 1001, 1024, 2048, 2049, 2079, 2080, 4096, 9001});
    for (const normkiln_op op : kNorms) {
      for (const Variant &variant : {Variant{op}, Variant{op, true}, Variant{op, false, 83}})
        print_digest(device, dtype, 83, {3, 20, 32, 45, 96, 250, cuda ? 1288 : 2115}, variant);
    }
    for (const int64_t rows : {200, 700}) print_digest(device, dtype, rows, {41});  // two chunks of rows, and several
  }
  // On CUDA there is no second target to compare with, and only the norms' bits are kept, in tests/cuda.
  for (const normkiln_op op : library_ops()) {
    if (is_norm(op) || cuda) continue;
    Variant broadcast = {.op = op, .leading = {2, 150}};
    const Signature &signature = signature_of(op, Pass::kForward);
    broadcast.leading_of[signature.tensors[*signature.columns].name] = {2, 1};
    for (const normkiln_dtype dtype : usual_dtypes({op})) {
      print_digest(device, dtype, 19, {3, 20, 32, 45, 250, 2115}, {op});
      print_digest(device, dtype, 300, {41}, broadcast);
    }
  }
}

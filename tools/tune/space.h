// What can be tuned, and what can be varied. One more key or knob of the schedule format is one more line here.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/abi/kernel.h"

namespace normkiln::tune {

using namespace normkiln::internal;
using nlohmann::json;

// Says what kind of call a shape is for. It is a key in a file of shapes and in an entry, and a flag.
struct CallKey {
  std::string name;
  std::vector<std::string> values;
  std::vector<std::string> defaults;
};

inline std::vector<CallKey> call_keys() {
  return {
      {"op", {"layer_norm", "rms_norm"}, {"layer_norm"}},
      {"pass", {"forward", "backward"}, {"forward", "backward"}},
      {"dtype", {"f32", "f16", "bf16", "f64"}, {"f32"}},
  };
}

// The values worth trying, with similar ones side by side. The first is what the compiler takes if the knob is left
// out, or null if that is no constant. The compiler's parser says which combinations are valid.
struct Knob {
  std::string name;
  std::vector<json> values;
};

inline std::vector<Knob> knobs_of(Target target, const Form &form = {}) {
  if (target == Target::kCuda) {
    return {
        {"access", {nullptr, "scalar"}},
        {"threads_per_row", {nullptr, 1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512}},
        {"rows_per_block", {nullptr, 1, 2, 4, 8, 16, 32, 64, 128}},
        {"blocks_per_sm", {nullptr, 1, 2, 3, 4, 5, 6, 8, 12, 16}},
        {"shared_sums", {0, 1, 2}},
        {"prefetch", {"none", "l2"}},
    };
  }
  if (form.channels_first != 0) {
    return {
        {"rows_per_step", {16, 32, 64}},
        {"prefetch", {"none", "l1", "l2"}},
        {"prefetch_rows", {nullptr, 32, 64, 128, 256}},
        {"prefetch_early", {0, 16, 32}},
        {"prefetch_output", {false, true}},
        {"stores", {"normal", "streaming"}},
    };
  }
  return {
      {"rows_per_step", {1, 2, 4, 8, 16, 32}},
      {"sum_rows", {1, 2, 4, 8}},
      {"sum_sweeps", {1, 2}},
      {"write_rows", {1, 2, 4, 8}},
      {"unroll", {1, 2, 3, 4, 8}},
      {"prefetch", {"none", "l1", "l2"}},
      {"prefetch_rows", {nullptr, 2, 4, 8, 16, 32, 64}},
      {"prefetch_bytes", {0, 2048, 4096, 8192, 16384}},
      {"prefetch_early", {0, 8, 12, 16, 32}},
      {"prefetch_output", {false, true}},
      {"stores", {"normal", "streaming"}},
  };
}

}  // namespace normkiln::tune

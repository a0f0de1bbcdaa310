// Jobs and schedule files for a made-up AVX2 machine.
#pragma once

#include "generators/spec/kernel_list.h"
#include "tools/tune/search/tune_job.h"

namespace normkiln::tune {

constexpr Machine kMachine = {Target::kAvx2, 16 << 20};

inline const Document &shipped() {
  static const Document kShipped(compiler::read_json_file(SCHEDULES_DIR "/x86-avx2.json"), "shipped.json");
  return kShipped;
}

inline Document file_of(const std::vector<json> &entries = {}) {
  return {document_of(entries, Target::kAvx2), "my.json"};
}

inline json entry(const char *more) {
  json result = {{"op", "layer_norm"}, {"pass", "forward"}, {"dtypes", {"f32"}}};
  result.update(json::parse(more));
  return result;
}

inline std::vector<Job> jobs(const std::vector<Shape> &shapes, const std::vector<std::string> &ranges = {}) {
  std::vector<json> list;
  std::ranges::transform(shapes, back_inserter(list),
                         [](Shape s) { return json{{"rows", s.rows}, {"width", s.width}}; });
  const json choices = {{"op", {"layer_norm"}}, {"pass", {"forward"}}, {"dtype", {"f32"}}};
  return jobs_of(calls_of(list, choices), parse_width_ranges(ranges), kMachine);
}

}  // namespace normkiln::tune

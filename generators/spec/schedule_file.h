// A schedule file, as docs/schedules.md describes it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxEntries = 1024;

// An entry gives a kernel for each of its ops and dtypes and, on a CPU, for each class of widths that its range reaches
// into. One for "*" has none if no op file has its pass.
struct Entry {
  enum class Reach { kExactWidth, kConditional, kGeneral };
  Reach reach;
  std::vector<KernelSpec> kernels;
  bool is_for_every_op_file = false;
};

struct ScheduleFile {
  std::string path;
  Target target;
  std::vector<Entry> entries;
  GpuSet gpus = 0;
};

// Throws a std::runtime_error that names the file and the place in it. The first two also print warnings.
ScheduleFile read_schedule_file(const std::string &path);
ScheduleFile read_schedule_text(std::string_view text, const std::string &path);
ScheduleFile read_schedule(const nlohmann::json &document, const std::string &path);

}  // namespace normkiln::compiler

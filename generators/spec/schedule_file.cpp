#include "generators/spec/schedule_file.h"

#include <bit>

#include "generators/spec/cuda_schedule.h"

namespace normkiln::compiler {
namespace {

constexpr int kMaxRowsTogether = 8;
constexpr int kMaxUnroll = 32;
constexpr int kMaxUnrolledGroups = 64;
constexpr int kMaxPrefetchRows = 256, kMaxPrefetchBytes = 65536;
constexpr int64_t kMaxNamedRows = 1'000'000'000'000;

template <typename T, size_t N, typename Name>
T one_of(const JsonPlace &place, const std::array<T, N> &values, Name name) {
  std::vector<std::string> names;
  names.reserve(N);
  for (const T value : values) names.emplace_back(name(value));
  return values[place.choice(names)];
}

template <typename T, size_t N>
T one_of(const JsonPlace &place, const std::array<T, N> &values) {
  return one_of(place, values, [](T value) { return name_of(value); });
}

template <typename T, size_t N>
std::vector<T> some_of(const std::vector<JsonPlace> &places, const std::array<T, N> &values, const std::string &what) {
  std::vector<T> chosen;
  for (const JsonPlace &place : places) {
    chosen.push_back(one_of(place, values));
    if (std::ranges::count(chosen, chosen.back()) > 1) place.refuse("this " + what + " is repeated");
  }
  return chosen;
}

Range read_range(const JsonPlace &entry, const std::string &key, Range range, int64_t limit) {
  if (!entry.has(key)) return range;
  const JsonPlace place = entry[key];
  if (!place.is_object()) return {place.integer(1, limit), place.integer(1, limit)};
  place.expect_keys({"min", "max"});
  if (place.has("min")) range.min = place["min"].integer(1, limit);
  if (place.has("max")) range.max = place["max"].integer(1, limit);
  if (range.min > range.max) place.refuse("min is larger than max");
  return range;
}

int read_rows(const JsonPlace &schedule, const std::string &key, int min, int max) {
  const int rows = schedule.integer_or(key, min, max, min);
  if (!std::has_single_bit(static_cast<unsigned>(rows))) {
    schedule[key].refuse("expected a power of two, but got " + std::to_string(rows));
  }
  return rows;
}

int read_rows_together(const JsonPlace &schedule, const std::string &key, const KernelSpec &spec) {
  const int rows = read_rows(schedule, key, 1, kMaxRowsTogether);
  if (rows > spec.conditions.rows_per_step) {
    schedule[key].refuse(std::to_string(rows) + " is more than rows_per_step, which is " +
                         std::to_string(spec.conditions.rows_per_step));
  }
  if (rows * spec.schedule.unroll > kMaxUnrolledGroups) {
    schedule[key].refuse(key + " times unroll is more than " + std::to_string(kMaxUnrolledGroups));
  }
  return rows;
}

void read_schedule(const JsonPlace &place, KernelSpec &spec) {
  place.expect_keys({"rows_per_step", "sum_rows", "sum_sweeps", "write_rows", "unroll", "prefetch", "prefetch_rows",
                     "prefetch_bytes", "prefetch_early", "prefetch_output", "stores"});
  Conditions &conditions = spec.conditions;
  Schedule &schedule = spec.schedule;
  if (conditions.form.channels_first == 0) {
    conditions.rows_per_step = read_rows(place, "rows_per_step", 1, kMaxRowsPerStep);
  } else {
    conditions.rows_per_step = read_rows(place, "rows_per_step", kLeastPixelsPerStep, kMostPixelsPerStep);
    for (const char *key : {"sum_rows", "sum_sweeps", "write_rows", "unroll", "prefetch_bytes"}) {
      if (place.has(key)) place[key].refuse("is not for a channels-first kernel");
    }
  }
  if (conditions.rows_per_step > conditions.rows.max) {
    place["rows_per_step"].refuse("the entry takes at most " + std::to_string(conditions.rows.max) + " rows");
  }
  schedule.unroll = place.integer_or("unroll", 1, kMaxUnroll, 1);
  schedule.sum_rows = read_rows_together(place, "sum_rows", spec);
  schedule.sum_sweeps = place.integer_or("sum_sweeps", 1, 2, 1);
  schedule.write_rows = read_rows_together(place, "write_rows", spec);

  if (place.has("prefetch")) schedule.prefetch = static_cast<Prefetch>(place["prefetch"].choice({"none", "l1", "l2"}));
  for (const char *key : {"prefetch_rows", "prefetch_bytes", "prefetch_early"}) {
    if (place.has(key) && schedule.prefetch == Prefetch::kNone) place[key].refuse(R"(needs "prefetch": "l1" or "l2")");
  }
  schedule.prefetch_rows = place.integer_or("prefetch_rows", 1, kMaxPrefetchRows, conditions.rows_per_step);
  schedule.prefetch_bytes = place.integer_or("prefetch_bytes", 0, kMaxPrefetchBytes, 0);
  schedule.prefetch_early = place.integer_or("prefetch_early", 0, kLargestGroup, 0);
  schedule.prefetch_output = place.is_true("prefetch_output");

  if (!place.has("stores") || place["stores"].choice({"normal", "streaming"}) == 0) return;
  conditions.streams = schedule.write_rows > 1 || conditions.form.channels_first != 0 ? kCacheLine : kStreamedBlock;
  if (schedule.prefetch_output) place["prefetch_output"].refuse("streaming stores go around the cache that this fills");
  if (conditions.width.max < kLargestGroup) place["stores"].refuse("streaming needs a width of 32 or more");
  conditions.width.min = std::max<int64_t>(conditions.width.min, kLargestGroup);
}

void check_streaming(const JsonPlace &stores, const Conditions &c) {
  const int64_t multiple = c.streams / size_of(c.dtype);
  const bool across = c.form.channels_first != 0;
  if (across ? c.rows_per_step >= multiple : c.width.max / multiple * multiple >= c.width.min) return;
  stores.refuse(std::string("streaming ") + name_of(c.dtype) + " needs a " + (across ? "rows_per_step" : "width") +
                " that is a multiple of " + std::to_string(multiple) +
                (!across && c.streams == kCacheLine ? ", or a write_rows of 1" : ""));
}

std::string range_name(const std::string &letter, Range range, Range any) {
  if (range == any) return "";
  std::string from = "_" + letter + std::to_string(range.min);
  if (range.min == range.max) return from;
  return from + (range.max == any.max ? "up" : "to" + std::to_string(range.max));
}

// Spells out every condition, so two kernels with one name would take the same calls.
std::string kernel_name(const Conditions &c) {
  std::string name =
      std::string(name_of(c.form.op)) + "_" + name_of(c.pass) + "_" + name_of(c.dtype) + "_" + name_of(c.target);
  if (c.form.extras != 0) name += "_residual";
  if (c.form.channels_first != 0) name += "_channels_first";
  name += range_name("n", c.width, kAnyWidth) + range_name("m", c.rows, kAnyRows);
  if (c.footprint != Footprint::kAny) name += c.footprint == Footprint::kFitsCache ? "_small" : "_large";
  if (c.streams != 0) name += "_streaming" + std::to_string(c.streams);
  if (c.access == Access::kScalar) name += "_scalar";
  if (c.rows_per_step > 1) name += "_r" + std::to_string(c.rows_per_step);
  return name;
}

void add_width_classes(const KernelSpec &spec, std::vector<KernelSpec> &kernels) {
  for (const Range width_class : kWidthClasses) {
    KernelSpec kernel = spec;
    Range &width = kernel.conditions.width;
    width = {std::max(width.min, width_class.min), std::min(width.max, width_class.max)};
    if (width.min > width.max) continue;
    kernel.name = kernel_name(kernel.conditions);
    kernels.push_back(kernel);
  }
}

Entry read_entry(const JsonPlace &place, const ScheduleFile &file) {
  place.expect_keys({"op", "pass", "dtypes", "residual", "channels_first", "width", "rows", "exceeds_cache", "schedule",
                     "measured_on"});
  if (place.has("measured_on")) place["measured_on"].text();
  KernelSpec spec;
  spec.file = file.path;
  spec.entry = place.place();
  Conditions &conditions = spec.conditions;
  conditions.target = file.target;
  conditions.form.extras = place.is_true("residual") ? 1 : 0;
  conditions.form.channels_first = place.is_true("channels_first") ? 1 : 0;
  conditions.pass = one_of(place["pass"], kPasses);
  conditions.width = read_range(place, "width", kAnyWidth, kAnyWidth.max);
  conditions.rows = read_range(place, "rows", kAnyRows, kMaxNamedRows);
  if (place.has("exceeds_cache")) {
    conditions.footprint = place["exceeds_cache"].boolean() ? Footprint::kExceedsCache : Footprint::kFitsCache;
  }
  const bool cuda = file.target == Target::kCuda;
  if (!cuda && conditions.form.channels_first != 0) conditions.rows_per_step = kLeastPixelsPerStep;
  if (!cuda && place.has("schedule")) read_schedule(place["schedule"], spec);

  Entry entry{Entry::Reach::kConditional, {}};
  if (conditions.width.min == conditions.width.max) entry.reach = Entry::Reach::kExactWidth;
  if (conditions.width == kAnyWidth && conditions.rows == kAnyRows && conditions.footprint == Footprint::kAny) {
    entry.reach = Entry::Reach::kGeneral;
  }
  const JsonPlace op = place["op"];
  const std::vector<normkiln_dtype> dtypes = some_of(place["dtypes"].elements(1, kDtypes.size()), kDtypes, "dtype");
  for (const normkiln_op each : some_of(op.is_array() ? op.elements(1, kOps.size()) : std::vector{op}, kOps, "op")) {
    for (const normkiln_dtype dtype : dtypes) {
      conditions.form.op = each;
      conditions.dtype = dtype;
      if (conditions.streams != 0) check_streaming(place["schedule"]["stores"], conditions);
      if (cuda) {
        read_cuda_entry(place, spec);
        spec.name = kernel_name(conditions);
        entry.kernels.push_back(spec);
      } else {
        add_width_classes(spec, entry.kernels);
      }
    }
  }
  return entry;
}

}  // namespace

ScheduleFile read_schedule_file(const std::string &path) { return read_schedule(read_json_file(path), path); }

ScheduleFile read_schedule(const nlohmann::json &document, const std::string &path) {
  const JsonPlace top(document, path);
  top.expect_version(kFormatVersion);
  top.expect_keys({"$schema", "version", "target", "kernels"});
  if (top.has("$schema")) top["$schema"].text();
  ScheduleFile file{path, one_of(top["target"], kTargets, file_name_of), {}};
  for (const JsonPlace &entry : top["kernels"].elements(0, kMaxEntries))
    file.entries.push_back(read_entry(entry, file));
  return file;
}

}  // namespace normkiln::compiler

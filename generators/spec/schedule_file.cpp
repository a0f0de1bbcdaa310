#include "generators/spec/schedule_file.h"

#include <iostream>
#include <set>

#include "generators/spec/json_file.h"
#include "generators/spec/kept_rows.h"
#include "generators/spec/knobs.h"

namespace normkiln::compiler {
namespace {

constexpr int64_t kMaxNamedRows = 1'000'000'000'000;

template <typename T, size_t N>
T one_of(const JsonPlace &place, const std::array<T, N> &values, const char *(*name)(T) = name_of) {
  std::vector<std::string> names(N);
  std::ranges::transform(values, names.begin(), name);
  return values[place.choice(names)];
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

void check_for_cuda(const JsonPlace &entry, const Conditions &c) {
  if (c.rows != kAnyRows && (c.pass != Pass::kForward || c.width == kAnyWidth))
    entry["rows"].refuse("on CUDA, is for a forward with a width");
  if (c.footprint != Footprint::kAny) entry["exceeds_cache"].refuse("is not for CUDA");
  if (c.form.extras != 0) entry["residual"].refuse("is not for CUDA, where every kernel takes a residual");
  if (c.width == kAnyWidth) return;
  if (c.form.channels_first != 0) entry["width"].refuse("on CUDA, channels-first has only the general kernel");
  if (c.dtype == NORMKILN_F64) entry["dtypes"].refuse("on CUDA, f64 has only the general kernel");
  const bool may_tile = entry.has("schedule") && entry["schedule"].is_object() &&
                        entry["schedule"].has("columns_per_thread") &&
                        entry["schedule"]["columns_per_thread"].integer(0, kMostColumnsPerThread) != 0;
  if (c.width.max > kMostResidentWidth && !may_tile) {
    entry["width"].refuse("on CUDA, expected a width or a max of at most " + std::to_string(kMostResidentWidth) +
                          ", or a columns_per_thread in the schedule");
  }
}

void check_follower(const JsonPlace &rows, const KernelSpec &spec) {
  const Conditions &c = spec.conditions;
  if (c.access != Access::kVector || !holds_a_row(c, spec.cuda.threads_per_row))
    rows.refuse("on CUDA, a max needs vector accesses, and threads that hold the widest row");
  const int vectors =
      spec.cuda.threads_per_row * spec.cuda.rows_per_block * columns_per_thread(spec) / columns_per_access(c);
  if (vectors <= kMostVectorsOfFollower) return;
  rows.refuse("on CUDA, a max allows a block " + std::to_string(kMostVectorsOfFollower) +
              " vectors, but this one has " + std::to_string(vectors));
}

void check_split(const JsonPlace &place, Conditions &c) {
  if (c.pass != Pass::kBackward || c.target == Target::kCuda || c.form.channels_first != 0)
    place.refuse("is for a backward on the CPU that is not channels-first");
  if (c.streams != 0) place.refuse(R"(needs "normal" stores)");
  c.width.min = std::max<int64_t>(c.width.min, 2 * int64_t{kNarrowestSlice});
  if (c.width.min > c.width.max) place.refuse("needs a width of " + std::to_string(2 * kNarrowestSlice) + " or more");
}

std::string range_name(const std::string &letter, Range range, Range any) {
  if (range == any) return "";
  std::string from = "_" + letter + std::to_string(range.min);
  if (range.min == range.max) return from;
  return from + (range.max == any.max ? "up" : "to" + std::to_string(range.max));
}

// Spells out every condition, so two kernels with one name would take the same calls.
std::string kernel_name(const Conditions &c) {
  std::string name = std::string(signature_of(c.form.op, Pass::kForward).name) + "_" + name_of(c.pass) + "_" +
                     name_of(c.dtype) + "_" + name_of(c.target);
  for (const Target gpu : kGpus) {
    if (c.gpus == gpus_of(gpu)) name += std::string("_") + name_of(gpu);
  }
  if (is_wide(c.form.op)) name += "_with_f32";
  if (c.form.extras != 0) name += "_residual";
  if (c.form.channels_first != 0) name += "_channels_first";
  name += range_name("n", c.width, kAnyWidth) + range_name("m", c.rows, kAnyRows);
  if (c.footprint != Footprint::kAny) name += c.footprint == Footprint::kFitsCache ? "_small" : "_large";
  if (c.vendor != Vendor::kAny) name += std::string("_") + name_of(c.vendor);
  if (c.splits_columns != 0) name += "_split";
  if (c.streams != 0) name += c.streams == kStaged ? "_staged" : "_streaming" + std::to_string(c.streams);
  if (c.reads_in_place != 0) name += "_in_place";
  if (c.access == Access::kScalar) name += "_scalar";
  if (c.max_idle_percent != 100)
    name += "_c" + std::to_string(c.columns_per_thread) + "_idle" + std::to_string(c.max_idle_percent);
  if (c.step > 1) name += "_r" + std::to_string(c.step);
  if (c.row_multiple > 1 && !needs_whole_steps(c)) name += "by" + std::to_string(c.row_multiple);
  return name;
}

// Sets what follows from the op's rotations and groups, or says why this kernel cannot have them.
std::string fit_to_neighbours(KernelSpec &spec) {
  Conditions &c = spec.conditions;
  const Neighbours neighbours = signature_of(c).neighbours;
  if (!neighbours.any()) return "";
  if (c.form.channels_first != 0 || c.splits_columns != 0) return "neither channels_first nor split_columns";
  if (c.target != Target::kCuda) return "";
  const int adjacent = adjacent_columns(neighbours, c.dtype);
  c.least_threads = static_cast<int16_t>(threads_of_neighbours(neighbours, adjacent));
  c.halves = neighbours.halves ? 1 : 0;
  if (c.access == Access::kGeneral) return "";
  if (c.access == Access::kScalar) return "vector accesses";
  if (columns_per_access(c) != adjacent)
    return std::string("the general kernel for groups of this size in ") + name_of(c.dtype);
  return spec.cuda.threads_per_row >= c.least_threads
             ? ""
             : "at least " + std::to_string(c.least_threads) + " threads_per_row";
}

int16_t scratch_rows_of(const KernelSpec &spec) {
  const Conditions &c = spec.conditions;
  if (c.target == Target::kCuda) {
    const bool is_tiled = !holds_a_row(c, spec.cuda.threads_per_row);
    return static_cast<int16_t>(is_tiled && !signature_of(c).summed.empty() ? most_values_of_a_row(c) : 0);
  }
  if (is_norm(c.form.op) || c.form.channels_first != 0 || c.splits_columns != 0) return 0;
  const Formula &formula = find_op(c.form.op)->formula(c.pass, c.dtype);
  const bool has_routines = is_long(c.form.op);
  const size_t rows = rows_for_neighbours(formula, has_routines) + keeping_of(c).in_scratch.size();
  return static_cast<int16_t>(spec.schedule.sums_ahead ? 2 * rows : rows);
}

void add_kernels(const KernelSpec &spec, bool cuda, Entry &entry) {
  const Conditions &c = spec.conditions;
  // Without sums over the rows there are no chunks, and threads share the rows as they like.
  if (c.splits_columns != 0 && signature_of(c).summed.empty()) return;
  const bool takes_all =
      c.width == kAnyWidth && c.rows == kAnyRows && c.footprint == Footprint::kAny && c.vendor == Vendor::kAny;
  if (takes_all) entry.reach = Entry::Reach::kGeneral;
  if (c.width.min == c.width.max) entry.reach = Entry::Reach::kExactWidth;
  for (const Range widths : cuda ? std::span(&kAnyWidth, 1) : kWidthClasses) {
    KernelSpec kernel = spec;
    kernel.conditions.width = {std::max(c.width.min, widths.min), std::min(c.width.max, widths.max)};
    kernel.name = kernel_name(kernel.conditions);
    if (has_a_width(kernel.conditions)) entry.kernels.push_back(kernel);
  }
}

normkiln_op read_op_name(const JsonPlace &place, Pass pass, const std::vector<normkiln_dtype> &dtypes) {
  const std::vector<normkiln_op> ops = known_ops();
  std::vector<std::string> names(ops.size());
  std::ranges::transform(ops, names.begin(), [](normkiln_op op) { return name_of(op); });
  const auto found = std::ranges::find(names, place.text());
  if (found == names.end()) {
    place.refuse("unknown op " + in_quotes(place.text()) + "; " + advice(place.text(), names) +
                 " (for an op of your own, pass its op file too)");
  }
  const normkiln_op op = ops[found - names.begin()];
  if (!has_pass(op, pass)) place.refuse(*found + " has no backward: " + find_op(op)->lacks_backward());
  for (const normkiln_dtype dtype : dtypes) {
    if (!has_dtype(op, dtype))
      place.refuse(*found + " is for f16 and bf16 alone; remove " + name_of(dtype) + " from dtypes");
  }
  return op;
}

std::vector<normkiln_op> read_entry_ops(const JsonPlace &place, const Conditions &c,
                                        const std::vector<normkiln_dtype> &dtypes, Entry &entry,
                                        std::vector<normkiln_op> &named) {
  const JsonPlace list = place["op"];
  std::vector<normkiln_op> ops;
  std::set<std::string> seen;
  for (const JsonPlace &name : list.is_array() ? list.elements(1, kMaxEntries) : std::vector{list}) {
    if (!seen.insert(name.text()).second) name.refuse("this op is repeated");
    if (name.text() != "*") ops.push_back(read_op_name(name, c.pass, dtypes));
  }
  entry.is_for_every_op_file = seen.contains("*");
  named = ops;
  if (c.form.extras != 0 && (entry.is_for_every_op_file || !std::ranges::all_of(ops, is_norm))) {
    place["residual"].refuse("is for layer_norm and rms_norm alone; an op file's kernels always take all its inputs");
  }
  if (!entry.is_for_every_op_file) return ops;
  for (const normkiln_op op : known_ops()) {
    if (!is_norm(op) && has_pass(op, c.pass) && !seen.contains(name_of(op))) ops.push_back(op);
  }
  return ops;
}

Conditions read_conditions(const JsonPlace &place, const ScheduleFile &file) {
  Conditions conditions;
  conditions.target = file.target;
  conditions.form.extras = place.is_true("residual") ? 1 : 0;
  conditions.form.channels_first = place.is_true("channels_first") ? 1 : 0;
  conditions.pass = one_of(place["pass"], kPasses);
  conditions.width = read_range(place, "width", kAnyWidth, kAnyWidth.max);
  // The general kernels have no knobs, so they are the same for all GPUs.
  conditions.gpus = conditions.width == kAnyWidth ? gpus_of(file.target) : file.gpus;
  conditions.rows = read_range(place, "rows", kAnyRows, kMaxNamedRows);
  if (place.has("exceeds_cache")) {
    conditions.footprint = place["exceeds_cache"].boolean() ? Footprint::kExceedsCache : Footprint::kFitsCache;
  }
  if (place.has("vendor")) {
    if (architecture_of(file.target) != Architecture::kX86) place["vendor"].refuse("is for x86 alone");
    conditions.vendor = one_of(place["vendor"], kVendors);
  }
  conditions.splits_columns = place.is_true("split_columns") ? 1 : 0;
  return conditions;
}

Entry read_entry(const JsonPlace &place, const ScheduleFile &file) {
  place.expect_keys({"op", "pass", "dtypes", "residual", "channels_first", "width", "rows", "exceeds_cache", "vendor",
                     "split_columns", "schedule", "measured_on"});
  if (place.has("measured_on")) place["measured_on"].text();
  KernelSpec spec;
  spec.file = file.path;
  spec.entry = place.place();
  Conditions &conditions = spec.conditions = read_conditions(place, file);
  const bool cuda = architecture_of(file.target) == Architecture::kGpu;
  const nlohmann::json no_knobs = nlohmann::json::object();

  Entry entry{Entry::Reach::kConditional, {}};
  const std::vector<normkiln_dtype> dtypes = some_of(place["dtypes"].elements(1, kDtypes.size()), kDtypes, "dtype");
  std::vector<normkiln_op> named;
  const std::vector<normkiln_op> ops = read_entry_ops(place, conditions, dtypes, entry, named);
  // An entry without ops is checked all the same.
  for (const normkiln_op op : ops.empty() ? std::vector{NORMKILN_LAYER_NORM} : ops) {
    for (const normkiln_dtype dtype : dtypes) {
      if (!has_dtype(op, dtype)) continue;
      conditions.form.op = op;
      conditions.dtype = dtype;
      if (cuda) check_for_cuda(place, conditions);
      KernelSpec kernel = spec;
      read_knobs(place.has("schedule") ? place["schedule"] : JsonPlace(no_knobs, file.path), kernel);
      if (cuda && is_follower(conditions)) check_follower(place["rows"], kernel);
      if (conditions.splits_columns != 0) check_split(place["split_columns"], kernel.conditions);
      const std::string need = fit_to_neighbours(kernel);
      if (!need.empty() && std::ranges::count(named, op) == 0) continue;
      if (!need.empty()) place.refuse(std::string(name_of(op)) + " has rotations or groups, so it takes " + need);
      kernel.conditions.scratch_rows = scratch_rows_of(kernel);
      add_kernels(kernel, cuda, entry);
    }
  }
  if (ops.empty()) entry.kernels.clear();
  return entry;
}

}  // namespace

ScheduleFile read_schedule_file(const std::string &path) { return read_schedule_text(read_json_text(path), path); }

ScheduleFile read_schedule_text(std::string_view text, const std::string &path) {
  ScheduleFile file = read_schedule(parse_json(text, path), path);
  for (const Entry &entry : file.entries) {
    if (entry.kernels.empty()) continue;
    const KernelSpec &kernel = entry.kernels[0];
    if (kernel.conditions.rows.max >= kernel.conditions.row_multiple) continue;
    std::cerr << path << ": " << kernel.entry << ".rows: warning: this entry never runs, since a channels-first call "
              << "of under " << kLeastPixelsPerStep << " rows is copied for a dense kernel\n";
  }
  return file;
}

ScheduleFile read_schedule(const nlohmann::json &document, const std::string &path) {
  const JsonPlace top(document, path);
  top.expect_version(kFormatVersion);
  top.expect_keys({"$schema", "version", "target", "kernels"});
  if (top.has("$schema")) top["$schema"].text();
  const Target named = one_of(top["target"], kTargetsAndGpus, file_name_of);
  ScheduleFile file{path, std::min(named, Target::kCuda), {}, gpus_of(named)};
  for (const JsonPlace &entry : top["kernels"].elements(0, kMaxEntries))
    file.entries.push_back(read_entry(entry, file));
  return file;
}

}  // namespace normkiln::compiler

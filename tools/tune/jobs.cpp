#include "tools/tune/jobs.h"

#include <charconv>
#include <cstdio>
#include <map>
#include <optional>
#include <set>

#include "generators/spec/op/op_file.h"
#include "tools/os/clock.h"
#include "tools/tune/document.h"

namespace normkiln::tune {
namespace {

constexpr int kShapesVersion = 1;
constexpr int64_t kMostRowsOfShape = int64_t{1} << 30;

std::vector<std::string> names_of(const auto &values) {
  std::vector<std::string> names(values.size());
  std::ranges::transform(values, names.begin(), [](auto value) { return name_of(value); });
  return names;
}

// The shape with each choice of the keys that it lacks.
std::vector<json> with_choices(const json &shape, const std::vector<CallKey> &keys, const json &choices) {
  std::vector<json> calls(1, shape);
  for (const CallKey &key : keys) {
    const auto values = choices.find(key.name);
    if (values == choices.end() || values->empty() || shape.contains(key.name)) continue;
    for (json &call : std::exchange(calls, {})) {
      for (size_t i = 0; i + 1 < values->size(); i++) calls.emplace_back(call)[key.name] = (*values)[i];
      calls.emplace_back(std::move(call))[key.name] = values->back();
    }
  }
  return calls;
}

// The compiler's reader is too slow for thousands of entries, but they differ in little beside their widths.
class EntryReader {
 public:
  explicit EntryReader(Target target) : target_(target) {}

  Conditions read(json entry) {
    const json width = std::exchange(entry["width"], compiler::kMaxGroupSize);  // which every op takes
    const auto [place, is_new] = known_.try_emplace(entry.dump());
    if (is_new) place->second = conditions_of(entry, target_);
    Conditions conditions = place->second;
    conditions.width = width.is_number() ? Range{width, width}
                                         : Range{width.value("min", kAnyWidth.min), width.value("max", kAnyWidth.max)};
    return conditions;
  }

 private:
  Target target_;
  std::map<std::string, Conditions> known_;
};

json entry_for(json call, const std::vector<Range> &ranges, const Machine &machine, EntryReader &reader) {
  const int64_t rows = call["rows"], width = call["width"];
  call["dtypes"] = json::array({call["dtype"]});
  if (call.contains("pixels")) call["channels_first"] = true;
  if (!call.value("residual", false) || machine.best_target == Target::kCuda) call.erase("residual");
  for (const char *key : {"dtype", "rows", "pixels"}) call.erase(key);
  for (const tools::Habit &habit : tools::all_habits()) call.erase(habit.name);
  if (machine.best_target == Target::kCuda && call["dtypes"][0] == name_of(NORMKILN_F64))
    throw std::runtime_error("on CUDA, f64 has only the general kernel, which cannot be tuned");
  if (machine.best_target == Target::kCuda && width > compiler::kMostResidentWidth) {
    throw std::runtime_error("width " + std::to_string(width) + " cannot be tuned; the limit on CUDA is " +
                             std::to_string(compiler::kMostResidentWidth));
  }
  for (Range range : ranges) {
    if (machine.best_target == Target::kCuda) range.max = std::min<int64_t>(range.max, compiler::kMostResidentWidth);
    if (range.contains(width)) call["width"] = width_key(range);
  }
  const Conditions conditions = reader.read(call);
  if (conditions.target == Target::kCuda) {
    const bool can_follow = conditions.pass == Pass::kForward && conditions.access == Access::kVector &&
                            width % columns_per_access(conditions) == 0 && conditions.width.min > kWarp &&
                            conditions.width.max <= int64_t{kMostVectorsOfFollower} * columns_per_access(conditions);
    if (rows <= kFewCudaRows && can_follow) call["rows"] = {{"max", kFewCudaRows}};
    return call;
  }
  if (rows <= kFewRows) call["rows"] = {{"max", kFewRows}};
  call["exceeds_cache"] =
      exceeds_cache(machine, signature_of(conditions), conditions.dtype, conditions.form, rows * width);
  return call;
}

}  // namespace

std::vector<CallKey> call_keys() {
  std::vector<normkiln_op> ops = compiler::known_ops();
  std::erase_if(ops, compiler::is_private);
  std::vector<CallKey> keys = {{"op", names_of(ops), "layer_norm, or the first op of --library"},
                               {"pass", names_of(kPasses), "both"},
                               {"dtype", names_of(kDtypes), "f32"}};
  for (const tools::Habit &habit : tools::all_habits()) keys.push_back({habit.name, habit.values, habit.values[0]});
  return keys;
}

std::vector<json> calls_of(const std::vector<json> &shapes, const json &choices) {
  const std::vector<CallKey> keys = call_keys();
  std::map<std::string, normkiln_op> ops;
  for (const normkiln_op op : compiler::known_ops()) ops.emplace(name_of(op), op);
  std::set<std::string> seen_shapes, seen;
  std::vector<json> calls;
  std::optional<normkiln_op> without_backward;
  for (const json &shape : shapes) {
    may_stop();
    if (!seen_shapes.insert(shape.dump()).second) continue;
    for (json &call : with_choices(shape, keys, choices)) {
      const normkiln_op op = ops.at(call["op"]);
      tools::require_form(op, call.value("residual", false), {Pass::kForward});
      tools::require_width(op, {call["rows"], call["width"]});
      if (call["pass"] == name_of(Pass::kBackward) && !has_pass(op, Pass::kBackward)) {
        without_backward = without_backward.value_or(op);
      } else if (seen.insert(call.dump()).second) {
        calls.push_back(std::move(call));
      }
      if (calls.size() <= kMostShapes) continue;
      throw std::runtime_error("the shapes, dtypes and passes make over " + std::to_string(kMostShapes) +
                               " different calls");
    }
  }
  if (calls.empty() && without_backward) tools::require_form(*without_backward, false, {Pass::kBackward});
  return calls;
}

std::vector<json> read_shapes(const compiler::JsonPlace &list) {
  const std::vector<CallKey> keys = call_keys();
  std::vector<std::string> names = {"rows", "width", "residual", "pixels"};
  for (const CallKey &key : keys) names.push_back(key.name);
  std::vector<json> shapes;
  for (const compiler::JsonPlace &place : list.elements(1, compiler::kMaxFileBytes)) {
    may_stop();
    place.expect_keys(names);
    json shape = {{"rows", place["rows"].integer(1, kMostRowsOfShape)},
                  {"width", place["width"].integer(1, kAnyWidth.max)}};
    if (place.has("residual")) shape["residual"] = place["residual"].boolean();
    if (place.has("pixels")) {
      const int64_t pixels = shape["pixels"] = place["pixels"].integer(1, kMostRowsOfShape);
      if (shape["rows"].get<int64_t>() % pixels != 0)
        place["pixels"].refuse("expected a divisor of rows, which counts the pixels of all images");
    }
    for (const CallKey &key : keys) {
      if (place.has(key.name)) shape[key.name] = key.values[place[key.name].choice(key.values)];
    }
    shapes.push_back(std::move(shape));
  }
  return shapes;
}

std::vector<json> read_shapes_file(const std::string &path) {
  const json document = compiler::read_json_file(path);
  const compiler::JsonPlace top(document, path);
  top.expect_version(kShapesVersion);
  top.expect_keys({"version", "shapes"});
  return read_shapes(top["shapes"]);
}

std::vector<Range> parse_width_ranges(const std::vector<std::string> &texts) {
  std::vector<Range> ranges;
  for (const std::string &text : texts) {
    Range range = {0, kAnyWidth.max};
    const char *end = text.data() + text.size(), *dash = std::from_chars(text.data(), end, range.min).ptr;
    const bool whole = *dash == '-' && std::from_chars(dash + 1, end, range.max).ptr == end;
    if (!whole || range.min < 1 || range.min > range.max || range.max > kAnyWidth.max) {
      throw std::runtime_error(
          "--width-range is \"" + text +
          "\"; expected widths such as 256-511, or 512- for no end, with no comma inside a number");
    }
    if (std::ranges::any_of(ranges, [&](Range other) { return overlap(range, other); })) {
      throw std::runtime_error("--width-range " + text + " overlaps another");
    }
    ranges.push_back(range);
  }
  return ranges;
}

bool Job::takes(const Conditions &kernel, Shape shape, int64_t rows_at_hand) const {
  if (kernel.target == Target::kCuda) {  // few rows that the job has no limit for go to a leader
    return cuda_obstacle(kernel, shape.width) == Obstacle::kNone && kernel.rows.contains(shape.rows) &&
           (!is_follower(kernel) || is_follower(conditions));
  }
  Request request = request_for({}, conditions, shape);
  request.vendor = vendor;
  request.exceeds_cache = conditions.footprint == Footprint::kExceedsCache;
  return obstacle(kernel, request, rows_at_hand) == Obstacle::kNone;
}

std::string Job::op_text() const {
  return name_of(conditions.form.op) + std::string(conditions.form.extras != 0 ? " residual" : "");
}

std::string Job::title() const {
  const Range width = conditions.width;
  std::string text = op_text() + (conditions.form.channels_first != 0 ? " channels-first " : " ") +
                     name_of(conditions.pass) + " " + name_of(conditions.dtype) + ", width " +
                     std::to_string(width.min);
  if (width.max != width.min) text += width.max == kAnyWidth.max ? " up" : " to " + std::to_string(width.max);
  if (conditions.rows != kAnyRows) text += ", up to " + std::to_string(conditions.rows.max) + " rows";
  return conditions.footprint == Footprint::kExceedsCache ? text + ", beyond the cache" : text;
}

std::string Job::shapes_text() const {
  std::string text;
  for (const Shape shape : shapes) text += (text.empty() ? "" : " ") + shape.text();
  return text;
}

std::vector<Job> jobs_of(const std::vector<json> &calls, const std::vector<Range> &ranges, const Machine &machine) {
  std::map<json, std::set<std::pair<int64_t, Shape>>> groups;  // by width
  EntryReader reader(machine.best_target);
  for (const json &call : calls) {
    const int64_t rows = call["rows"], width = call["width"], pixels = call.value("pixels", int64_t{0});
    if (pixels != 0 && (pixels < kLeastPixelsPerStep || width == 1 || machine.best_target == Target::kCuda)) {
      std::fprintf(stderr, "%s is left out: no channels-first kernel with knobs would take it\n",
                   Shape{rows, width, pixels}.text().c_str());
    } else {
      Shape shape = {rows, width, pixels};
      for (const tools::Habit &habit : tools::all_habits()) {
        const auto value = std::ranges::find(habit.values, call.value(habit.name, habit.values[0]));
        shape.habits.*habit.member = static_cast<int>(value - habit.values.begin());
      }
      groups[entry_for(call, ranges, machine, reader)].emplace(width, shape);
    }
  }
  std::vector<Job> jobs;
  for (const auto &[entry, group] : groups) {
    const std::vector sizes(group.begin(), group.end());
    const size_t kept = std::min(sizes.size(), kMostShapesOfJob);
    Job job = {entry, reader.read(entry), {}, sizes.size() - kept, machine.vendor};
    for (size_t i = 0; i < kept; i++)
      job.shapes.push_back(sizes[i == 0 ? 0 : i * (sizes.size() - 1) / (kept - 1)].second);
    jobs.push_back(std::move(job));
  }
  std::ranges::stable_sort(jobs, {}, [](const Job &job) { return sort_key(job.conditions); });
  return jobs;
}

}  // namespace normkiln::tune

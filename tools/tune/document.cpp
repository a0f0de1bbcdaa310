#include "tools/tune/document.h"

#include "generators/spec/kernel_list.h"
#include "generators/spec/kernel_spec.h"
#include "tools/os/clock.h"

namespace normkiln::tune {

using compiler::Entry;
using compiler::KernelSpec;

namespace {

constexpr size_t kMostEntriesOfJob = 24;

bool same_family(const Conditions &a, const Conditions &b) { return family_of(a) == family_of(b); }

bool share_calls(const Conditions &a, const Conditions &b) {
  const bool any = a.footprint == Footprint::kAny || b.footprint == Footprint::kAny;
  return same_family(a, b) && a.splits_columns == b.splits_columns && overlap(a.width, b.width) &&
         (any || a.footprint == b.footprint);
}

// The whole of what an entry's kernels take, for its first dtype.
Conditions span_of(const Entry &entry) {
  if (entry.kernels.empty()) throw std::runtime_error("the op takes none of the entry's widths");
  Conditions conditions = entry.kernels.front().conditions;
  conditions.width.max = entry.kernels.back().conditions.width.max;
  return conditions;
}

Entry read_one_entry(const json &entry, Target target) {
  return compiler::read_schedule(document_of({entry}, target), "the candidate").entries[0];
}

}  // namespace

json width_key(Range range) {
  if (range.min == range.max) return range.min;
  json key = json::object();
  if (range.min != kAnyWidth.min) key["min"] = range.min;
  if (range.max != kAnyWidth.max) key["max"] = range.max;
  return key;
}

json document_of(const std::vector<json> &entries, Target target) {
  return {{"version", compiler::kFormatVersion}, {"target", file_name_of(target)}, {"kernels", entries}};
}

Conditions conditions_of(const json &entry, Target target) { return span_of(read_one_entry(entry, target)); }

bool is_accepted(const json &entry, Target target) {
  try {
    conditions_of(entry, target);
    return true;
  } catch (const std::runtime_error &) {
    return false;
  }
}

Document::Document(json contents, const std::string &path)
    : contents_(std::move(contents)), file_(compiler::read_schedule(contents_, path)) {
  for (Entry &entry : file_.entries) {  // new entries are for the file's GPUs, whichever those are
    for (KernelSpec &kernel : entry.kernels) kernel.conditions.gpus = gpus_of(target());
  }
  compiler::LibraryContents alone;
  alone.own = {file_};
  compiler::order_kernels(alone);
}

bool Document::is_full() const { return file_.entries.size() + kMostEntriesOfJob > compiler::kMaxEntries; }

// Of the entries that reach into these widths.
const std::vector<Document::Choice> &Document::in_order(const Job &job, Range widths) const {
  const Conditions &wanted = job.conditions;
  const auto is_wanted = [&](const KernelSpec &kernel) {
    const Conditions &c = kernel.conditions;
    return same_family(c, wanted) && c.splits_columns == 0 && (c.vendor == Vendor::kAny || c.vendor == job.vendor);
  };
  const auto reaches = [&](const KernelSpec &k) { return overlap(k.conditions.width, widths) && is_wanted(k); };
  std::vector<size_t> indices;
  for (size_t i = 0; i < file_.entries.size(); i++) {
    if (std::ranges::any_of(file_.entries[i].kernels, reaches)) indices.push_back(i);
  }
  const auto [place, is_new] = orders_.try_emplace({family_of(wanted), job.vendor, indices});
  std::vector<Choice> &choices = place->second;
  if (!is_new) return choices;
  compiler::LibraryContents library = {
      {{file_.path, target(), {}}}, {}, true, {target()}, {wanted.pass}, {wanted.dtype}, {wanted.form.op}};
  for (const size_t i : indices) {
    const Entry &entry = file_.entries[i];
    Entry &part = library.own[0].entries.emplace_back(Entry{entry.reach, {}, entry.is_for_every_op_file});
    std::ranges::copy_if(entry.kernels, std::back_inserter(part.kernels), is_wanted);
    for (KernelSpec &kernel : part.kernels) kernel.entry = "kernels[" + std::to_string(i) + "]";  // edits move entries
  }
  for (const KernelSpec &kernel : compiler::order_kernels(library)) {
    const size_t index = std::stoul(kernel.entry.substr(kernel.entry.find('[') + 1));
    choices.push_back({kernel.conditions, index, file_.entries[index].reach == Entry::Reach::kGeneral});
  }
  return choices;
}

std::vector<Document::Choice> Document::choices(const Job &job, const Document &shipped) const {
  may_stop();
  std::vector<Choice> choices = in_order(job, job.conditions.width);
  for (Choice &choice : choices) choice.is_own = true;
  std::ranges::copy(shipped.in_order(job, kAnyWidth), std::back_inserter(choices));
  // Threads and strides cut a call into parts, so any number of rows can be at hand. Steps are powers of two.
  for (const Shape shape : job.shapes) {
    const int64_t most = std::min<int64_t>(shape.rows_at_once(), kMostPixelsPerStep);
    for (int64_t rows = 1; rows <= most; rows *= 2) {
      const auto found = std::ranges::find_if(choices, [&](const Choice &choice) {
        return choice.conditions.width.contains(shape.width) && job.takes(choice.conditions, shape, rows);
      });
      if (found == choices.end()) continue;  // pixels that are copied for a dense kernel
      Choice &chosen = *found;
      if (std::ranges::count(chosen.widths_reached, shape.width) == 0) chosen.widths_reached.push_back(shape.width);
      chosen.leads = chosen.leads || 2 * rows > most;
    }
  }
  return choices;
}

// For this kernel's op, dtype and widths alone.
json Document::entry_of(const Choice &choice, const Job &job, const Document &shipped) const {
  json entry = (choice.is_own ? *this : shipped).contents_["kernels"][choice.index];
  for (const char *key : {"op", "dtypes"}) entry[key] = job.entry[key];
  entry.erase("vendor");
  if (choice.conditions.width != kAnyWidth) entry["width"] = width_key(choice.conditions.width);
  return entry;
}

Plan Document::plan(const Job &job, const Document &shipped, bool with_general) const {
  Plan plan;
  for (const Choice &choice : choices(job, shipped)) {
    if (choice.widths_reached.empty() && !(with_general && choice.is_general)) continue;
    json entry = entry_of(choice, job, shipped);
    for (const char *key : {"exceeds_cache", "measured_on"}) entry.erase(key);
    if (target() != Target::kCuda || !is_follower(choice.conditions)) entry.erase("rows");
    if (entry["schedule"].empty()) entry.erase("schedule");
    plan.push_back({choice.conditions, entry});
  }
  return plan;
}

std::vector<json> Document::schedules(const Job &job, const Document &shipped) const {
  std::vector<json> schedules;
  for (const Choice &choice : choices(job, shipped)) {
    if (choice.leads) schedules.push_back(entry_of(choice, job, shipped).value("schedule", json::object()));
  }
  return schedules;
}

// Only the new entries are read, so that an edit costs little in a long file.
void Document::splice(size_t index, size_t erased, const std::vector<json> &entries, const std::vector<Entry> &read) {
  const auto replace = [&](auto &list, const auto &items) {
    const auto first = list.begin() + static_cast<ptrdiff_t>(index);
    list.insert(list.erase(first, first + static_cast<ptrdiff_t>(erased)), items.begin(), items.end());
  };
  replace(contents_["kernels"].get_ref<json::array_t &>(), entries);
  replace(file_.entries, read);
  orders_.clear();
}

// The entry goes before `latest`, and after every earlier one that it could take calls from. Within those bounds, the
// tuner's entries follow the user's, and are sorted.
void Document::insert(const json &entry, const Entry &read, size_t latest) {
  const Conditions added = span_of(read);
  size_t place = 0;
  for (size_t i = 0; i < latest; i++) {
    const Entry &other = file_.entries[i];
    if (other.reach == Entry::Reach::kGeneral) continue;
    const auto shares = [&](const KernelSpec &kernel) {
      return share_calls(kernel.conditions, added) && overlap(kernel.conditions.rows, added.rows);
    };
    const bool sorts_later = !other.is_for_every_op_file && contents_["kernels"][i].contains("measured_on") &&
                             sort_key(span_of(other)) > sort_key(added);
    if (!sorts_later || std::ranges::any_of(other.kernels, shares)) place = i + 1;
  }
  splice(place, 0, {entry}, {read});
  if (is_hidden(place, added)) remove(place, added);
}

// An entry of several ops keeps the others as they are, and this op's other dtypes follow in an entry of their own.
void Document::remove(size_t index, const Conditions &family) {
  const auto erase = [](json &list, const char *name) { list.erase(std::find(list.begin(), list.end(), name)); };
  std::vector<json> left = {contents_["kernels"][index]};
  if (left[0]["op"].size() > 1) {
    left.push_back(left[0]);
    erase(left[0]["op"], name_of(family.form.op));
    left[1]["op"] = name_of(family.form.op);
  }
  erase(left.back()["dtypes"], name_of(family.dtype));
  if (left.back()["dtypes"].empty()) left.pop_back();
  std::vector<Entry> read;
  std::ranges::transform(left, std::back_inserter(read), [&](const json &e) { return read_one_entry(e, target()); });
  splice(index, 1, left, read);
}

bool Document::is_hidden(size_t index, const Conditions &family) const {
  const std::vector<Entry> &entries = file_.entries;
  std::vector<KernelSpec> earlier;
  for (size_t i = 0; i < entries.size(); i++) {
    if (std::pair(entries[i].reach, i) >= std::pair(entries[index].reach, index)) continue;
    std::ranges::copy_if(entries[i].kernels, std::back_inserter(earlier),
                         [&](const KernelSpec &kernel) { return same_family(kernel.conditions, family); });
  }
  return compiler::find_cover(entries[index], family_of(family), earlier) != nullptr;
}

// Earlier kernels for this width come along, and those for other widths bound the copies.
void Document::copy_in(const Document &shipped, size_t last, int64_t width, const Job &job,
                       const std::string &measured_on) {
  Conditions any_width = job.conditions;
  any_width.width = kAnyWidth;
  Range free = kAnyWidth;
  for (const Choice &choice : shipped.in_order(job, kAnyWidth)) {
    if (!share_calls(choice.conditions, any_width)) continue;
    const Range its = choice.conditions.width, range = {std::max(its.min, free.min), std::min(its.max, free.max)};
    if (its.max < width) free.min = std::max(free.min, its.max + 1);
    if (its.min > width) free.max = std::min(free.max, its.min - 1);
    if (!its.contains(width)) continue;
    json copy = entry_of(choice, job, shipped);
    copy["width"] = width_key(range);
    if (job.entry.contains("exceeds_cache")) copy["exceeds_cache"] = job.entry["exceeds_cache"];
    copy["measured_on"] = measured_on;
    // The compiler refuses an entry whose range has become too narrow to hold a width that it can take.
    const std::string text = copy.dump();
    if (!shipped.copies_.contains(text) && (choice.index == last || is_accepted(copy, target())))
      shipped.copies_.emplace(text, read_one_entry(copy, target()));
    if (shipped.copies_.contains(text)) insert(copy, shipped.copies_.at(text), file_.entries.size());
    if (choice.index == last) return;
  }
}

void Document::complete(const Job &job, const Document &shipped, const std::string &measured_on) {
  for (const Choice &needed : choices(job, shipped)) {
    // General entries stand behind every file, so one that only takes leftover rows needs no copy. On CUDA, a
    // copy with a width would be another kernel.
    if (needed.is_own || (needed.is_general && (!needed.leads || target() == Target::kCuda))) continue;
    for (const int64_t width : needed.widths_reached) copy_in(shipped, needed.index, width, job, measured_on);
  }
}

Document Document::completed(const Job &job, const Document &shipped, const std::string &measured_on) const {
  Document result = *this;
  result.complete(job, shipped, measured_on);
  return result;
}

Document Document::with(const json &schedule, const Job &job, const Document &shipped,
                        const std::string &measured_on) const {
  json entry = job.entry;
  entry["schedule"] = schedule;
  entry["measured_on"] = measured_on;
  // A winner on many rows was not timed on few, so it leaves those their kernel: on CUDA, if that can follow it.
  const int64_t few = target() == Target::kCuda ? kFewCudaRows : kFewRows;
  const bool has_many = std::ranges::all_of(job.shapes, [&](Shape shape) { return shape.rows > few; });
  if (!entry.contains("rows") && (target() != Target::kCuda || (has_many && job.conditions.pass == Pass::kForward)))
    entry["rows"] = {{"min", few + 1}};

  size_t latest = file_.entries.size();
  std::vector<json> replaced;
  for (const Choice &choice : choices(job, shipped)) {
    if (!choice.is_own || choice.widths_reached.empty()) continue;
    latest = std::min(latest, choice.index);
    const Conditions its = span_of(file_.entries[choice.index]);
    if (choice.leads && its.width == job.conditions.width && its.footprint == job.conditions.footprint &&
        its.rows.max == job.conditions.rows.max && contents_["kernels"][choice.index].contains("measured_on")) {
      replaced.push_back(contents_["kernels"][choice.index]);
    }
  }
  Document result = *this;
  result.removals_.clear();
  result.insert(entry, read_one_entry(entry, target()), latest);
  bool kept_new = false;
  for (size_t i = 0; i < result.file_.entries.size(); i++) {
    const json &other = result.contents_["kernels"][i];
    if (other == entry && !std::exchange(kept_new, true)) continue;
    const auto related = [&](const KernelSpec &kernel) { return share_calls(kernel.conditions, job.conditions); };
    if (result.file_.entries[i].is_for_every_op_file && !is_norm(job.conditions.form.op)) continue;  // others use it
    if (std::ranges::none_of(result.file_.entries[i].kernels, related)) continue;
    if (std::ranges::count(replaced, other) == 0 && !result.is_hidden(i, job.conditions)) continue;
    result.removals_.push_back(job.op_text() + " " + name_of(job.conditions.dtype) + " of " + other.dump());
    const size_t entries = result.file_.entries.size();
    result.remove(i, job.conditions);
    if (result.file_.entries.size() < entries) i--;
  }
  result.complete(job, shipped, measured_on);
  return result;
}

}  // namespace normkiln::tune

// A schedule file as the tuner edits it. The compiler's own parser and ordering, and the runtime's own rule, say what a
// library made from it would run. So a candidate is the whole edited file, and what is timed is what will be selected.
#pragma once

#include <map>

#include "generators/spec/schedule_file.h"
#include "tools/tune/jobs.h"

namespace normkiln::tune {

constexpr bool overlap(Range a, Range b) { return a.min <= b.max && b.min <= a.max; }

// The "width" of an entry.
json width_key(Range range);

// A schedule file of these entries.
json document_of(const std::vector<json> &entries, Target target);

bool is_accepted(const json &entry, Target target);

// Throws what the compiler would say of an entry that it refuses.
Conditions conditions_of(const json &entry, Target target);

// The order of the entries that the tuner adds, where selection leaves a choice.
inline auto sort_key(const Conditions &c) {
  return std::tuple(c.width.min != c.width.max, c.form.op, c.form.channels_first, c.form.extras, c.pass, c.dtype,
                    c.width.min, c.footprint, c.rows.max);
}

// A kernel, and an entry that compiles to its code and nothing else.
struct Part {
  Conditions conditions;
  json recipe;
  bool operator==(const Part &other) const { return recipe == other.recipe; }
};

// The kernels that a job's shapes can reach, with those for leftover rows, in the order of selection.
using Plan = std::vector<Part>;

class Document {
 public:
  // Throws if normkiln-gen would refuse the file.
  Document(json contents, const std::string &path);

  const json &contents() const { return contents_; }
  Target target() const { return file_.target; }
  // Whether the entries of one more job might not fit into a schedule file.
  bool is_full() const;
  // What with() has removed, for the user to read.
  const std::vector<std::string> &removals() const { return removals_; }

  Plan plan(const Job &job, const Document &shipped, bool with_general = false) const;
  // The schedules of the kernels that take most of each shape's rows.
  std::vector<json> schedules(const Job &job, const Document &shipped) const;

  // Copies in the shipped entries that the job runs, so that it runs them whether or not all shipped kernels stand
  // behind this file. A copy takes no call that the shipped library gives to another kernel.
  Document completed(const Job &job, const Document &shipped, const std::string &measured_on) const;
  void complete(const Job &job, const Document &shipped, const std::string &measured_on);

  // Completed, with an entry that has this schedule ahead of those that serve the job now.
  Document with(const json &schedule, const Job &job, const Document &shipped, const std::string &measured_on) const;

 private:
  // A kernel of the job's family.
  struct Choice {
    Conditions conditions;
    size_t index;  // of the entry in its file
    bool is_general;
    bool is_own = false;
    std::vector<int64_t> widths_reached = {};
    bool leads = false;  // takes most rows of some shape
  };

  const std::vector<Choice> &in_order(const Job &job, Range widths) const;
  std::vector<Choice> choices(const Job &job, const Document &shipped) const;
  json entry_of(const Choice &choice, const Job &job, const Document &shipped) const;
  void copy_in(const Document &shipped, size_t last, int64_t width, const Job &job, const std::string &measured_on);
  void insert(const json &entry, const compiler::Entry &read, size_t latest);
  void splice(size_t index, size_t erased, const std::vector<json> &entries, const std::vector<compiler::Entry> &read);
  void remove(size_t index, const Conditions &family);
  bool is_hidden(size_t index, const Conditions &family) const;

  json contents_;
  compiler::ScheduleFile file_;
  std::vector<std::string> removals_;
  // What in_order() has found since the last edit, by family, vendor and entries. Thousands of jobs share a few.
  mutable std::map<std::tuple<int64_t, Vendor, std::vector<size_t>>, std::vector<Choice>> orders_;
  mutable std::map<std::string, compiler::Entry> copies_;  // of its entries, by their text, as copy_in() has read them
};

}  // namespace normkiln::tune

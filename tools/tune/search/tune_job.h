// Tunes one job: a search, and then rounds that compare its best candidates with the current schedule.
#pragma once

#include "tools/tune/journal.h"
#include "tools/tune/run/modules.h"
#include "tools/tune/run/runner.h"
#include "tools/tune/search/search.h"

namespace normkiln::tune {

// The candidates of a job, on any machine.
class Candidates {
 public:
  Candidates(Job job, const Document &output, const Document &shipped);

  const Job &job() const { return job_; }
  const Plan &current() const { return current_; }
  Plan plan_of(const json &schedule) const;
  const std::vector<json> &starts() const { return starts_; }
  // Proposes only what the compiler accepts and one of the shapes would run. This has to outlive it.
  Search search(std::optional<std::vector<json>> pool = std::nullopt) const;

 private:
  bool is_useful(const json &schedule) const;

  Job job_;
  const Document &output_, &shipped_;
  Plan current_;
  std::vector<json> starts_;
  mutable std::map<json, bool> useful_;
};

// What the jobs of a run share.
struct Setup {
  Modules &modules;
  Journal &journal;
  json context;  // what every measurement depends on
  int threads;
  std::optional<std::vector<json>> pool;
};

struct JobResult {
  std::optional<json> winner;
  std::vector<double> before, after, copy;  // seconds, by shape; empty if there was no time
  std::string remark;
};

// Of a job that the budget or an interrupt left no time for.
JobResult unmeasured();

JobResult tune_job(const Job &job, const Candidates &candidates, Setup &setup, double deadline);

}  // namespace normkiln::tune

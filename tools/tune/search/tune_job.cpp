#include "tools/tune/search/tune_job.h"

#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <utility>

#include "tools/tune/output.h"

namespace normkiln::tune {
namespace {

constexpr size_t kBatch = 6, kShortlist = 3;
constexpr int kTurnsInRound = 3;

// The rounds get a share of the time between these, as the length of a trial asks.
constexpr double kLeastRoundsShare = 0.25, kMostRoundsShare = 0.6, kTrialsInRounds = 20;
constexpr double kLongestRounds = 30, kRoundsAfterInterrupt = 2.5;

// Ending a child and freeing the tensors take up to this share of the time that filling them took.
constexpr double kFreeingShare = 0.25;

// A candidate hangs if it takes this much longer than the current schedule's trial did.
constexpr double kHangSeconds = 5, kHangTrials = 20;

constexpr double kProgressSeconds = 5;

std::string percent(double fraction) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f%%", 100 * fraction);
  return text.data();
}

std::vector<double> medians(const std::vector<Times> &rounds, size_t index) {
  std::vector<double> result;
  for (size_t shape = 0; shape < rounds[0][index].size(); shape++) {
    std::vector<double> times(rounds.size());
    std::ranges::transform(rounds, times.begin(), [&](const Times &round) { return round[index][shape]; });
    std::ranges::sort(times);
    result.push_back(times[times.size() / 2]);
  }
  return result;
}

// Whether a failure would come again. A full disk, a lack of memory or a kill says nothing about the candidate. Lines
// without "hangs" are from a release that also counted the time for which it was stopped.
bool is_own_failure(const json &record) {
  const std::string failure = record.value("failure", "");
  const auto crashed_of = [&](int signal) { return failure == std::string("crashed: ") + strsignal(signal); };
  return failure.starts_with("wrong") || record.contains("hangs") ||
         std::ranges::any_of(std::array{SIGSEGV, SIGILL, SIGFPE}, crashed_of);
}

class JobTuner {
 public:
  JobTuner(const Job &job, const Candidates &candidates, Setup &setup, double deadline)
      : job_(job),
        candidates_(candidates),
        setup_(setup),
        deadline_(deadline),
        context_(setup.context),
        search_(candidates.search(setup.pool)) {
    context_["entry"] = job.entry;
    if (!is_norm(job.conditions.form.op)) context_["formula"] = fingerprint(description_of(job.conditions.form.op));
    context_["shapes"] = job.shapes_text();
  }

  JobResult run() {
    if (!run_until(deadline_, [&] { resume(); }) || !fill_tensors() || !try_current()) return unmeasured();
    const double left = deadline_ - now();
    explore(deadline_ -
            std::clamp(kTrialsInRounds * trial_seconds_, kLeastRoundsShare * left, kMostRoundsShare * left));
    begin_to_hurry();
    return run_rounds();
  }

 private:
  bool fill_tensors() {
    const double start = now();
    const bool filled = run_until(start + ((deadline_ - start) / (1 + kFreeingShare)), [&] {
      runner_ = std::make_unique<Runner>(job_.conditions, job_.shapes, setup_.threads);
    });
    freeing_seconds_ = kFreeingShare * (now() - start);
    deadline_ -= freeing_seconds_;
    return filled;
  }

  // After the first Ctrl-C, once.
  bool begin_to_hurry() {
    if (!go_on_after_interrupt()) return false;
    deadline_ = std::min(deadline_, first_interrupt() + kRoundsAfterInterrupt - freeing_seconds_);
    return true;
  }

  std::vector<Plan> plans_of(const std::vector<json> &schedules) const {
    std::vector<Plan> plans;
    std::ranges::transform(schedules, std::back_inserter(plans), [&](const json &s) { return candidates_.plan_of(s); });
    return plans;
  }

  KernelSet kernels_of(const Plan &plan) const {
    KernelSet set;
    for (const Part &part : plan) set.emplace_back(setup_.modules.path_of(part), part.conditions);
    return set;
  }

  void resume() {
    for (const json &record : setup_.journal.records(context_)) {
      may_stop();
      if (!record.value("schedule", json()).is_object()) continue;
      const json cost = record.value("log_ratio", json());
      if (!cost.is_number() && !is_own_failure(record)) continue;
      search_.record(record["schedule"], cost.is_number() ? cost.get<double>() : INFINITY);
    }
    if (search_.tried() > 0) std::fprintf(stderr, "  resuming after %zu candidates\n", search_.tried());
  }

  // Against the library's own kernels, which are the same in every run, so that a drift in the machine's speed cancels.
  Ending trial(const Plan &plan, double limit, double deadline, Times &times) {
    if (std::string failure = setup_.modules.failure_of(plan); !failure.empty())
      return {Ending::Kind::kFailed, failure};
    return runner_->run({.sets = {{}, kernels_of(plan)}, .checks_kernels = true}, limit, deadline, times);
  }

  bool try_current() {
    if (!setup_.modules.build({candidates_.current()}, deadline_)) return false;
    const double start = now();
    Times times;
    const Ending ending = trial(candidates_.current(), INFINITY, deadline_, times);
    if (ending.kind == Ending::Kind::kFailed)
      throw std::runtime_error(job_.title() + ": the current schedule: " + ending.text);
    trial_seconds_ = now() - start;
    return ending.kind == Ending::Kind::kDone;
  }

  double hang_limit() const { return kHangSeconds + (kHangTrials * trial_seconds_); }

  void note_failure(const json &schedule, const std::string &failure) {
    json record = {{"schedule", schedule}, {"failure", failure}};
    if (failure.starts_with("ran for over")) record["hangs"] = true;
    setup_.journal.add(context_, record);
    search_.record(schedule, INFINITY);
    std::fprintf(stderr, "  skipped %s: %s\n", inline_text(schedule).c_str(), failure.c_str());
  }

  // False if it was stopped.
  bool measure(const json &schedule, const Plan &plan, double deadline) {
    Times times;
    const Ending ending = trial(plan, hang_limit(), deadline, times);
    if (ending.kind == Ending::Kind::kFailed) note_failure(schedule, ending.text);
    if (ending.kind != Ending::Kind::kDone) return ending.kind == Ending::Kind::kFailed;
    const double cost = mean_log_ratio(times[1], times[0]);
    setup_.journal.add(
        context_, {{"schedule", schedule}, {"log_ratio", cost}, {"seconds", times[1]}, {"shipped_seconds", times[0]}});
    search_.record(schedule, cost);
    return true;
  }

  void explore(double deadline) {
    double shown = -INFINITY;
    while (interrupts() == 0 && now() + trial_seconds_ < deadline) {
      const auto fitting = static_cast<size_t>((deadline - now()) / trial_seconds_ / 2);
      std::vector<json> batch;
      std::vector<Plan> plans;
      const auto propose = [&] { plans = plans_of(batch = search_.next(std::clamp<size_t>(fitting, 1, kBatch))); };
      if (!run_until(deadline, propose) || batch.empty() || !setup_.modules.build(plans, deadline)) return;
      for (size_t i = 0; i < batch.size(); i++) {
        if (!measure(batch[i], plans[i], deadline)) return;
        // The lowest of many noisy figures is often a lucky one, and would lead the search astray.
        if (search_.best(1) == std::vector{batch[i]} && !measure(batch[i], plans[i], deadline)) return;
      }
      if (now() - shown < kProgressSeconds) continue;
      shown = now();
      // No figure is shown, since the lowest of many is too low. Only the rounds can tell whether there is a gain.
      for (const json &best : search_.best(1)) {
        std::fprintf(stderr, "  %3.0f s left, %zu tried; to be compared with the current schedule: %s\n",
                     deadline_ - now(), search_.tried(), inline_text(best).c_str());
      }
    }
  }

  // The best of the search, and the shipped schedule, which may beat a current one from another machine.
  std::vector<json> shortlist() {
    std::vector<json> best = search_.best(kShortlist), chosen;
    const json shipped = search_.tidy(candidates_.starts().front());
    if (std::isfinite(search_.cost_of(shipped)) && std::ranges::count(best, shipped) == 0) {
      best.push_back(shipped);
    }
    const std::vector<Plan> plans = plans_of(best);
    while (!setup_.modules.build(plans, deadline_)) {
      if (!begin_to_hurry()) return {};
    }
    for (size_t i = 0; i < plans.size(); i++) {
      if (plans[i] != candidates_.current() && setup_.modules.failure_of(plans[i]).empty()) chosen.push_back(best[i]);
    }
    return chosen;
  }

  JobResult run_rounds() {
    const std::vector<json> schedules = shortlist();
    Measurement measurement = {.sets = {kernels_of(candidates_.current())}, .with_copy = true, .turns = kTurnsInRound};
    for (const json &schedule : schedules) measurement.sets.push_back(kernels_of(candidates_.plan_of(schedule)));
    // Checks and start-up take the rest of the time. After a search that ran out of candidates early, the rounds
    // are short too.
    const auto round_seconds = [&] {
      return std::min({0.6 * (deadline_ - now()), (now() - start_) / 3, kLongestRounds}) / kMostRounds;
    };
    measurement.seconds = round_seconds();
    std::vector<Times> rounds, with_copies;
    while (rounds.size() < kMostRounds && interrupts() < 2) {
      Times times;
      const Ending ending = runner_->run(measurement, 4 * hang_limit(), deadline_, times);
      if (begin_to_hurry()) {
        measurement.seconds = round_seconds();
        continue;
      }
      if (ending.kind == Ending::Kind::kStopped) break;
      if (ending.kind == Ending::Kind::kFailed) {
        setup_.journal.add(context_, {{"finalists", schedules}, {"failure", ending.text}});
        return {{}, {}, {}, {}, "a round failed, so the current schedule stays: " + ending.text};
      }
      setup_.journal.add(context_, {{"finalists", schedules}, {"seconds", times}});
      with_copies.push_back(times);
      rounds.emplace_back(times.begin(), times.end() - 1);
    }
    if (rounds.empty()) return {{}, {}, {}, {}, "no time to compare the best"};
    const Decision decision = decide(rounds);
    JobResult result = {
        {}, medians(rounds, 0), medians(rounds, decision.winner), medians(with_copies, measurement.sets.size()), ""};
    const std::string margin = "gain " + percent(decision.gain.mean) + ", noise " + percent(decision.gain.noise);
    if (decision.winner != 0) {
      result.winner = schedules[decision.winner - 1];
      result.remark = inline_text(schedules[decision.winner - 1]) + " (" + margin + ")";
    } else if (search_.tried() == 0) {
      result.remark = "no time to search";
    } else if (rounds.size() < kFewestRounds) {
      result.remark = "too little time to tell a gain from noise";
    } else {
      result.remark = "nothing better found among " + std::to_string(search_.tried());
      if (decision.gain.mean > decision.gain.noise) result.remark += " (the best slows a shape down)";
      if (decision.gain.mean > 0 && decision.gain.mean <= decision.gain.noise) result.remark += " (" + margin + ")";
    }
    return result;
  }

  const Job &job_;
  const Candidates &candidates_;
  Setup &setup_;
  double start_ = now(), deadline_;
  json context_;
  Search search_;
  std::unique_ptr<Runner> runner_;
  double trial_seconds_ = 0, freeing_seconds_ = 0;
};

}  // namespace

Candidates::Candidates(Job job, const Document &output, const Document &shipped)
    : job_(std::move(job)),
      output_(output),
      shipped_(shipped),
      current_(output.completed(job_, shipped, "").plan(job_, shipped)),
      starts_(Document(document_of({}, shipped.target()), "").schedules(job_, shipped)) {
  if (starts_.empty()) starts_.push_back(json::object());  // channels-first data that the shipped library copies
  std::ranges::copy(output.schedules(job_, shipped), std::back_inserter(starts_));
}

Plan Candidates::plan_of(const json &schedule) const {
  return output_.with(schedule, job_, shipped_, "").plan(job_, shipped_);
}

bool Candidates::is_useful(const json &schedule) const {
  json entry = job_.entry;
  entry["schedule"] = schedule;
  if (!is_accepted(entry, job_.conditions.target)) return false;
  const Conditions conditions = conditions_of(entry, job_.conditions.target);
  return std::ranges::any_of(job_.shapes,
                             [&](Shape shape) { return job_.takes(conditions, shape, shape.rows_at_once()); });
}

Search Candidates::search(std::optional<std::vector<json>> pool) const {
  const auto is_valid = [this](const json &schedule) {
    may_stop();
    if (!useful_.contains(schedule)) useful_[schedule] = is_useful(schedule);
    return useful_[schedule];
  };
  return {search_space(job_.conditions), starts_, is_valid, std::move(pool)};
}

JobResult unmeasured() { return {{}, {}, {}, {}, interrupts() > 0 ? "interrupted" : "no time to measure"}; }

JobResult tune_job(const Job &job, const Candidates &candidates, Setup &setup, double deadline) {
  return JobTuner(job, candidates, setup, deadline).run();
}

}  // namespace normkiln::tune

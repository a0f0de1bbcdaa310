#include "tools/tune/search/search.h"

#include <algorithm>
#include <cmath>

#include "generators/spec/knobs.h"

namespace normkiln::tune {
namespace {

// Knobs can help together and hurt alone, so one proposal in this many turns several.
constexpr unsigned kJumpEvery = 4;
constexpr size_t kJumpOrigins = 3;
constexpr int kAnyReach = 1000;

// The place of the knob's value in its list. A value from outside the list counts as the next one in it.
int place_of(const Knob &knob, const json &schedule) {
  if (!schedule.contains(knob.name)) return 0;
  const json &value = schedule[knob.name];
  auto found = std::ranges::find(knob.values, value);
  if (found == knob.values.end()) found = std::ranges::find_if(knob.values, [&](const json &v) { return v > value; });
  return static_cast<int>(found - knob.values.begin());
}

json spelling(const compiler::KnobValues &values, int value) {
  if (values.is_flag) return value != 0;
  return values.words.empty() ? json(value) : json(values.words[value - values.min]);
}

}  // namespace

std::vector<Knob> search_space(const internal::Conditions &conditions) {
  compiler::KernelSpec spec;
  spec.conditions = conditions;
  std::vector<Knob> space;
  for (const compiler::Knob &row : compiler::knobs_of(spec)) {
    if (row.not_here != nullptr) continue;
    const compiler::KnobValues &values = row.values;
    Knob &knob = space.emplace_back(Knob{row.name, {}});
    knob.values.push_back(row.computed_default ? json() : spelling(values, values.min));
    for (const int value : values.tried) knob.values.push_back(spelling(values, value));
    for (int value = values.min + 1; values.tried.empty() && value <= values.max; value++) {
      if (values.allows(value)) knob.values.push_back(spelling(values, value));
    }
  }
  return space;
}

// NOLINTNEXTLINE(bugprone-random-generator-seed): the same costs give the same search
Search::Search(std::vector<Knob> knobs, const std::vector<json> &starts, Filter is_valid,
               std::optional<std::vector<json>> pool)
    : knobs_(std::move(knobs)), is_valid_(std::move(is_valid)), pool_(std::move(pool)) {
  for (const json &start : starts) starts_.push_back(tidy(start));
}

json Search::tidy(json schedule) const {
  for (const Knob &knob : knobs_) {
    if (schedule.contains(knob.name) && schedule[knob.name] == knob.values[0]) schedule.erase(knob.name);
  }
  return schedule;
}

bool Search::take(const json &schedule) {
  if (pool_ && std::ranges::find(*pool_, schedule) == pool_->end()) return false;
  return seen_.insert(schedule).second && is_valid_(schedule);
}

// Knobs depend on each other. If the turn is not valid as it stands, one other knob moves as little as will do.
std::optional<json> Search::turn(json schedule, const Knob &knob, const json &value) {
  schedule[knob.name] = value;
  schedule = tidy(schedule);
  if (is_valid_(schedule)) return schedule;
  for (int distance = 1; distance <= 3; distance++) {
    for (const Knob &other : knobs_) {
      for (const int place : {place_of(other, schedule) - distance, place_of(other, schedule) + distance}) {
        if (&other == &knob || place < 0 || place >= std::ssize(other.values)) continue;
        json mended = schedule;
        mended[other.name] = other.values[place];
        if (mended = tidy(mended); is_valid_(mended)) return mended;
      }
    }
  }
  return std::nullopt;
}

// Turns one knob by at most `reach` places.
std::optional<json> Search::step_from(const json &schedule, int reach) {
  std::vector<std::pair<const Knob *, int>> turns;
  for (const Knob &knob : knobs_) {
    for (int place = 0; place < std::ssize(knob.values); place++) {
      if (std::abs(place - place_of(knob, schedule)) <= reach) turns.emplace_back(&knob, place);
    }
  }
  std::ranges::shuffle(turns, random_);
  for (const auto &[knob, place] : turns) {
    std::optional<json> turned = turn(schedule, *knob, knob->values[place]);
    if (turned && take(*turned)) return turned;
  }
  return std::nullopt;
}

std::optional<json> Search::jump_from(const json &schedule) {
  json reached = schedule;
  for (size_t turns = 2 + (random_() % 3); turns > 0; turns--) {
    const Knob &knob = knobs_[random_() % knobs_.size()];
    reached = turn(reached, knob, knob.values[random_() % knob.values.size()]).value_or(reached);
  }
  return take(reached) ? std::optional(reached) : std::nullopt;
}

std::optional<json> Search::nearest_in_pool(const json &schedule) {
  std::vector<json> pool = pool_.value_or(std::vector<json>());
  std::ranges::stable_sort(pool, {}, [&](const json &other) {
    return std::ranges::count_if(knobs_, [&](const Knob &k) { return place_of(k, other) != place_of(k, schedule); });
  });
  const auto found = std::ranges::find_if(pool, [&](const json &other) { return take(other); });
  return found == pool.end() ? std::nullopt : std::optional(*found);
}

std::optional<json> Search::propose() {
  for (const json &start : starts_) {
    if (take(start)) return start;
  }
  std::vector<json> origins = best(results_.size());
  origins.insert(origins.end(), starts_.begin(), starts_.end());
  if (pool_) return nearest_in_pool(origins.front());
  if (random_() % kJumpEvery == 0) {
    if (auto jump = jump_from(origins[random_() % std::min(origins.size(), kJumpOrigins)])) return jump;
  }
  for (const json &origin : origins) {
    for (const int reach : {1, kAnyReach}) {
      if (auto step = step_from(origin, reach)) return step;
    }
  }
  return std::nullopt;
}

std::vector<json> Search::next(size_t count) {
  std::vector<json> schedules;
  while (schedules.size() < count) {
    const std::optional<json> schedule = propose();
    if (!schedule) break;
    schedules.push_back(*schedule);
  }
  return schedules;
}

void Search::record(const json &schedule, double cost) {
  seen_.insert(schedule);
  auto result = std::ranges::find(results_, schedule, &Result::schedule);
  if (result == results_.end()) result = results_.insert(result, {schedule});
  result->total += cost;
  result->count++;
}

std::vector<json> Search::best(size_t count) const {
  std::vector<const Result *> ranked;
  for (const Result &result : results_) {
    if (std::isfinite(result.total)) ranked.push_back(&result);
  }
  std::ranges::stable_sort(ranked, {}, &Result::cost);
  std::vector<json> schedules;
  for (size_t i = 0; i < std::min(count, ranked.size()); i++) schedules.push_back(ranked[i]->schedule);
  return schedules;
}

double Search::cost_of(const json &schedule) const {
  const auto result = std::ranges::find(results_, schedule, &Result::schedule);
  return result == results_.end() ? INFINITY : result->cost();
}

}  // namespace normkiln::tune

// Proposes schedules near the best so far. It knows nothing of compiling or timing.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <set>

#include "runtime/abi/kernel.h"

namespace normkiln::tune {

using nlohmann::json;

// The values worth trying, with similar ones side by side. The first is what the compiler takes if the knob is left
// out, or null if that is no constant. The compiler's parser says which combinations are valid.
struct Knob {
  std::string name;
  std::vector<json> values;
};

// From the compiler's table, the knobs that such a kernel has.
std::vector<Knob> search_space(const internal::Conditions &conditions);

class Search {
 public:
  using Filter = std::function<bool(const json &schedule)>;

  // The starts are proposed first. If there is a pool, nothing outside it is proposed.
  Search(std::vector<Knob> knobs, const std::vector<json> &starts, Filter is_valid,
         std::optional<std::vector<json>> pool = std::nullopt);

  // Valid schedules that are new. None are left when this is empty.
  std::vector<json> next(size_t count);

  // The costs of one schedule are averaged. An infinite one marks a failure, after which it is never among the best.
  void record(const json &schedule, double cost);

  // The cheapest first.
  std::vector<json> best(size_t count) const;
  double cost_of(const json &schedule) const;  // infinite if unknown
  size_t tried() const { return results_.size(); }

  // Without the knobs that have their default, so that a schedule has one spelling.
  json tidy(json schedule) const;

 private:
  struct Result {
    json schedule;
    double total = 0;
    int count = 0;
    double cost() const { return total / count; }
  };

  bool take(const json &schedule);
  std::optional<json> turn(json schedule, const Knob &knob, const json &value);
  std::optional<json> step_from(const json &schedule, int reach);
  std::optional<json> jump_from(const json &schedule);
  std::optional<json> nearest_in_pool(const json &schedule);
  std::optional<json> propose();

  std::vector<Knob> knobs_;
  std::vector<json> starts_;
  Filter is_valid_;
  std::optional<std::vector<json>> pool_;
  std::vector<Result> results_;
  std::set<json> seen_;
  std::minstd_rand random_;
};

}  // namespace normkiln::tune

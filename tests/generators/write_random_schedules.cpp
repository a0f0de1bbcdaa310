// Prints a valid schedule file of seeded random entries:  write_random_schedules TARGET ENTRIES SEED
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

namespace {

using nlohmann::json;

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}
  int below(int limit) { return static_cast<int>(engine_() % limit); }
  json one_of(const json &values) { return values[below(static_cast<int>(values.size()))]; }

 private:
  std::mt19937 engine_;
};

json random_schedule(Dice &dice, bool may_stream) {
  const int rows = 1 << dice.below(6);
  json schedule = {{"rows_per_step", rows},
                   {"sum_rows", std::min(rows, 1 << dice.below(3))},
                   {"write_rows", std::min(rows, 1 << dice.below(3))},
                   {"sum_sweeps", 1 + dice.below(2)},
                   {"unroll", dice.one_of({1, 1, 2, 3, 4})}};
  if (dice.below(2) == 0) {
    schedule["prefetch"] = dice.one_of({"l1", "l2"});
    schedule["prefetch_rows"] = 1 + dice.below(256);
    schedule["prefetch_bytes"] = dice.one_of({0, 5000});
    schedule["prefetch_early"] = dice.below(33);
  }
  if (may_stream && dice.below(2) == 0) {
    schedule["stores"] = "streaming";
  } else {
    schedule["prefetch_output"] = dice.below(2) == 0;
  }
  return schedule;
}

// Each entry has a number of rows to itself, so that none hides another.
json random_entry(Dice &dice, int index) {
  const int width = 1 + dice.below(8 << dice.below(11));
  json entry = {{"op", dice.one_of({"layer_norm", "rms_norm"})},
                {"residual", dice.below(3) == 0},
                {"pass", dice.one_of({"forward", "backward"})},
                {"dtypes", {dice.one_of({"f32", "f16", "bf16", "f64"})}},
                {"rows", 100 + index},
                {"width", width}};
  if (dice.below(2) == 0) entry["width"] = {{"min", width}, {"max", width + dice.below(4 * width)}};
  entry["schedule"] = random_schedule(dice, width >= 32 && width % 8 == 0);
  if (entry["schedule"].contains("stores") && width % 32 != 0) entry["schedule"]["write_rows"] = 1;
  if (dice.below(4) == 0) {
    entry["channels_first"] = true;
    entry["schedule"]["rows_per_step"] =
        entry["schedule"].contains("stores") ? 32 << dice.below(2) : 16 << dice.below(3);
    for (const char *key : {"sum_rows", "write_rows", "sum_sweeps", "unroll", "prefetch_bytes"})
      entry["schedule"].erase(key);
  } else if (width >= 512 && entry["pass"] == "backward" && dice.below(2) == 0) {
    entry["split_columns"] = true;
    entry["schedule"].erase("stores");
  } else if (width >= 32 && dice.below(2) == 0) {
    entry["schedule"].update({{"stores", "staged"}, {"write_rows", 1}, {"prefetch_output", false}});
    if (entry["pass"] == "forward" && entry["dtypes"][0] != "f64" && dice.below(2) == 0)
      entry["schedule"].update({{"parameters", "in_place"}, {"sum_rows", 1}});
  }
  if (entry.contains("channels_first") || entry.contains("split_columns")) return entry;
  json &schedule = entry["schedule"];
  schedule["sums_ahead"] = index % 2 == 0;
  if (schedule["rows_per_step"] > 4 && !schedule.contains("parameters")) schedule["whole_steps"] = index % 3 == 0;
  return entry;
}

}  // namespace

int main(int argc, char **argv) try {
  if (argc != 4) throw std::runtime_error("expected a target, a number of entries and a seed");
  Dice dice(std::stoi(argv[3]));
  json file = {{"version", 1}, {"target", argv[1]}};
  for (int i = 0; i < std::stoi(argv[2]); i++) file["kernels"].push_back(random_entry(dice, i));
  std::cout << file.dump(1) << "\n";
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 1;
}

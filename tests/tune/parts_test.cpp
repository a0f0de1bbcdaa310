// How the tuner groups shapes, searches and merges its winners, with made-up costs and no timing.
#include <gmock/gmock.h>

#include "tests/tune/made_up.h"
#include "tools/verify/library.h"

namespace normkiln::tune {
namespace {

using testing::ElementsAre;

TEST(Jobs, ShapesThatOneEntryWouldServeAreTunedTogether) {
  std::vector<std::string> found;
  for (const Job &job : jobs({{9, 300}, {8192, 768}, {197, 768}, {1, 768}, {197, 768}, {8, 500}}, {"256-511"})) {
    found.push_back(job.title().substr(job.title().find("width")) + ": " + job.shapes_text());
  }
  EXPECT_THAT(found, ElementsAre("width 768, up to 7 rows: 1x768", "width 768: 197x768",
                                 "width 768, beyond the cache: 8192x768", "width 256 to 511: 9x300 8x500"));
}

TEST(Jobs, AShapeSaysHowItsCallPassesTheTensors) {
  const json shapes = json::parse(R"([{"rows": 1, "width": 64, "parameters": "none", "memory": "malloc"}])");
  const json choices = {{"op", {"layer_norm"}}, {"pass", {"forward"}}, {"dtype", {"bf16"}}, {"statistics", {"none"}}};
  const Job job = jobs_of(calls_of(read_shapes(compiler::JsonPlace(shapes, "")), choices), {}, kMachine).at(0);
  EXPECT_EQ(job.shapes_text(), "1x64,parameters=none,statistics=none,memory=malloc");
  const auto problem =
      tools::problem_for({job.shapes[0], NORMKILN_BF16, Pass::kForward, NORMKILN_LAYER_NORM, false, NORMKILN_CPU});
  EXPECT_FALSE(problem["weight"] || problem["bias"] || problem["rstd"]);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(problem["y"].data()) % kCacheLine, 16);
}

TEST(Jobs, ManyShapesAreStoodForByAFewFromEndToEnd) {
  std::vector<Shape> shapes;
  for (int64_t rows = 11; rows <= 110; rows++) shapes.push_back({rows, 64});
  const Job job = jobs(shapes).at(0);
  EXPECT_EQ(job.shapes.size(), kMostShapesOfJob);
  EXPECT_EQ(job.shapes_left_out, 100 - kMostShapesOfJob);
  EXPECT_EQ(job.shapes.front().rows, 11);
  EXPECT_EQ(job.shapes.back().rows, 110);
}

class Searching : public testing::Test {
 protected:
  // The count of knobs that differ.
  static double distance(const json &a, const json &b) { return static_cast<double>(json::diff(a, b).size()); }

  template <typename Cost>
  static std::vector<json> run(Search &search, size_t count, Cost cost) {
    std::vector<json> tried;
    while (tried.size() < count) {
      const std::vector<json> batch = search.next(6);
      if (batch.empty()) break;
      for (const json &schedule : batch) search.record(schedule, cost(schedule));
      tried.insert(tried.end(), batch.begin(), batch.end());
    }
    return tried;
  }

  json start_ = {{"prefetch", "l1"}, {"prefetch_output", true}};
  Document empty_ = file_of(),
           shipped_ = file_of({entry(R"({"schedule": {"prefetch": "l1", "prefetch_output": true}})")});
  Job job_ = jobs({{512, 1024}})[0];
  Candidates candidates_{job_, empty_, shipped_};
};

// There are over 60,000 valid schedules.
TEST_F(Searching, StartsAtTheShippedScheduleAndFindsADistantOptimum) {
  const json optimum = {
      {"rows_per_step", 8}, {"write_rows", 4}, {"unroll", 3}, {"prefetch", "l2"}, {"stores", "streaming"}};
  Search search = candidates_.search();
  const std::vector<json> tried = run(search, 200, [&](const json &s) { return distance(s, optimum); });
  EXPECT_EQ(tried.front(), start_);
  EXPECT_THAT(search.best(1), ElementsAre(optimum));
  EXPECT_EQ(std::set(tried.begin(), tried.end()).size(), tried.size());
  for (const json &schedule : tried) {
    json candidate = job_.entry;
    candidate["schedule"] = schedule;
    EXPECT_NO_THROW(conditions_of(candidate, Target::kAvx2));
  }
}

TEST_F(Searching, StaysNearTheBestAndNeverPrefersAFailure) {
  Search search = candidates_.search();
  const std::vector<json> tried =
      run(search, 30, [&](const json &s) { return s.contains("unroll") ? INFINITY : distance(s, start_); });
  EXPECT_GE(std::ranges::count_if(tried, [&](const json &s) { return distance(s, start_) <= 2; }), 20);
  const auto failures = std::ranges::count_if(tried, [](const json &s) { return s.contains("unroll"); });
  EXPECT_GT(failures, 0);
  EXPECT_EQ(search.best(100).size(), tried.size() - failures);
  for (const json &schedule : search.best(100)) EXPECT_FALSE(schedule.contains("unroll"));
}

TEST_F(Searching, ProposesNothingThatNoShapeWouldRun) {
  const Candidates candidates(jobs({{3, 1001}})[0], empty_, shipped_);
  Search search = candidates.search();
  const std::vector<json> tried = run(search, 60, [](const json &) { return 0; });
  EXPECT_EQ(tried.size(), 60);
  for (const json &schedule : tried) {
    EXPECT_LE(std::max(schedule.value("sum_rows", 1), schedule.value("write_rows", 1)), 2);
    EXPECT_NE(schedule.value("stores", ""), "streaming");
  }
}

TEST_F(Searching, ResumesWithoutRepeatingAndEndsWithItsPool) {
  const json far = {{"unroll", 2}, {"sum_sweeps", 2}}, near = {{"prefetch", "l1"}};
  Search search = candidates_.search(std::vector{far, near, start_});
  search.record(start_, 0);
  EXPECT_THAT(run(search, 100, [](const json &) { return 1; }), ElementsAre(near, far));
}

TEST(SearchSpace, HasTheKnobsThatAKernelHasAndStartsEachAtItsDefault) {
  const auto space_of = [](const char *more, Target target) {
    json space;
    for (const Knob &knob : search_space(conditions_of(entry(more), target))) space[knob.name] = knob.values;
    return space;
  };
  const json dense = space_of("{}", Target::kAvx2), across = space_of(R"({"channels_first": true})", Target::kAvx2);
  EXPECT_EQ(dense["rows_per_step"], (json{1, 2, 4, 8, 16, 32}));
  EXPECT_EQ(dense["prefetch_output"], (json{false, true}));
  EXPECT_EQ(across["rows_per_step"], (json{16, 32, 64}));
  EXPECT_TRUE(dense.contains("unroll") && !across.contains("unroll") && !dense.contains("access"));
  const json forward = space_of(R"({"width": 64})", Target::kCuda);
  EXPECT_EQ(forward["access"], (json{nullptr, "scalar"}));
  EXPECT_FALSE(forward.contains("prefetch"));
  EXPECT_EQ(space_of(R"({"width": 64, "pass": "backward"})", Target::kCuda)["prefetch"], json::array({"none", "l2"}));
}

// Rounds of three candidates that all have these speeds, where the current schedule has 1.
int wins_in_1000(const std::vector<double> &speeds, double noise, size_t rounds = kMostRounds) {
  Random random(1);
  int wins = 0;
  for (int i = 0; i < 1000; i++) {
    std::vector<Times> all(rounds, Times(4));
    for (Times &round : all) {
      const double drift = std::exp(random.bell());
      for (size_t j = 0; j < round.size(); j++) {
        for (const double speed : speeds)
          round[j].push_back(drift * std::exp(noise * random.bell()) / (j > 0 ? speed : 1));
      }
    }
    wins += decide(all).winner != 0 ? 1 : 0;
  }
  return wins;
}

TEST(Rounds, TheCurrentScheduleStaysUnlessTheGainExceedsTheNoise) {
  for (const size_t rounds : {kFewestRounds, kMostRounds}) EXPECT_LE(wins_in_1000({1}, 0.1, rounds), 25);
  EXPECT_EQ(wins_in_1000({1.005}, 0), 0);
  EXPECT_EQ(wins_in_1000({2}, 0, kFewestRounds - 1), 0);
  EXPECT_EQ(wins_in_1000({1.05}, 0.01), 1000);
  EXPECT_LE(wins_in_1000({1.05}, 0.3), 50);
}

TEST(Rounds, AGainOnOneShapeDoesNotBuyALossOnAnother) {
  EXPECT_EQ(wins_in_1000({2, 0.9}, 0.01), 0);
  EXPECT_EQ(wins_in_1000({2, 1}, 0.01), 1000);
  EXPECT_EQ(decide(std::vector<Times>(3, {{4, 4}, {3, 3}, {1, 5}, {2.5, 3}})).winner, 3);
}

// The schedules that a library made from the file gives to a call and its leftover rows.
class Library {
 public:
  Library(const Document &document, bool with_defaults) {
    for (const compiler::KernelSpec &spec :
         compiler::list_kernels({{compiler::read_schedule(document.contents(), "own")},
                                 {compiler::read_schedule(shipped().contents(), "shipped")},
                                 with_defaults,
                                 {Target::kAvx2},
                                 {Pass::kForward},
                                 {NORMKILN_F32},
                                 {NORMKILN_LAYER_NORM}})) {
      if (spec.conditions.form != Form()) continue;
      const json &entries = (spec.file == "own" ? document : shipped()).contents()["kernels"];
      schedules_.push_back(entries[std::stoi(spec.entry.substr(8))].value("schedule", json::object()));
      kernels_.emplace_back().conditions = spec.conditions;
    }
  }

  std::vector<json> runs(Shape shape, bool aligned = true) const {
    Request request = tools::request_for(kMachine, {}, shape);
    if (!aligned) request.address_bits = kCannotStream;
    std::vector<json> schedules;
    for (int64_t left = shape.rows; left > 0;) {
      const Kernel &kernel = *select(kernels_, request, left);
      schedules.push_back(schedules_[&kernel - kernels_.data()]);
      left -= rows_taken(kernel, left);
    }
    return schedules;
  }

 private:
  std::vector<Kernel> kernels_;
  std::vector<json> schedules_;
};

TEST(Merging, CopiedEntriesRunAsShippedAndTakeNoOtherCall) {
  const std::vector<Shape> shapes = {{1, 768}, {197, 768}, {8191, 768}, {8191, 1001}, {63, 96},   {63, 100},
                                     {7, 5},   {37, 20},   {33, 4096},  {99999, 130}, {99999, 32}};
  Document document = file_of();
  for (const Job &job : jobs(shapes)) document = document.completed(job, shipped(), "");
  const Library as_shipped(file_of(), true), alone(document, false), with_defaults(document, true);
  for (const Shape shape : shapes) EXPECT_EQ(alone.runs(shape), as_shipped.runs(shape)) << shape.text();
  for (int64_t width = 1; width < 5000; width += width < 300 ? 1 : 31) {
    for (const int64_t rows : {1, 63, 9999999}) {
      ASSERT_EQ(with_defaults.runs({rows, width}), as_shipped.runs({rows, width})) << rows << "x" << width;
    }
  }
  for (const Job &job : jobs(shapes)) EXPECT_EQ(document.completed(job, shipped(), "").contents(), document.contents());
}

TEST(Merging, AWinnerLeavesLeftoverRowsAndOtherCallsAsShipped) {
  const json winner = {{"rows_per_step", 8}, {"sum_rows", 2}, {"stores", "streaming"}};
  const Document document = file_of().with(winner, jobs({{8195, 768}})[0], shipped(), "");
  const Library as_shipped(file_of(), true), with_defaults(document, true);
  EXPECT_THAT(Library(document, false).runs({8195, 768}), ElementsAre(winner, as_shipped.runs({8195, 768}).back()));
  EXPECT_EQ(with_defaults.runs({8195, 768}, false), as_shipped.runs({8195, 768}, false));
  for (const Shape other : {Shape{16, 768}, {8195, 772}}) EXPECT_EQ(with_defaults.runs(other), as_shipped.runs(other));
}

TEST(Merging, OtherEntriesStayAndTheOrderOfTuningDoesNotShow) {
  const json mine = entry(R"({"dtypes": ["f32", "f16"], "width": 40, "rows": {"min": 8}, "exceeds_cache": false})");
  const json other = entry(R"({"pass": "backward", "width": 40})"), winner = {{"unroll", 2}};
  const std::vector<Job> all = jobs({{8, 40}, {8, 24}, {8, 72}, {999999, 72}});
  Document up = file_of({mine, other}), down = up;
  for (size_t i = 0; i < all.size(); i++) {
    up = up.with({{"rows_per_step", 2}}, all[i], shipped(), "").with(winner, all[i], shipped(), "");
    down = down.with({{"rows_per_step", 2}}, all[all.size() - 1 - i], shipped(), "");
    down = down.with(winner, all[all.size() - 1 - i], shipped(), "");
  }
  EXPECT_EQ(up.contents(), down.contents());
  const json &entries = up.contents()["kernels"];
  EXPECT_THAT(entries,
              testing::IsSupersetOf(
                  {other, entry(R"({"dtypes": ["f16"], "width": 40, "rows": {"min": 8}, "exceeds_cache": false})")}));
  for (const json &added : entries) EXPECT_NE(added.value("schedule", json()), (json{{"rows_per_step", 2}}));
  for (const Job &job : all) EXPECT_THAT(Library(up, false).runs(job.shapes[0]), ElementsAre(winner));
}

TEST(Merging, AnEntryOfBothOpsLosesOnlyWhatTheWinnerHides) {
  const Document mine = file_of({entry(
      R"({"op": ["layer_norm", "rms_norm"], "dtypes": ["f32", "f16"], "width": 40, "rows": {"min": 8}, "exceeds_cache": false})")});
  EXPECT_THAT(
      mine.with({{"unroll", 2}}, jobs({{8, 40}})[0], shipped(), "").contents()["kernels"],
      testing::IsSupersetOf(
          {entry(
               R"({"op": ["rms_norm"], "dtypes": ["f32", "f16"], "width": 40, "rows": {"min": 8}, "exceeds_cache": false})"),
           entry(R"({"dtypes": ["f16"], "width": 40, "rows": {"min": 8}, "exceeds_cache": false})")}));
}

TEST(Merging, ARangeGoesIntoTheShippedFileBehindTheEntriesForOtherCalls) {
  const json winner = {{"unroll", 8}};
  const Document document = shipped().with(winner, jobs({{90, 601}, {90, 899}}, {"600-900"})[0], shipped(), "");
  EXPECT_EQ(document.contents()["kernels"].size(), shipped().contents()["kernels"].size() + 1);
  EXPECT_THAT(Library(document, false).runs({90, 777}), ElementsAre(winner));
  EXPECT_EQ(Library(document, false).runs({1, 768}), Library(file_of(), true).runs({1, 768}));
}

TEST(Merging, OneRowAndManyEachKeepTheirOwnWinnerInEitherOrder) {
  const std::vector<Job> all = jobs({{1, 4096}, {64, 4096}});
  const std::vector<json> winners = {{{"unroll", 2}}, {{"unroll", 3}}};
  for (const size_t first : {0, 1}) {
    Document document = file_of();
    for (const size_t i : {first, 1 - first}) document = document.with(winners[i], all.at(i), shipped(), "");
    for (const size_t i : {0, 1}) EXPECT_THAT(Library(document, true).runs(all[i].shapes[0]), ElementsAre(winners[i]));
  }
}

TEST(Merging, AWinnerOnManyRowsLeavesFewRowsAsShipped) {
  const json winner = {{"unroll", 3}};
  const std::vector<Job> all = jobs({{1, 4096}, {5, 4096}, {64, 4096}});
  const Library as_shipped(file_of(), true);
  for (const Document &before : {file_of(), file_of().completed(all.at(0), shipped(), "")}) {
    const Library tuned(before.with(winner, all.at(1), shipped(), ""), true);
    EXPECT_THAT(tuned.runs({8, 4096}), ElementsAre(winner));
    for (int64_t rows = 1; rows <= kFewRows; rows++) EXPECT_EQ(tuned.runs({rows, 4096}), as_shipped.runs({rows, 4096}));
  }
}

TEST(Merging, AKernelThatStreamsIsTimedWithTheWholeStepsThatItShipsWith) {
  const Job job = jobs({{999999, 100}}).at(0);
  const Part part =
      file_of().with({{"rows_per_step", 8}, {"stores", "staged"}}, job, shipped(), "").plan(job, shipped()).at(0);
  EXPECT_EQ(part.conditions.row_multiple, 8);
  EXPECT_EQ(conditions_of(part.recipe, shipped().target()).row_multiple, 8);
}

TEST(Merging, OnCudaTheWidthAloneChoosesAndAWideRowGetsTheTiledKernel) {
  verify::library_tables();  // makes the shipped ops known, which cuda.json names
  const Document cuda(compiler::read_json_file(SCHEDULES_DIR "/cuda.json"), "cuda.json");
  const Document empty(document_of({}, Target::kCuda), "");
  const json shapes =
      json::parse(R"([{"rows": 1, "width": 1001}, {"rows": 9999999, "width": 1001}, {"rows": 1, "width": 30001}])");
  const json choices = {{"op", {"layer_norm"}}, {"pass", {"forward"}}, {"dtype", {"f32"}}};
  const std::vector<Job> all =
      jobs_of(calls_of(shapes.get<std::vector<json>>(), choices), {}, {Target::kCuda, 1 << 20});
  ASSERT_EQ(all.size(), 2);
  EXPECT_EQ(all[0].shapes_text(), "1x1001 9999999x1001");
  const Plan ragged = empty.completed(all[0], cuda, "").plan(all[0], cuda);
  ASSERT_EQ(ragged.size(), 1);
  EXPECT_EQ(ragged[0].recipe["schedule"], empty.schedules(all[0], cuda).at(0));
  EXPECT_EQ(empty.completed(all[1], cuda, "").plan(all[1], cuda).at(0).conditions.columns_per_thread, 8);
}

}  // namespace
}  // namespace normkiln::tune

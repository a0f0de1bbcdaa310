// `normkiln tune` as a user meets it. Runs are ended by what they have done, not by the clock, and where one kernel
// has to beat another, the other is made a thousand times slower.
#include <gmock/gmock.h>

#include "tests/support/files.h"
#include "tools/tune/output.h"
#include "tools/tune/search/tune_job.h"

namespace normkiln::tune {
namespace {

using testing::HasSubstr;
using tests::Outcome;
using tests::shell;

constexpr const char *kTune = "'" NORMKILN_COMMAND "' tune ";
constexpr const char *kOneShape = " --shape 67x1000 --pass forward --budget 1h ";
constexpr const char *kQuickShape = " --shape 1x32 --pass forward --budget 1h ";  // whose kernels compile soonest

// Sends the signal once the shell's condition holds. The command's output is in `log` meanwhile.
Outcome run_until(const std::string &command, const std::string &condition, const std::string &signal) {
  return shell(": >log; TMPDIR=. " + command + " >log 2>&1 & until " + condition +
               " || ! kill -0 $!; do sleep 0.05; done; kill -" + signal +
               " $!; wait $!; status=$?; cat log; exit $status");
}

// Starts a run of normkiln-gen for layer_norm in f32, which takes the shipped kernels from the build if it can.
constexpr const char *kGenerateLayerNorm = "'" NORMKILN_GEN "' --ops layer_norm --dtypes f32 ";

std::vector<json> journal_lines(const std::string &key) {
  std::vector<json> found;
  std::ifstream lines("my.json.journal");
  for (std::string line; std::getline(lines, line);) {
    if (const json record = json::parse(line); record.contains(key)) found.push_back(record);
  }
  return found;
}

class Tune : public tests::InTemporaryFolder {
 protected:
  static Target target() { return machine_for().best_target; }
  static std::string target_name() { return file_name_of(target()); }
  static json entries() { return compiler::read_json_file("my.json")["kernels"]; }
};

TEST_F(Tune, BadInputIsRefusedAndTheOutputLeftAlone) {
  write(R"({"version": 1, "shapes": [{"rows": 4, "widht": 8}]})", "typo.json");
  write(R"({"version": 2, "calls": []})", "later.json");
  const std::string arm = document_of({}, Target::kNeon).dump(), out = " --out my.json";
  write(arm, "arm.json");
  write("{ not JSON", "broken.json");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {out, "needs --shape, --shapes-file or --from"},
      {"--shape 4x8", "--out is required"},
      {"--shape 512,768" + out, "write 512x768 for one shape, or 1x512,1x768 for 2 shapes"},
      {"--shape 4x8 --budget 5d" + out, "expected a time such as"},
      {"--shape 4x8 --budget nan" + out, "expected a time such as"},
      {"--shape 4x8 --width-range 9-3" + out, "expected widths such as 256-511"},
      {"--shape 4x8 --width-range 512-1,024" + out, "with no comma inside a number"},
      {"--shape 4x8 --width-range 1-9,9-" + out, "overlaps another"},
      {"--shape 999999999x99999" + out, "but this machine has"},
      {"--shapes-file typo.json" + out, R"(typo.json: shapes[0]: unknown key "widht"; did you mean "width"?)"},
      {"--shape 4x8x2x2 --channels-first" + out, "none of the shapes can be tuned"},
      {"--shape 4x8 --op mine" + out, R"(this library has no op "mine")"},
      {"--shape 4x8 --op layer_norm_i8 --pass backward" + out, "layer_norm_i8 has no backward"},
      {"--shape 4x8 --op rms_norm_gemma --residual" + out, "a residual is for layer_norm and rms_norm"},
      {"--shape 4x8 --library arm.json" + out, "arm.json: it is not a library that normkiln-gen wrote"},
      {"--shapes-file later.json" + out, "unknown version 2"},
      {"--shape 4x8 --out arm.json", "arm.json is for arm-neon, but this run tunes " + target_name()},
      {"--shape 4x8 --out broken.json", "broken.json: parse error at line 1"},
      {"--shape 4x8 --out nowhere/my.json", "cannot be written"},
      {"--shape 4x8 --pack ." + out, "exists; choose a new or an empty folder"},
      {"--shape 4x8 --pack p --target arm-neon" + out, "does not run on neon"},
      {"--shape 4x8 --pack p --runner arm.json" + out, "expected the normkiln command"},
      {"--from ." + out, "pack.json: cannot be read"}};
  for (const auto &[arguments, message] : cases) {
    const Outcome outcome = shell(kTune + arguments);
    EXPECT_GT(outcome.status, 0) << arguments;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
  EXPECT_EQ(read_text("arm.json"), arm);
  EXPECT_EQ(read_text("broken.json"), "{ not JSON");
  EXPECT_EQ(std::distance(fs::directory_iterator("."), {}), 4);
}

TEST_F(Tune, WithNoTimeItWritesTheCurrentScheduleAndSaysSo) {
  const Outcome outcome = shell(kTune + std::string("--shape 67x1000 --budget 1e-9s --out my.json"));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.output, HasSubstr("no time to measure"));
  ASSERT_GE(entries().size(), 2);
  for (const json &entry : entries()) EXPECT_EQ(entry["measured_on"], "nothing; a copy of the shipped entry");
}

// These are about the clock. `timeout` kills a command that runs on, here or five seconds after it passes on a signal.
class PunctualTune : public Tune {
 protected:
  static std::string within(int seconds) { return "TMPDIR=. timeout -s KILL " + std::to_string(seconds) + " " + kTune; }
  static Outcome signal_when(const std::string &flags, const std::string &condition, const std::string &signal) {
    return run_until("timeout --foreground -k 5 1h " + (kTune + flags) + " --budget 1h", condition, signal);
  }
  static std::string most_shapes() {
    json shapes;
    for (size_t width = 1; width <= kMostShapes; width++) shapes.push_back({{"rows", 64}, {"width", width}});
    return "--pass forward --shapes-file " + write(json{{"version", 1}, {"shapes", shapes}}.dump(), "shapes.json");
  }
  static void expect_whole(const Outcome &outcome, int status) {
    EXPECT_EQ(outcome.status, status) << outcome.output.substr(0, 1000);
    EXPECT_FALSE(open_output("my.json", target()).contents()["kernels"].empty());
    EXPECT_EQ(shell("ls -d normkiln-* 2>/dev/null").output, "");
    fs::remove("my.json");
  }
};

TEST_F(PunctualTune, ThousandsOfShapesKeepTheBudgetAndStopAtASignal) {
  const std::string flags = most_shapes() + " --out my.json";
  const Outcome outcome = shell(within(5) + flags + " --budget 1s");
  EXPECT_THAT(outcome.output, HasSubstr("4096 of 4096 groups are not measured; give a larger --budget"));
  expect_whole(outcome, 0);
  expect_whole(signal_when(flags, "grep -q '^.1/4096' log", "TERM"), 130);
}

TEST_F(PunctualTune, PackingThousandsOfShapesKeepsTheBudgetAndStopsAtASignal) {
  const std::string flags = most_shapes() + " --pack pack --out my.json";
  EXPECT_THAT(shell(within(5) + flags + " --budget 0.5s").output, HasSubstr("give a larger --budget"));
  EXPECT_EQ(signal_when(flags, "ls -d normkiln-* >/dev/null 2>&1", "INT").status, 130);
  EXPECT_EQ(shell("ls -d normkiln-* pack 2>/dev/null").output, "");
}

TEST_F(PunctualTune, GigabytesOfTensorsKeepTheBudgetAndStopAtASignal) {
  const std::string flags = "--shape 131072x2048 --dtype f16 --pass backward --out my.json";
  expect_whole(shell(within(3) + flags + " --budget 0.5s"), 0);
  expect_whole(signal_when(flags, "grep -q '^.1/1' log", "INT"), 130);
}

TEST_F(Tune, TheOtherFormsAreTimedAndGetEntriesOfTheirOwn) {
  for (const auto &[flags, key] :
       {std::pair{"--shape 1x32 --residual", "residual"}, {"--shape 1x8x4x4 --channels-first", "channels_first"}}) {
    fs::remove("my.json.journal");
    const Outcome outcome =
        run_until(kTune + std::string(flags) + " --op rms_norm --pass backward --budget 1h --out my.json",
                  "grep -qs log_ratio my.json.journal", "INT");
    EXPECT_EQ(outcome.status, 130) << outcome.output;
    EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
    const json written = entries();
    EXPECT_TRUE(std::ranges::any_of(written, [&, key = key](const json &entry) {
      return entry["op"] == "rms_norm" && entry.contains(key);
    })) << written;
  }
}

TEST_F(Tune, TakesOpsWithRotationsAndGroups) {
  for (const char *op : {"rms_norm_rope", "add_rms_norm_f8_blocks"}) {
    fs::remove("my.json.journal");
    const Outcome outcome =
        run_until(kTune + ("--op " + std::string(op)) + " --shape 4x128 --pass forward --budget 1h --out my.json",
                  "grep -qs log_ratio my.json.journal", "INT");
    EXPECT_EQ(outcome.status, 130) << outcome.output;
    EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
    EXPECT_TRUE(std::ranges::any_of(entries(), [&](const json &entry) { return entry["op"] == op; }));
  }
}

TEST_F(Tune, ResumesAfterAKillAndWritesOnCtrlC) {
  const std::string command = kTune + std::string(kQuickShape) + "--out my.json";
  const auto measured = [](size_t n) {
    return "[ $(cat my.json.journal | grep -c log_ratio) -ge " + std::to_string(n) + " ]";
  };
  EXPECT_EQ(run_until(command, measured(4), "KILL").status, 137);
  EXPECT_FALSE(fs::exists("my.json"));
  const std::vector<json> first = journal_lines("log_ratio");

  const Outcome outcome = run_until(command, measured(first.size() + 2), "INT");
  EXPECT_EQ(outcome.status, 130);
  EXPECT_THAT(outcome.output, HasSubstr("resuming after"));
  EXPECT_THAT(outcome.output, HasSubstr("before us"));
  EXPECT_TRUE(entries().at(0).contains("measured_on"));
  const std::vector<json> all = journal_lines("log_ratio");
  for (size_t i = first.size(); i < all.size(); i++) {
    for (const json &earlier : first) EXPECT_NE(all[i]["schedule"], earlier["schedule"]);
  }
  const Outcome other = run_until(command + " --threads 2", measured(all.size() + 1), "KILL");
  EXPECT_EQ(other.status, 137);
  EXPECT_THAT(other.output, testing::Not(HasSubstr("resuming")));
}

TEST_F(Tune, ProgressClaimsNoGainBeforeTheRounds) {
  const Outcome outcome = run_until(kTune + std::string(kQuickShape) + "--out my.json", "grep -q tried log", "KILL");
  EXPECT_THAT(outcome.output, HasSubstr("tried; to be compared with the current schedule: {"));
  EXPECT_THAT(outcome.output, testing::Not(testing::ContainsRegex("[0-9]\\.[0-9]+[x%]")));
}

TEST_F(Tune, ACandidateThatDoesNotCompileIsRecordedAndSkipped) {
  fs::create_directories("it's $x/bin");
  fs::create_directories("it's $x/share/normkiln");
  fs::create_directory_symlink(SCHEDULES_DIR, "it's $x/share/normkiln/schedules");
  fs::copy_file(NORMKILN_COMMAND, "it's $x/bin/normkiln");
  // Refuses every run that has the last kernel of the first batch in it.
  write(
      "#!/bin/sh\nfor last; do :; done\n[ $# -gt 5 ] && [ ! -e cursed ] && echo \"$last\" >cursed\n"
      "[ -e cursed ] && echo \"$*\" | grep -qFf cursed && echo cursed && exit 1\nexec '" NORMKILN_GEN "' \"$@\"\n",
      "it's $x/bin/normkiln-gen");
  fs::permissions("it's $x/bin/normkiln-gen", fs::perms::owner_all);
  run_until("it*/bin/normkiln tune --out my.json" + std::string(kQuickShape),
            "grep -q skipped log && grep -q log_ratio my.json.journal", "KILL");
  ASSERT_EQ(journal_lines("failure").size(), 1);
  EXPECT_EQ(journal_lines("failure")[0]["failure"], "did not compile: cursed");
  EXPECT_FALSE(journal_lines("log_ratio").empty());
}

TEST_F(Tune, AShapeThatAFileRepeatsThousandsOfTimesIsPackedOnceAndThePrintedCommandCanBePasted) {
  write(json{{"version", 1}, {"shapes", std::vector<json>(20000, {{"rows", 1}, {"width", 32}})}}.dump(), "shapes.json");
  const Outcome outcome =
      run_until(kTune + std::string("--shapes-file shapes.json --pack 'my pack' --out \"it's mine.json\""),
                "grep -q compiled log", "INT");
  EXPECT_EQ(compiler::read_json_file("my pack/candidates/pack.json")["shapes"].size(), 2);
  EXPECT_THAT(outcome.output, HasSubstr("Copy 'my pack' to"));
  const std::string printed = outcome.output.substr(outcome.output.find("./normkiln"));
  EXPECT_EQ(shell("printf '%s|' " + printed).output, "./normkiln|tune|--from|.|--out|it's mine.json|");
}

// The stand-in driver interprets PTX, and makes its times up.
TEST_F(Tune, APackForCudaIsCheckedAndTimedOnTheDriver) {
  if (library_dispatch().family(Target::kCuda, Pass::kForward, NORMKILN_F32).empty())
    GTEST_SKIP() << "built without CUDA";
  const std::string driver = "LD_LIBRARY_PATH='" STAND_IN_DIR "' ", shapes = "--device cuda --shape 5x40,70x40 ";
  EXPECT_THAT(shell(driver + kTune + shapes + "--threads 2 --out my.json").output, HasSubstr("for the CPU alone"));
  EXPECT_THAT(shell(driver + kTune + shapes + "--dtype f64 --out my.json").output,
              HasSubstr("f64 has only the general kernel, which cannot be tuned"));
  EXPECT_THAT(shell("CUDA_VISIBLE_DEVICES= " + driver + kTune + shapes + "--out my.json").output,
              HasSubstr("cannot use the GPU"));
  run_until(kTune + shapes + "--budget 1h --pack made --out my.json", "grep -q compiled log", "INT");
  fs::rename("made", "pack");
  const Outcome outcome = shell(driver + "pack/normkiln tune --from pack --budget 1h --out my.json");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, testing::ContainsRegex("backward +f32 +70x40 +[0-9]"));
  EXPECT_GE(journal_lines("log_ratio").size(), 8);
  EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
  std::vector<std::string> written;
  for (const json &entry : entries()) {
    const std::string note = entry["measured_on"];
    written.push_back(entry.value("pass", "") + " " + entry.value("rows", json()).dump() +
                      note.substr(note.find("sm_90;") + 5));
    EXPECT_FALSE(entry.contains("exceeds_cache"));
  }
  EXPECT_THAT(written, testing::UnorderedElementsAre(R"(forward {"max":64}; 5x40)", R"(forward {"min":65}; 70x40)",
                                                     "backward null; 5x40 70x40"));
  EXPECT_THAT(shell(kGenerateLayerNorm + std::string("my.json --targets cuda --list -o libmy.a")).output,
              testing::ContainsRegex("layer_norm_backward_f32_cuda_[a-z0-9_]+ +my.json: kernels"));

  // A kernel for narrower rows, in the place of a candidate, leaves columns unwritten.
  json manifest = compiler::read_json_file("pack/candidates/pack.json");
  manifest["candidates"][0][1] = json::array({manifest["candidates"][0][1][0]});
  for (const int other : {1, 2}) manifest["candidates"][other][1] = json::array();
  write(manifest.dump(), "pack/candidates/pack.json");
  Part right = {{}, manifest["candidates"][0][0]}, wrong = right;
  right.recipe["schedule"] = manifest["candidates"][0][1][0];
  wrong.recipe["width"] = 8;
  fs::create_directory("work");
  Modules modules("work", Target::kCuda, NORMKILN_GEN);
  ASSERT_TRUE(modules.build({{wrong}}, INFINITY));
  fs::rename(modules.path_of(wrong), Modules("pack/candidates", Target::kCuda).path_of(right));
  EXPECT_THAT(shell(driver + "pack/normkiln tune --from pack --budget 1h --out other.json").output,
              testing::ContainsRegex("skipped .*: wrong at"));
}

TEST_F(Tune, AShapeFileMayNameOpFilesAndCopiesOfShippedEntriesGetTheirNames) {
  write(R"({"version": 1, "shapes": [{"rows": 9, "width": 40, "op": "layer_norm_i8"},
                                     {"rows": 9, "width": 40, "op": "rms_norm_gemma"}]})",
        "shapes.json");
  const json own = {
      {"op", "*"}, {"pass", "forward"}, {"dtypes", {"f32"}}, {"width", 64}, {"measured_on", "another machine"}};
  write(document_of({own}, target()).dump());
  const Outcome outcome = shell(kTune + std::string("--shapes-file shapes.json --budget 1e-9s --out my.json"));
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  std::set<std::string> found;
  for (const json &entry : entries()) found.insert(entry.value("op", "") + " " + entry.value("pass", ""));
  EXPECT_THAT(found, testing::ElementsAre("* forward", "layer_norm_i8 forward", "rms_norm_gemma backward",
                                          "rms_norm_gemma forward"));
  EXPECT_EQ(entries()[0], own);
}

class TuneOwnOp : public Tune {
 protected:
  // It has a shipped op's name, and another formula.
  static Outcome generate(const std::string &factor, const std::string &more = "") {
    write(R"json({"version": 1, "name": "rms_norm_gemma", "inputs": {"x": "element", "eps": "scalar"},
                  "formula": ["y = rms_norm(x, eps) * )json" +
              factor + R"("], "outputs": {"y": "element"}})",
          "op.json");
    return shell("'" NORMKILN_GEN "' op.json -o libmine.so --dtypes bf16 --passes forward --targets " + target_name() +
                 more);
  }
  const std::string command_ = kTune + std::string("--library libmine.so --shape 1x32 --budget 1h --out my.json");
};

TEST_F(TuneOwnOp, WhatItWritesBuildsAndAnotherFormulaStartsAfresh) {
  ASSERT_EQ(generate("2").status, 0);
  const Outcome outcome = run_until(command_, "grep -qs log_ratio my.json.journal", "INT");
  ASSERT_EQ(outcome.status, 130) << outcome.output;
  EXPECT_THAT(outcome.output, testing::ContainsRegex("rms_norm_gemma +forward +bf16 +1x32 +[0-9]"));
  const std::vector<json> first = journal_lines("log_ratio");
  EXPECT_THAT(generate("3", " my.json --list").output,
              testing::ContainsRegex("rms_norm_gemma_forward_bf16_[a-z0-9_]+ +my.json: kernels"));

  const Outcome other =
      run_until(command_, "[ $(grep -c log_ratio my.json.journal) -gt " + std::to_string(first.size()) + " ]", "KILL");
  EXPECT_THAT(other.output, testing::Not(HasSubstr("resuming")));
  EXPECT_NE(journal_lines("log_ratio").back()["context"]["formula"], first[0]["context"]["formula"]);
  EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
}

TEST_F(TuneOwnOp, APackNeedsNeitherTheOpFileNorTheLibrary) {
  ASSERT_EQ(generate("2").status, 0);
  run_until(command_ + " --pack pack", "grep -q compiled log", "INT");
  fs::remove("op.json");
  fs::remove("libmine.so");
  const Outcome outcome = run_until("pack/normkiln tune --from pack --budget 1h --out my.json",
                                    "grep -qs log_ratio my.json.journal", "INT");
  EXPECT_THAT(outcome.output, testing::ContainsRegex("rms_norm_gemma +forward +bf16 +1x32 +[0-9]"));
  EXPECT_FALSE(journal_lines("log_ratio").empty());
  EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
}

TEST_F(TuneOwnOp, AModulesNameFollowsTheFormula) {
  std::set<fs::path> names;
  for (const std::string formula : {"y = x * 2", "y = x * 3"}) {
    Part part = {{}, json::object()};
    part.conditions.form.op =
        compiler::read_op_text(
            R"({"version": 1, "name": "mine", "inputs": {"x": "element"}, "outputs": {"y": "element"},
                                   "formula": [")" +
                formula + R"("]})",
            "op.json")
            .id();
    names.insert(Modules(".", target()).path_of(part));
  }
  EXPECT_EQ(names.size(), 2);
}

// A pack, moved away from its compiler, whose modules can be meddled with. All data counts as beyond the cache.
class PackedTune : public Tune {
 protected:
  // Compiling is slow, so tests with the same flags get copies of one pack.
  void pack(const std::string &flags = kOneShape) {
    static const TemporaryFolder kPacks;
    const fs::path kept = kPacks.path() / fingerprint(flags);
    if (!fs::exists(kept)) {
      json seed = job_.entry;
      seed["schedule"] = streaming_;
      write(document_of({seed}, target()).dump(), "seed.json");
      run_until(kTune + flags + "--pack made --out seed.json", "grep -q compiled log", "INT");
      fs::copy("made", kept, fs::copy_options::recursive);
      fs::remove_all("made");
    }
    fs::copy(kept, "pack", fs::copy_options::recursive);
    manifest_ = compiler::read_json_file("pack/candidates/pack.json");
    for (const fs::path &module : std::vector<fs::path>(fs::directory_iterator("pack/candidates"), {})) {
      if (module.extension() != ".so") continue;
      fs::rename(module, module.string() + ".real");
      fs::copy_file(MEDDLING_MODULE, module);
    }
  }

  std::string module_of(const Part &part) const { return Modules("pack/candidates", target()).path_of(part); }
  void set_mode(const Part &part, const std::string &mode) const { write(mode, module_of(part) + ".mode"); }
  json &pool() { return manifest_["candidates"][0][1]; }

  Outcome measure() const {
    write(manifest_.dump(), "pack/candidates/pack.json");
    return shell("NORMKILN_CACHE_BYTES=1 pack/normkiln tune --from pack --budget 1h --out my.json");
  }

  json streaming_ = {{"sum_rows", 2}, {"rows_per_step", 4}, {"stores", "streaming"}}, manifest_;
  Job job_ = jobs_of({{{"op", "layer_norm"}, {"pass", "forward"}, {"dtype", "f32"}, {"rows", 67}, {"width", 1000}}}, {},
                     {target(), 1, machine_for().vendor})[0];
  Document empty_{document_of({}, target()), ""};
  Document shipped_{compiler::read_json_file(SCHEDULES_DIR "/" + target_name() + ".json"), "shipped"};
  Candidates candidates_{job_, empty_, shipped_};
};

TEST_F(PackedTune, CandidatesThatCrashHangOrAreWrongAreRecordedAndSkipped) {
  pack();
  const std::array<std::pair<const char *, const char *>, 4> faults = {{{"crash", "crashed: Segmentation fault"},
                                                                        {"hang", "ran for over"},
                                                                        {"wrong", "bits differ"},
                                                                        {"slow", nullptr}}};
  ASSERT_GE(pool().size(), faults.size());
  pool().erase(pool().begin() + faults.size(), pool().end());
  for (size_t i = 0; i < faults.size(); i++) set_mode(candidates_.plan_of(pool()[i])[0], faults[i].first);
  const Outcome outcome = measure();
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, HasSubstr("nothing better found among 4"));
  std::map<json, std::string> failures;
  for (const json &record : journal_lines("failure")) failures[record["schedule"]] = record["failure"];
  EXPECT_EQ(failures.size(), 3);
  for (size_t i = 0; i < 3; i++) EXPECT_THAT(failures[pool()[i]], HasSubstr(faults[i].second));
  const Document written(compiler::read_json_file("my.json"), "my.json");
  EXPECT_EQ(written.schedules(job_, shipped_), empty_.schedules(job_, shipped_));
  EXPECT_FALSE(entries().empty());
  const Outcome again = measure();
  EXPECT_EQ(again.status, 0);
  EXPECT_THAT(again.output, testing::AllOf(HasSubstr("resuming after 4"), testing::Not(HasSubstr("skipped"))));

  // A full disk is not a candidate's fault. Nor, in a journal of a release, is a hang, which may have been Ctrl-Z.
  shell(
      R"(sed -i 's/crashed: Segmentation fault/did not compile: No space left on device/; s/"hangs":true,//' my.json.journal)");
  for (size_t i = 0; i < 2; i++) set_mode(candidates_.plan_of(pool()[i])[0], "slow");
  EXPECT_THAT(measure().output,
              testing::AllOf(HasSubstr("resuming after 2"), HasSubstr("among 4"), testing::Not(HasSubstr("skipped"))));
}

// Here the current schedule is no module, since the shipped library copies such a call for a dense kernel.
TEST_F(PackedTune, ALastRoundThatCtrlCFallsIntoIsRunAgainEvenForAFormWithNoShippedKernel) {
  pack(" --shape 2x24x14x14 --channels-first --residual --pass forward --budget 1h ");
  pool() = json::array({json::object()});
  set_mode({{}, manifest_["candidates"][0][0]}, "ctrl-c");
  const Outcome outcome = measure();
  EXPECT_EQ(outcome.status, 130) << outcome.output;
  EXPECT_EQ(tests::read_file("presses"), ".");
  EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
  EXPECT_EQ(journal_lines("finalists").size(), kMostRounds);
  EXPECT_THAT(outcome.output, testing::ContainsRegex("forward +f32 +2x24x196 +[0-9]"));
  EXPECT_TRUE(fs::exists("my.json"));
}

TEST_F(PackedTune, APackHasTheShippedSchedulesOfEachVendorAndTakesThoseOfItsMachine) {
  pack();
  for (const Vendor vendor : kVendors) {
    for (const int64_t cache_bytes : {int64_t{1}, INT64_MAX}) {
      const Job job = jobs_of(manifest_["shapes"], {}, {target(), cache_bytes, vendor}).at(0);
      EXPECT_EQ(Modules("pack/candidates", target()).failure_of(Candidates(job, empty_, shipped_).current()), "");
    }
  }
  ASSERT_EQ(shell("NORMKILN_CACHE_BYTES=1 pack/normkiln tune --from pack --budget 1e-9s --out my.json").status, 0);
  EXPECT_EQ(entries(), empty_.completed(job_, shipped_, "nothing; a copy of the shipped entry").contents()["kernels"]);
}

TEST_F(PackedTune, ASecondCtrlCEndsTheLastRoundAndTheEarlierOnesDecide) {
  pack();
  pool() = json::array({streaming_});
  set_mode(candidates_.plan_of(streaming_)[0], "ctrl-c-twice");
  set_mode(candidates_.current()[0], "slow");
  const Outcome outcome = measure();
  EXPECT_EQ(outcome.status, 130) << outcome.output;
  EXPECT_EQ(tests::read_file("presses"), "..");
  EXPECT_THAT(journal_lines("failure"), testing::IsEmpty());
  EXPECT_EQ(journal_lines("finalists").size(), kMostRounds - 1);
  EXPECT_EQ(entries().at(0)["schedule"], streaming_);
}

TEST_F(PackedTune, TheGeneratedLibraryRunsTheKernelsThatWon) {
  pack();
  pool() = json::array({streaming_});
  for (const Part &part : candidates_.current()) set_mode(part, "slow");
  const Outcome outcome = measure();
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, testing::ContainsRegex("forward +f32 +67x1000 .*x +tuned"));
  EXPECT_EQ(entries()[0]["schedule"], streaming_);
  EXPECT_THAT(entries()[0]["measured_on"].get<std::string>(), HasSubstr("; 1 thread; 67x1000"));

  for (const std::string flag : {"", "--with-defaults"}) {
    const Outcome probe = shell(kGenerateLayerNorm + std::string("my.json --passes forward -o libmy.a --targets ") +
                                target_name() + " " + flag +
                                " && '" CXX_COMPILER "' '" SELECTION_PROBE "' '" VERIFY_LIBRARY "' '" OPEN_RUNTIME
                                "' libmy.a -o probe && NORMKILN_CACHE_BYTES=1 ./probe");
    ASSERT_EQ(probe.status, 0) << probe.output;
    std::istringstream lines(probe.output);
    std::vector<int> shares;
    Range width{};
    std::string file, place;
    for (int rows = 0; lines >> rows >> width.min >> width.max >> file >> place;) {
      json recipe = job_.entry;
      recipe.erase("exceeds_cache");
      recipe["width"] = width_key(width);
      const json listed = file == "my.json:" ? entries() : shipped_.contents()["kernels"];
      const json &origin = listed[std::stoi(place.substr(8))];
      if (origin.contains("schedule")) recipe["schedule"] = origin["schedule"];
      EXPECT_THAT("\n" + read_text(module_of({{}, recipe}) + ".rows"), HasSubstr("\n" + std::to_string(rows) + "\n"));
      shares.push_back(rows);
    }
    EXPECT_THAT(shares, testing::ElementsAre(64, 3));
  }
}

}  // namespace
}  // namespace normkiln::tune

// The files that the tuner reads and writes: its output, its journal and shapes.
#include "tests/support/files.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>

#include "tests/tune/made_up.h"
#include "tools/os/child.h"
#include "tools/tune/output.h"
#include "tools/tune/rewrite.h"

namespace normkiln::tune {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

template <typename Action>
void expect_refusal(Action action, const std::string &message) {
  EXPECT_THAT(action, ThrowsMessage<std::runtime_error>(HasSubstr(message)));
}

// As on a full disk, a write past `bytes` is cut short and fails.
std::string on_full_disk(rlim_t bytes, const std::function<void()> &action) {
  const auto limited = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit = {bytes, bytes};
    setrlimit(RLIMIT_FSIZE, &limit);
    action();
    return "";
  };
  return run_in_child(limited, INFINITY, INFINITY).text;
}

using TunerFiles = tests::InTemporaryFolder;

TEST_F(TunerFiles, TheOutputIsOldOrNew) {
  const std::string old = "\xEF\xBB\xBF// mine\r\n" + file_of({entry(R"({"width": 7})")}).contents().dump() + "\r\n";
  fs::create_symlink(write(old, "real.json"), "my.json");
  save_output("my.json", open_output("my.json", Target::kAvx2));
  EXPECT_EQ(read_text("my.json"), old);

  const Document tuned =
      open_output("my.json", Target::kAvx2).with({{"unroll", 2}}, jobs({{1, 64}})[0], shipped(), "\"\n");
  EXPECT_THAT(on_full_disk(old.size(), [&] { save_output("my.json", tuned); }),
              HasSubstr("my.json: cannot be written"));
  EXPECT_EQ(read_text("my.json"), old);
  save_output("my.json", tuned);
  EXPECT_EQ(std::distance(fs::directory_iterator("."), {}), 2);
  EXPECT_EQ(compiler::read_json_file("real.json"), tuned.contents());
  EXPECT_THAT(read_text("my.json"), testing::StartsWith("\xEF\xBB\xBF// mine\r\n"));
  EXPECT_THAT(read_text("my.json"), testing::Not(testing::ContainsRegex("[^\r]\n")));
}

TEST_F(TunerFiles, TheOutputKeepsItsCommentsAndTheTextOfOtherEntries) {
  const std::string head = R"(// Mine: "kernels": [{
{"$schema": "a//b\"[", "version": 1, "kernels": [ // the list
  /* stays, ] */
  {"op":"rms_norm", "pass":"forward", /* inside */ "dtypes":["f32"], "width":9}, // beside)",
                    tail = "\n  // last\n], \"target\": \"x86-avx2\"} // end";
  write(head + R"(
  // why 40
  {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": 40, // was slow
   "rows": {"min": 8}, "exceeds_cache": false} // hidden
  , {"op": "rms_norm", "pass": "backward", "dtypes": ["f32"]} // has no comma)" +
        tail);
  const Job job = jobs({{8, 40}})[0];
  save_output("my.json", open_output("my.json", Target::kAvx2).with({{"unroll", 2}}, job, shipped(), "here"));
  EXPECT_EQ(read_text("my.json"), head + R"(
    // why 40
    // was slow
    // hidden
    {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": 40, "rows": {"min": 8}, "exceeds_cache": false,
     "schedule": {"unroll": 2},
     "measured_on": "here"},
   {"op": "rms_norm", "pass": "backward", "dtypes": ["f32"]} // has no comma)" +
                                      tail);
}

TEST_F(TunerFiles, ACommentSurvivesEachEditWhereverItStands) {
  const std::vector<json> old = {entry(R"({"width": 7})"), entry(R"({"width": 8})")};
  const json added = entry(R"({"width": 9})");
  const std::string text = file_of(old).contents().dump();
  for (size_t at = 0; at < text.size(); at++) {
    if (std::string_view("{}[],:").find(text[at]) == std::string_view::npos) continue;
    for (const std::vector<json> &entries :
         {std::vector<json>{}, {old[1]}, {added, old[0]}, {old[0], added, old[1]}, {old[0], old[1], added}}) {
      const std::string edited =
          with_entries(std::string(text).insert(at + 1, "// ], \"\n"), old, entries, inline_text);
      ASSERT_THAT(edited, HasSubstr("// ], \"\n"));
      ASSERT_EQ(compiler::parse_json(edited, "my.json"), document_of(entries, Target::kAvx2)) << edited;
    }
  }
}

TEST_F(TunerFiles, AJournalOpensWhereverItWasCut) {
  const json here = {{"threads", 1}}, elsewhere = {{"threads", 2}};
  Journal("whole").add(here, {{"n", 1}});
  const std::string whole = read_text("whole");
  for (size_t size = 0; size <= whole.size(); size++) {
    Journal(write(whole.substr(0, size), "cut")).add(here, {{"n", 2}});
    const Journal journal("cut");
    ASSERT_EQ(journal.records(here).size(), size + 1 >= whole.size() ? 2 : 1) << size;
    EXPECT_EQ(journal.records(here).back()["n"], 2);
    EXPECT_THAT(journal.records(elsewhere), testing::IsEmpty());
  }
  EXPECT_THAT(on_full_disk(whole.size() + 5, [&] { Journal("whole").add(here, {{"n", 2}}); }),
              HasSubstr("whole: cannot be written"));
  EXPECT_EQ(Journal("whole").records(here).size(), 1);
}

TEST_F(TunerFiles, AJournalIsNotSharedAndNoOtherFileIsTakenForOne) {
  const Journal first("busy");
  expect_refusal([] { Journal("busy"); }, "another normkiln tune is using it");
  expect_refusal([] { Journal(write("{\"normkiln_journal\":2}\n", "later")); }, "only journals of version 1");
  expect_refusal([] { Journal(write("notes", "notes")); }, "not a journal");
  EXPECT_EQ(read_text("notes"), "notes");
}

TEST_F(TunerFiles, AShapesOwnKeysOutrankTheFlags) {
  write("\xEF\xBB\xBF{\"version\": 1, // mine\r\n\"shapes\": [{\"rows\": 2, \"width\": 8.0, \"dtype\": \"f16\"}]}\r\n");
  const json choices = {{"op", {"layer_norm"}}, {"pass", {"forward", "backward"}}, {"dtype", {"f32", "f64"}}};
  EXPECT_EQ(json(calls_of(read_shapes_file("my.json"), choices)), json::parse(R"([
      {"op": "layer_norm", "pass": "forward", "dtype": "f16", "rows": 2, "width": 8},
      {"op": "layer_norm", "pass": "backward", "dtype": "f16", "rows": 2, "width": 8}])"));
}

}  // namespace
}  // namespace normkiln::tune

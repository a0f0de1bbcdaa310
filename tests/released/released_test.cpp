// Files that a release wrote, which are never edited. In 0.1.0/, `record_shapes` wrote shapes.json. `tune --pack` wrote
// pack/, whose binaries are left out and whose modules are listed, and `tune --from` then wrote tuned.json.
// In a6f0620/, `record_shapes` wrote shapes.json, and `tune` wrote tuned.json and its journal.
#include <gmock/gmock.h>

#include "generators/spec/knobs.h"
#include "tests/support/files.h"
#include "tools/tune/output.h"
#include "tools/tune/pack.h"
#include "tools/tune/search/tune_job.h"

namespace normkiln::tune {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Released : public tests::InTemporaryFolder {
 protected:
  void SetUp() override {
    InTemporaryFolder::SetUp();
    fs::copy(RELEASED_DIR "/0.1.0", ".", fs::copy_options::recursive);
  }

  static std::vector<Job> jobs(const std::vector<json> &calls) { return jobs_of(calls, {}, {Target::kAvx2, 1 << 20}); }
  static Job packed_job() { return jobs(read_pack("pack").calls).at(0); }
};

TEST_F(Released, AScheduleFileGivesItsKernelAndIsWrittenBackAsItWas) {
  const compiler::ScheduleFile file = compiler::read_schedule_file("tuned.json");
  ASSERT_EQ(file.entries.size(), 1);
  ASSERT_EQ(file.entries[0].kernels.size(), 1);
  EXPECT_EQ(file.entries[0].kernels[0].name, "layer_norm_forward_f32_avx2_n40_small_r4by2");
  EXPECT_THAT(knob_text(file.entries[0].kernels[0]), HasSubstr("sum_rows=2 sum_sweeps=1 write_rows=2 unroll=1"));
  save_output("again.json", open_output("tuned.json", Target::kAvx2));
  EXPECT_EQ(read_text("again.json"), read_text("tuned.json"));
}

TEST_F(Released, EveryShapeOfAShapeFileGetsAJob) {
  std::vector<std::string> found;
  for (const Job &job : jobs(read_shapes_file("shapes.json"))) found.push_back(job.title() + ": " + job.shapes_text());
  EXPECT_THAT(found, ElementsAre("layer_norm forward f32, width 40: 9x40", "layer_norm backward f32, width 40: 9x40",
                                 "layer_norm residual forward f32, width 48, up to 7 rows: 7x48",
                                 "layer_norm channels-first forward f32, width 24: 2x24x36",
                                 "rms_norm forward bf16, width 64, up to 7 rows: 5x64"));
}

TEST_F(Released, EveryLineOfAJournalBelongsToItsJob) {
  const std::string text = read_text("tuned.json.journal");
  const Job job = packed_job();
  const json context = {{"compiler", read_pack("pack").compiler_id},
                        {"machine", "AMD EPYC, cpu family 26, model 2"},
                        {"target", file_name_of(Target::kAvx2)},
                        {"threads", 1},
                        {"entry", job.entry},
                        {"shapes", job.shapes_text()}};
  EXPECT_EQ(Journal("tuned.json.journal").records(context).size(), std::ranges::count(text, '\n') - 1);
  EXPECT_EQ(read_text("tuned.json.journal"), text);
}

// Which kernel takes leftover rows may differ between releases. A pack is run by the command that it holds.
TEST_F(Released, EveryCandidateOfAPackIsProposedAndFindsItsModule) {
  const Workload pack = read_pack("pack");
  const Job job = packed_job();
  const Document empty(document_of({}, Target::kAvx2), "");
  const Candidates candidates(job, empty, pack.shipped);
  const std::vector<json> &pool = pack.pools.at(pool_key(job.entry));
  ASSERT_EQ(pool.size(), 12);
  EXPECT_THAT(candidates.search(pool).next(100), testing::UnorderedElementsAreArray(pool));
  const Modules modules(pack.modules, Target::kAvx2);
  for (const json &schedule : pool) {
    const Part own = candidates.plan_of(schedule).at(0);
    EXPECT_EQ(own.recipe.at("schedule"), schedule);
    EXPECT_THAT(read_text("pack/modules.txt"), HasSubstr(modules.path_of(own).filename().string())) << own.recipe;
  }
}

TEST_F(Released, APackWhoseKernelsCannotBeLoadedIsRefusedWithNothingWritten) {
  std::string module = read_text(MEDDLING_MODULE);  // which is made to export another symbol
  const std::string ours = NORMKILN_TABLE_SYMBOL;
  for (size_t at = 0; (at = module.find(ours, at)) != std::string::npos;) module[at + ours.size() - 1] = '_';
  write(module, "pack/candidates/module.so");
  for (const std::string out : {"tuned.json", "new.json"}) {
    const tests::Outcome outcome = tests::shell("'" NORMKILN_COMMAND "' tune --from pack --out " + out);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.output, HasSubstr("cannot run its kernels; run the pack's own ./normkiln"));
  }
  EXPECT_FALSE(fs::exists("new.json") || fs::exists("new.json.journal"));
  for (const std::string name : {"tuned.json", "tuned.json.journal"}) {
    EXPECT_EQ(read_text(name), read_text(RELEASED_DIR "/0.1.0/" + name));
  }
}

class ReleasedA6f0620 : public Released {
 protected:
  void SetUp() override {
    InTemporaryFolder::SetUp();  // NOLINT(bugprone-parent-virtual-call): for its own files
    fs::copy(RELEASED_DIR "/a6f0620", ".", fs::copy_options::recursive);
    library_tables();  // which makes the shipped ops known
  }
};

TEST_F(ReleasedA6f0620, AScheduleFileGivesEveryKernelAndIsWrittenBackAsItWas) {
  std::vector<std::string> names;
  for (const compiler::Entry &entry : compiler::read_schedule_file("tuned.json").entries) {
    for (const compiler::KernelSpec &kernel : entry.kernels) names.push_back(kernel.name);
  }
  EXPECT_THAT(names, ElementsAre("layer_norm_forward_f32_avx2_n40_m8up_small_r16",
                                 "rms_norm_gemma_forward_f32_avx2_n32up_m1to3_small_in_place",
                                 "rms_norm_gemma_forward_f32_avx2_n32to511_small_r8"));
  save_output("again.json", open_output("tuned.json", Target::kAvx2));
  EXPECT_EQ(read_text("again.json"), read_text("tuned.json"));
}

TEST_F(ReleasedA6f0620, EveryShapeOfAShapeFileGetsAJob) {
  std::vector<std::string> found;
  for (const Job &job : jobs(read_shapes_file("shapes.json"))) found.push_back(job.title() + ": " + job.shapes_text());
  EXPECT_THAT(found, testing::UnorderedElementsAre(
                         "layer_norm forward f32, width 32, up to 7 rows: 1x32,parameters=none",
                         "layer_norm forward f32, width 40: 9x40", "layer_norm backward f32, width 40: 9x40",
                         "layer_norm residual forward f32, width 48, up to 7 rows: 7x48,statistics=none",
                         "rms_norm forward bf16, width 64, up to 7 rows: 5x64,parameters=same,statistics=none",
                         "rms_norm_gemma forward f32, width 40: 9x40"));
}

TEST_F(ReleasedA6f0620, EveryLineOfAJournalBelongsToOneOfItsJobs) {
  const std::string text = read_text("tuned.json.journal");
  const json choices = {{"op", {"layer_norm", "rms_norm_gemma"}}, {"pass", {"forward"}}, {"dtype", {"f32"}}};
  size_t lines = 1;
  for (const Job &job : jobs(calls_of({json{{"rows", 64}, {"width", 40}}}, choices))) {
    json context = {{"compiler", "0.1.0 4283cf212c04303d"},
                    {"machine", "AMD EPYC, cpu family 25, model 1"},
                    {"target", file_name_of(Target::kAvx2)},
                    {"threads", 1},
                    {"entry", job.entry},
                    {"shapes", job.shapes_text()}};
    if (!is_norm(job.conditions.form.op)) context["formula"] = "84ad790a5666fa14";
    lines += Journal("tuned.json.journal").records(context).size();
  }
  EXPECT_EQ(lines, std::ranges::count(text, '\n'));
  EXPECT_EQ(read_text("tuned.json.journal"), text);
}

}  // namespace
}  // namespace normkiln::tune

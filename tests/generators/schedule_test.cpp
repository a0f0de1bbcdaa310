// The schedule format, its schema, and the list of kernels that files give.
#include <gmock/gmock.h>

#include <valijson/adapters/nlohmann_json_adapter.hpp>
#include <valijson/schema_parser.hpp>
#include <valijson/validator.hpp>

#include "generators/spec/json_file.h"
#include "generators/spec/kernel_list.h"
#include "generators/spec/knobs.h"
#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

using namespace normkiln::compiler;
using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

std::string with_entries(const std::string &entries) {
  return R"({"version": 1, "target": "x86-avx2", "kernels": [)" + entries + "]}";
}

std::string entry(const std::string &more) {
  return R"({"op": "layer_norm", "pass": "forward", "dtypes": ["f32"])" + (more.empty() ? "" : ", " + more) + "}";
}

std::string general_entries() { return with_entries(entry("") + "," + entry(R"("residual": true)")); }

json schema_document() { return read_json_file(SCHEDULES_DIR "/schema.json"); }

bool schema_accepts(const json &document) {
  static const auto kSchema = [] {
    auto schema = std::make_unique<valijson::Schema>();
    const json source = schema_document();
    valijson::SchemaParser().populateSchema(valijson::adapters::NlohmannJsonAdapter(source), *schema);
    return schema;
  }();
  return valijson::Validator().validate(*kSchema, valijson::adapters::NlohmannJsonAdapter(document), nullptr);
}

class Schedules : public InTemporaryFolder {
 protected:
  static std::vector<std::string> names(const std::string &text, const std::string &shipped = general_entries()) {
    const LibraryContents contents = {{read_schedule_file(write(text))},
                                      {read_schedule_file(write(shipped, "shipped.json"))},
                                      false,
                                      {Target::kAvx2},
                                      {Pass::kForward},
                                      {NORMKILN_F32},
                                      {NORMKILN_LAYER_NORM}};
    std::vector<std::string> result;
    for (const KernelSpec &kernel : list_kernels(contents)) {
      if (kernel.conditions.form.extras != 0) continue;
      result.push_back(kernel.name.substr(std::string("layer_norm_forward_f32_avx2_").size()));
    }
    return result;
  }

  static std::string error_of(const std::string &text, const std::string &shipped = general_entries()) {
    try {
      names(text, shipped);
    } catch (const std::runtime_error &error) {
      return error.what();
    }
    return "";
  }

  static std::string error_of_schedule(const std::string &knobs, const std::string &conditions = "") {
    return error_of(with_entries(entry(conditions + R"("schedule": {)" + knobs + "}")));
  }
};

TEST_F(Schedules, ExactWidthsComeFirstAndGeneralEntriesLast) {
  const std::string text = with_entries(entry(R"("schedule": {"rows_per_step": 4, "sum_rows": 2})") + "," +
                                        entry(R"("width": {"min": 20, "max": 99}, "rows": {"min": 9})") + "," +
                                        entry(R"("exceeds_cache": true, "schedule": {"stores": "streaming"})") + "," +
                                        entry(R"("width": 96)"));
  EXPECT_THAT(names(text), ElementsAre("n96", "n20to31_m9up", "n32to99_m9up", "n32up_large_streaming16", "n1to7_r4by2",
                                       "n8to31_r4by2", "n32up_r4by2", "n1to7", "n8to31", "n32up"));
}

TEST_F(Schedules, AnEntryForLeftoverRowsIsLeftOutWhereThereAreNone) {
  const auto with_second = [](const std::string &first) {
    return names(with_entries(entry(R"("width": 96, "schedule": )" + first) + "," + entry(R"("width": 96)")));
  };
  EXPECT_THAT(with_second(R"({"rows_per_step": 4})"), ElementsAre("n96_r4", "n1to7", "n8to31", "n32up"));
  EXPECT_THAT(with_second(R"({"rows_per_step": 4, "sum_rows": 2})"),
              ElementsAre("n96_r4by2", "n96", "n1to7", "n8to31", "n32up"));
}

TEST_F(Schedules, FilesAsEditorsSaveThemGiveTheSameKernels) {
  const std::string clean = with_entries(entry(R"("width": 96)"));
  for (const std::string &text :
       {"\xEF\xBB\xBF" + clean, "// tuned\r\n" + clean + "\r\n// the end", with_entries(entry(R"("width": 96.0)")),
        "\xEF\xBB\xBF/* caf\xC3\xA9 */\t" + with_entries("\r\n" + entry(R"("width": /* ViT */ 96)") + "\r\n")}) {
    EXPECT_EQ(names(text), names(clean)) << text;
  }
}

TEST_F(Schedules, ErrorsNameTheFileThePlaceAndTheCause) {
  EXPECT_EQ(error_of_schedule(R"("row_per_step": 4)"),
            R"(my.json: kernels[0].schedule: unknown key "row_per_step"; did you mean "rows_per_step"?)");
  EXPECT_EQ(error_of(with_entries(entry("") + "," + entry(R"("schedule": {"unroll": 2, "unroll": 4})"))),
            R"(my.json: kernels[1].schedule: key "unroll" is repeated)");
  EXPECT_EQ(error_of_schedule(R"("unroll": "2")"),
            R"(my.json: kernels[0].schedule.unroll: expected an integer from 1 to 32, but got "2")");
  EXPECT_EQ(error_of(R"({"version": 2, "later": 0})"),
            "my.json: version: unknown version 2; this normkiln reads version 1");
  EXPECT_EQ(error_of(R"({"version": 1, "kernels": []})"), R"(my.json: key "target" is missing)");
  EXPECT_THAT(error_of(R"({"version": 1, "target": "x86-avx", "kernels": []})"),
              HasSubstr(R"(did you mean "x86-avx2"?)"));
  EXPECT_THAT(error_of("{\n\"kernels\": [{},\n]}"), HasSubstr("my.json: kernels: parse error at line 3, column 1"));
  EXPECT_THAT(error_of(""), HasSubstr("my.json: parse error at line 1"));
  EXPECT_THAT(error_of("[]"), HasSubstr("expected an object"));
  EXPECT_THAT(error_of(with_entries("") + std::string(1, '\0') + "x"), HasSubstr("NUL"));
  for (const char *path : {"missing.json", "."}) {
    EXPECT_THAT([&] { read_schedule_file(path); },
                testing::ThrowsMessage<std::runtime_error>(HasSubstr("cannot be read")));
  }
}

TEST_F(Schedules, SlipsOfTheHandAreNamed) {
  for (const char *text : {R"({"a": [1,]})", "{\"a\": 1, // the last\n}", R"({"a": [{"b": 1,}]})"})
    EXPECT_THAT(error_of(text), HasSubstr("trailing comma")) << text;
  for (const char *text : {"{\u201ca\u201d: 1}", "{\"a\": \u2018b\u2019}", "{\"a\u201d: 1\n}"})
    EXPECT_THAT(error_of(text), HasSubstr("curly quotes")) << text;
  EXPECT_THAT(error_of("{'a': 1}"), HasSubstr("line 1, column 2: single quotes"));
  EXPECT_THAT(error_of("{\u00a0}"), HasSubstr("no-break space"));
  for (const char *text : {R"({"a": ])", R"({"a": })", "[1}", "{\"\u201ca\u201d\": 1,\nx}"})
    EXPECT_THAT(error_of(text), testing::Not(testing::ContainsRegex("comma|quotes"))) << text;
}

std::string op_entry(const std::string &op, const std::string &more = "", const std::string &pass = "forward") {
  return R"({"op": )" + op + R"(, "pass": ")" + pass + R"(", "dtypes": ["f32"])" + more + "}";
}

// As "kernel <- entry", for rows of 32 columns or more.
std::vector<std::string> kernels_of_op_files(const std::string &entries) {
  const LibraryContents contents = {.own = {read_schedule(json::parse(with_entries(entries)), "my.json")},
                                    .shipped = {},
                                    .targets = {Target::kAvx2},
                                    .passes = {Pass::kForward, Pass::kBackward},
                                    .dtypes = {NORMKILN_F32},
                                    .ops = {read_op_file(SOURCE_DIR "/ops/rms_norm_gemma.json").id(),
                                            read_op_file(SOURCE_DIR "/ops/layer_norm_i8.json").id()}};
  std::vector<std::string> result;
  for (const KernelSpec &kernel : list_kernels(contents)) {
    if (kernel.conditions.width.min >= 32) result.push_back(kernel.name + " <- " + kernel.entry);
  }
  return result;
}

class OpSchedules : public Schedules {
 protected:
  OpSchedules() {
    read_op_file(SOURCE_DIR "/ops/rms_norm_gemma.json");
    read_op_file(SOURCE_DIR "/ops/layer_norm_i8.json");
  }
  const std::string star_ = R"("*")", gemma_ = R"("rms_norm_gemma")";
};

TEST_F(OpSchedules, AStarServesEveryOpFileThatHasThePassAndNoEntryOfItsOwn) {
  EXPECT_THAT(kernels_of_op_files(op_entry(gemma_) + "," + op_entry(star_) + "," + op_entry(star_, "", "backward")),
              testing::UnorderedElementsAre("rms_norm_gemma_forward_f32_avx2_n32up <- kernels[0]",
                                            "layer_norm_i8_forward_f32_avx2_n32up <- kernels[1]",
                                            "rms_norm_gemma_backward_f32_avx2_n32up <- kernels[2]"));
  EXPECT_THAT(names(with_entries(op_entry(star_, R"(, "width": 96)"))), ElementsAre("n1to7", "n8to31", "n32up"));
  EXPECT_THAT([&] { kernels_of_op_files(op_entry(star_)); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("rms_norm_gemma backward in f32 needs a general")));
}

TEST_F(OpSchedules, ImpossibleOnesAreRefused) {
  const auto error = [](const std::string &entries) { return error_of(with_entries(entries)); };
  EXPECT_THAT(error(op_entry(R"("rms_norm_gema")")),
              testing::ContainsRegex(R"(op: unknown op .* did you mean "rms_norm_gemma".* pass its op file)"));
  EXPECT_THAT(error(op_entry(R"("layer_norm_i8")", "", "backward")), HasSubstr("has no backward: its output q is i8"));
  for (const std::string &op : {star_, gemma_}) {
    const std::string residual = op_entry(op, R"(, "residual": true)");
    EXPECT_THAT(error(residual), HasSubstr("residual: is for layer_norm and rms_norm alone"));
    EXPECT_FALSE(schema_accepts(json::parse(with_entries(residual))));
    EXPECT_TRUE(schema_accepts(json::parse(with_entries(op_entry(op)))));
    EXPECT_THAT(error(op_entry(star_) + "," + op_entry(op)), HasSubstr("kernels[1]: would never be chosen"));
  }
}

TEST_F(OpSchedules, SharedSumsAreClampedToWhatAnOpHas) {
  json file =
      json::parse(with_entries(op_entry(gemma_, R"(, "width": 4096, "schedule": {"shared_sums": 2})", "backward")));
  file["target"] = "cuda";
  EXPECT_EQ(read_schedule(file, "my.json").entries[0].kernels[0].cuda.shared_sums, 1);
}

// In a process of its own, which knows no op file.
TEST_F(Schedules, AStarWithoutOpFilesGivesNoKernelAndIsStillChecked) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [this] {
    const std::string text = with_entries(op_entry(R"("*")"));
    const bool right = read_schedule_file(write(text)).entries.at(0).kernels.empty() && names(text).size() == 3;
    std::cerr << error_of(with_entries(op_entry(R"("*")", R"(, "schedule": {"unrol": 2})")));
    TearDown();
    std::_Exit(right ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "unknown key \"unrol\"");
}

TEST_F(Schedules, ImpossibleOnesAreRefused) {
  EXPECT_THAT(error_of_schedule(R"("rows_per_step": 3)"), HasSubstr("rows_per_step: expected a power of two"));
  EXPECT_THAT(error_of_schedule(R"("rows_per_step": 2, "sum_rows": 4)"),
              HasSubstr("sum_rows: 4 is more than rows_per_step"));
  EXPECT_THAT(error_of_schedule(R"("rows_per_step": 8)", R"("rows": 4, )"), HasSubstr("takes at most 4 rows"));
  EXPECT_THAT(error_of_schedule(R"("whole_steps": true)"), HasSubstr("whole_steps: needs a rows_per_step of more"));
  EXPECT_THAT(error_of_schedule(R"("rows_per_step": 2, "parameters": "in_place", "whole_steps": true)"),
              HasSubstr("no whole_steps"));
  EXPECT_THAT(error_of_schedule(R"("prefetch_rows": 4)"), HasSubstr(R"(prefetch_rows: needs "prefetch")"));
  EXPECT_THAT(error_of_schedule(R"("stores": "streaming", "prefetch_output": true)"), HasSubstr("go around the cache"));
  EXPECT_THAT(error_of_schedule(R"("stores": "streaming")", R"("width": 16, )"), HasSubstr("32 or more"));
  EXPECT_THAT(error_of_schedule(R"("stores": "streaming")", R"("width": 1001, )"), HasSubstr("a multiple of 4"));
  EXPECT_THAT(error_of_schedule(R"("stores": "streaming", "rows_per_step": 2, "write_rows": 2)", R"("width": 1000, )"),
              HasSubstr("a multiple of 16, or a write_rows of 1"));
  EXPECT_THAT(error_of_schedule("", R"("width": {"min": 9, "max": 8}, )"), HasSubstr("width: min is larger than max"));
  EXPECT_THAT(
      error_of(with_entries(entry(R"("width": {"min": 64})") + "," + entry(R"("width": {"min": 99})"))),
      HasSubstr("my.json: kernels[1]: would never be chosen for f32, because kernels[0] of my.json comes first"));
  EXPECT_THAT(error_of(with_entries(""), with_entries(entry(R"("schedule": {"rows_per_step": 2, "write_rows": 2})"))),
              HasSubstr("forward in f32 needs a general entry"));
  EXPECT_THAT(error_of(with_entries(""), with_entries(entry(""))), HasSubstr("with a residual needs a general entry"));
  const std::string across = R"("channels_first": true, )";
  EXPECT_THAT(error_of_schedule(R"("rows_per_step": 8)", across), HasSubstr("from 16 to 64"));
  EXPECT_THAT(error_of_schedule(R"("unroll": 2)", across), HasSubstr("unroll: is not for a channels-first kernel"));
  EXPECT_THAT(error_of_schedule(R"("shared_sums": 1)"), HasSubstr("shared_sums: is for CUDA alone"));
}

TEST_F(Schedules, AChannelsFirstEntryOfTooFewRowsIsToldWhyItNeverRuns) {
  const auto warning = [](const std::string &more) {
    testing::internal::CaptureStderr();
    EXPECT_EQ(error_of(with_entries(entry(R"("channels_first": true, )" + more))), "");
    return testing::internal::GetCapturedStderr();
  };
  for (const char *more : {R"("rows": 8)", R"("rows": {"max": 15}, "schedule": {"prefetch": "l1"})"}) {
    EXPECT_THAT(warning(more), testing::ContainsRegex("my.json: kernels.0..rows: .* never runs, .* under 16 rows"));
  }
  EXPECT_EQ(warning(R"("rows": 16)"), "");
}

std::string cuda_file(const std::string &more, const std::string &pass = "backward") {
  return R"({"version": 1, "target": "cuda", "kernels": [{"op": "layer_norm", "pass": ")" + pass +
         R"(", "dtypes": ["bf16"], )" + more + "}]}";
}

TEST_F(Schedules, ImpossibleCudaOnesAreRefused) {
  const auto error_of_knobs = [](const std::string &knobs, int width = 1024) {
    return error_of(cuda_file(R"("width": )" + std::to_string(width) + R"(, "schedule": {)" + knobs + "}"));
  };
  for (const std::string &text : {cuda_file(R"("rows": 4, "width": 96)"), cuda_file(R"("rows": 4)", "forward")})
    EXPECT_THAT(error_of(text), HasSubstr("rows: on CUDA, is for a forward with a width"));
  EXPECT_THAT(error_of(cuda_file(R"("rows": 4, "width": 1001)", "forward")), HasSubstr("a max needs vector accesses"));
  EXPECT_THAT(error_of(cuda_file(R"("rows": 4, "width": 32768)", "forward")), HasSubstr("but this one has 4096"));
  EXPECT_THAT(
      error_of(cuda_file(
          R"("width": 96, "rows": {"min": 99}}, {"op": "layer_norm", "pass": "forward", "dtypes": ["bf16"], "width": 96)",
          "forward")),
      HasSubstr("would never be chosen"));
  EXPECT_THAT(error_of(cuda_file(R"("exceeds_cache": true)")), HasSubstr("exceeds_cache: is not for CUDA"));
  EXPECT_THAT(error_of(cuda_file(R"("width": {"min": 8})")), HasSubstr("a max of at most 32768"));
  EXPECT_THAT(error_of(cuda_file(R"("residual": true)")), HasSubstr("every kernel takes a residual"));
  EXPECT_THAT(error_of(cuda_file(R"("channels_first": true, "width": 96)")), HasSubstr("only the general kernel"));
  EXPECT_THAT(error_of(cuda_file(R"("schedule": {"rows_per_block": 2})")), HasSubstr("rows_per_block: needs a width"));
  EXPECT_THAT(error_of(cuda_file(R"("width": 8, "schedule": {"prefetch": "l2"})", "forward")),
              HasSubstr("backward alone"));
  EXPECT_THAT(error_of_knobs(R"("unroll": 2)"), HasSubstr("unroll: is not for CUDA"));
  EXPECT_THAT(error_of_knobs(R"("access": "vector")", 1004), HasSubstr("a multiple of 8"));
  EXPECT_THAT(error_of_knobs(R"("threads_per_row": 48)"), HasSubstr("or a multiple of 32, but got 48"));
  EXPECT_THAT(error_of_knobs(R"("threads_per_row": 8)"), HasSubstr("leaves a thread 128 columns"));
  EXPECT_THAT(error_of_knobs(R"("threads_per_row": 16, "rows_per_block": 3)"), HasSubstr("a block of 48 threads"));
  EXPECT_THAT(error_of_knobs(R"("rows_per_block": 8, "blocks_per_sm": 5)"), HasSubstr("the limit is 2048"));
  EXPECT_THAT(error_of_knobs(R"("shared_sums": 1, "rows_per_block": 2)"), HasSubstr(R"(needs "rows_per_block": 1)"));
  EXPECT_THAT(error_of_knobs(R"("columns_per_thread": 12)"), HasSubstr("vectors of bf16 need a multiple of 8"));
  EXPECT_THAT(error_of_knobs(R"("columns_per_thread": 24)", 20000),
              HasSubstr("read in tiles, which needs a power of two"));
  EXPECT_THAT(error_of_knobs(R"("max_idle_percent": 10)"), HasSubstr("needs a columns_per_thread"));
}

// Every kind of kernel that has other knobs, or other defaults, as a file of one entry.
std::vector<json> kinds_of_kernel() {
  std::vector<json> files;
  for (const Target target : kTargets) {
    for (const Pass pass : kPasses) {
      for (const char *more : {"", R"("width": 96)", R"("width": 1001)", R"("channels_first": true)"}) {
        json &file = files.emplace_back(json::parse(with_entries(entry(more))));
        file["target"] = file_name_of(target);
        file["kernels"][0]["pass"] = name_of(pass);
      }
    }
  }
  return files;
}

json with_key(json file, const std::string &place, const json &value) {
  file[json::json_pointer("/kernels/0/" + place)] = value;
  return file;
}

KernelSpec last_kernel(const json &file) { return read_schedule(file, "my.json").entries[0].kernels.back(); }

// All that shapes the file's kernels, or the error.
std::string meaning_of(const json &file) try {
  const Entry entry = read_schedule(file, "my.json").entries[0];
  std::string text = std::to_string(static_cast<int>(entry.reach));
  for (const KernelSpec &kernel : entry.kernels) text += " " + kernel.name + " " + knob_text(kernel);
  return text;
} catch (const std::runtime_error &error) {
  return error.what();
}

bool is_read(const json &file) { return !meaning_of(file).starts_with("my.json"); }

json spelling(const KnobValues &values, int value) {
  if (values.is_flag) return value != 0;
  return values.words.empty() ? json(value) : json(values.words.at(value - values.min));
}

// The rows of the table for a file's entry. Each member has its default, even where the kernel lacks the knob.
class Table {
 public:
  explicit Table(const json &file) : spec_(last_kernel(file)) {
    if (!file["kernels"][0].contains("width")) spec_.conditions.width = kAnyWidth;
    rows = knobs_of(spec_);
    for (const Knob &row : rows) row.member.set(row.computed_default ? row.computed_default() : row.values.min);
  }
  std::vector<Knob> rows;

 private:
  KernelSpec spec_;
};

TEST(Knobs, AKeyThatIsGivenItsDefaultMeansWhatLeavingItOutDoes) {
  for (const json &file : kinds_of_kernel()) {
    json defaults = json::parse(R"({"residual": false, "channels_first": false, "width": {}, "rows": {}, "schedule": {},
                                    "width/min": 1, "width/max": 268435456, "rows/min": 1})");
    const Table table(file);
    for (const Knob &knob : table.rows)
      defaults[std::string("schedule/") + knob.name] = spelling(knob.values, knob.member.get());
    const std::string meaning = meaning_of(file);
    json all = file;
    for (const auto &[place, value] : defaults.items()) {
      if (file["kernels"][0].contains(place.substr(0, place.find('/')))) continue;
      const json one = with_key(file, place, value);
      all = with_key(all, place, value);
      EXPECT_EQ(meaning_of(one), meaning) << one;
      EXPECT_TRUE(schema_accepts(one)) << one;
    }
    EXPECT_EQ(meaning_of(all), meaning) << all;
  }
}

// The schema cannot compute a default, and knows nothing of conflicts.
TEST(Knobs, TheSchemaAndTheReaderFollowTheTable) {
  const json values = json::parse(R"([null, true, false, -1, 0, 1, 2, 3, 8, 16, 32, 33, 48, 64, 96, "l1", "l3"])");
  const json in_schema = schema_document()["definitions"]["schedule"]["properties"];
  for (const json &file : kinds_of_kernel()) {
    if (file["target"] != "cuda" && file["target"] != "x86-avx2") continue;
    const Table table(file);
    EXPECT_EQ(in_schema.size(), table.rows.size());
    for (const Knob &knob : table.rows) {
      std::set<json> tried(values.begin(), values.end());
      tried.insert({knob.values.max, knob.values.max + 1});
      tried.insert(knob.values.words.begin(), knob.values.words.end());
      for (const json &value : tried) {
        const json one = with_key(file, std::string("schedule/") + knob.name, value);
        bool in_range = true;
        try {
          knob.values.read(JsonPlace(value, ""));
        } catch (const std::runtime_error &) {
          in_range = false;
        }
        const bool is_default = value == spelling(knob.values, knob.member.get());
        const bool allowed = in_range && (knob.not_here == nullptr || is_default);
        EXPECT_EQ(schema_accepts(one), allowed || (in_range && knob.computed_default)) << one;
        if (!allowed || !knob.conflict) {
          EXPECT_EQ(is_read(one), allowed) << one;
        }
      }
    }
  }
}

TEST(Knobs, TheirTextTellsEachValueOfEachKnobApart) {
  for (const json &file : kinds_of_kernel()) {
    KernelSpec spec = last_kernel(file);
    std::set texts = {knob_text(spec)};
    for (const Knob &knob : knobs_of(spec)) {
      knob.member.set(knob.member.get() == 0 ? 1 : 0);
      EXPECT_TRUE(texts.insert(knob_text(spec)).second) << knob.name;
    }
  }
}

TEST(Knobs, TheSchemaRefusesTheConditionsThatCudaLacks) {
  for (const char *more :
       {R"("rows": 4)", R"("rows": {"min": 2})", R"("residual": true)", R"("exceeds_cache": false)"}) {
    EXPECT_FALSE(schema_accepts(json::parse(cuda_file(more)))) << more;
    EXPECT_FALSE(is_read(json::parse(cuda_file(more)))) << more;
  }
}

TEST_F(Schedules, LimitsAreEnforced) {
  EXPECT_THAT(error_of(with_entries("") + std::string(kMaxFileBytes, ' ')), HasSubstr("larger than 4 MiB"));
  EXPECT_THAT(error_of(std::string(1000000, '[')), HasSubstr("nested more than 16 deep"));
  EXPECT_THAT(error_of_schedule(R"("rows_per_step": 8, "write_rows": 8, "unroll": 9)"), HasSubstr("more than 64"));
  std::string entries = entry(R"("width": 1)");
  for (size_t width = 2; width <= kMaxEntries; width++) entries += "," + entry(R"("width": )" + std::to_string(width));
  EXPECT_EQ(names(with_entries(entries)).size(), kMaxEntries + 3);
  EXPECT_THAT(error_of(with_entries(entries + "," + entry(""))), HasSubstr("kernels: expected 0 to 1024 entries"));
}

TEST_F(Schedules, TheShippedFilesSatisfyTheSchema) {
  int files = 0;
  for (const auto &file : std::filesystem::directory_iterator(SCHEDULES_DIR)) {
    if (file.path().filename() == "schema.json") continue;
    EXPECT_TRUE(schema_accepts(read_json_file(file.path()))) << file.path();
    files++;
  }
  EXPECT_EQ(files, kTargets.size());
}

// Tries many values at every key outside the schedule.
TEST_F(Schedules, TheSchemaAndTheReaderAgreeOnTheOtherKeys) {
  const json values =
      json::parse(R"([null, true, -1, 0, 1, 1.5, 2, 3, 8, 16, 32, 33, 64, 256, 257, 268435456, 268435457,
    1000000000001, "", "l2", "amd", "streaming", "normal", "backward", "layer_norm", "*", ["*", "rms_norm"], "arm-neon", "x86-avx512", [], ["f64"],
    ["f16", "f16"], ["f8"], "rms_norm", ["rms_norm", "layer_norm"], ["rms_norm", "rms_norm"], {}, {"min": 5}, {"max": 0}, {"least": 1}])");
  const json schema = schema_document();
  int accepted = 0;
  for (const auto &[place, object] : {std::pair{"", schema}, {"/kernels/0", schema["definitions"]["entry"]}}) {
    json keys = object["properties"];
    keys["unknown"] = nullptr;
    for (const auto &key : keys.items()) {
      for (const json &value : values) {
        json document = json::parse(with_entries(entry("")));
        document[json::json_pointer(place)][key.key()] = value;
        const std::string error = error_of(document.dump());
        // The schema cannot know which op files there are.
        const bool is_name = testing::Value(value.dump(), testing::MatchesRegex(R"(.?"[a-z0-9_]+".?)"));
        const bool read = error.empty() || (is_name && error.find("unknown op") != std::string::npos);
        EXPECT_EQ(read, schema_accepts(document)) << document;
        accepted += read ? 1 : 0;
      }
    }
  }
  EXPECT_GT(accepted, 50);

  const auto names_of = [](const auto &all, auto name) {
    json names;
    for (const auto value : all) names.push_back(name(value));
    return names;
  };
  const auto name = [](auto value) { return name_of(value); };
  const json &keys = schema["definitions"]["entry"]["properties"];
  EXPECT_EQ(schema["properties"]["target"]["enum"], names_of(kTargetsAndGpus, file_name_of));
  EXPECT_EQ(schema["definitions"]["norm"]["enum"], names_of(kNorms, name));
  EXPECT_EQ(keys["pass"]["enum"], names_of(kPasses, name));
  EXPECT_EQ(keys["dtypes"]["items"]["enum"], names_of(kDtypes, name));
}

}  // namespace
}  // namespace normkiln::tests

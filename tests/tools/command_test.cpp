// The `normkiln` command and the built library, as a user meets them.
#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/files.h"
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

Outcome normkiln(const std::string &arguments, const std::string &environment = "") {
  return shell(environment + " '" NORMKILN_COMMAND "' " + arguments);
}

TEST(Command, ListNamesEveryKernel) {
  const Outcome outcome = normkiln("list");
  EXPECT_EQ(outcome.status, 0);
  for (const Kernel *kernel : library_kernels())
    EXPECT_THAT(outcome.output, HasSubstr(kernel->name + std::string(" ")));
}

TEST(Command, ExplainFollowsTheShapeAndTheCap) {
  for (const Target target : runnable_targets()) {
    const std::string name = name_of(target), cap = "NORMKILN_MAX_ISA=" + name;
    const std::string output = normkiln("explain --shape 8192x768 --dtype bf16", cap).output;
    EXPECT_THAT(output, HasSubstr("forward bf16 8192x768 runs layer_norm_forward_bf16_" + name + "_"));
    EXPECT_THAT(output, HasSubstr("backward bf16 8192x768 runs layer_norm_backward_bf16_" + name + "_"));
    EXPECT_THAT(output, HasSubstr("needs a width of 1 to 7"));
  }
  EXPECT_THAT(normkiln("explain --shape 2x512x1024", "NORMKILN_CACHE_BYTES=8388608").output,
              ContainsRegex("8.0 MiB, which fits.*12.0 MiB, which exceeds"));
}

TEST(Command, SizesWithCommasOrSpacesAreRefusedWithBothReadings) {
  for (const std::string words : {"bench --shape 512,768", "explain --shape 512 768", "explain --shape '(512, 768)'",
                                  "bench --shape=512,768 --shape 4x4"})
    EXPECT_THAT(normkiln(words).output, HasSubstr("write 512x768 for one shape, or 1x512,1x768")) << words;
  EXPECT_THAT(normkiln("bench --shape 16 --shape 8 --seconds 0 --dtype f32 --pass forward").output,
              ContainsRegex("1x16.*1x8"));
}

TEST(Command, ACommaThatMayLieInsideAShapeIsRefusedWithEachReading) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"2,512x768",
       "2x512x768 for one shape, or 1x2 --shape 512x768 for 2 shapes, or 2512x768 if a comma marks thousands"},
      {"2 512x768", "2x512x768 for one shape, or 1x2 --shape 512x768 for 2 shapes"},
      {"1,024x768", "1024x768 for one shape, or 1x1,24x768 for 2 shapes"},
      {"8x4,096", "8x4096 for one shape, or 8x4,1x96 for 2 shapes"},
      {"8x768,4096", "8x768x4096 for one shape, or 8x768,1x4096 for 2 shapes"},
      {"8x1,536x768", "8x1536x768 for one shape, or 8x1 --shape 536x768 for 2 shapes"},
      {"8x16,384x768", "8x16384x768 for one shape, or 8x16 --shape 384x768 for 2 shapes"},
      {"8x32,768x64", "8x32768x64 for one shape, or 8x32 --shape 768x64 for 2 shapes"},
      {"8x50,257x768", "8x50257x768 for one shape, or 8x50 --shape 257x768 for 2 shapes"},
      {"4x64,2x16,032x8", "2x16032x8 for one shape, or 2x16,32x8 for 2 shapes"},
      {"2,1,024x768", "2x1024x768 for one shape, or 1x2,1x1,24x768 for 3 shapes"}};
  for (const std::string command : {"explain", "bench", "tune --out nowhere/my.json"}) {
    for (const auto &[shapes, readings] : cases) {
      const Outcome outcome = normkiln((command + " --shape ").append(shapes));
      EXPECT_EQ(outcome.status, 1) << command << " " << shapes;
      EXPECT_THAT(outcome.output, HasSubstr("is ambiguous; write " + readings)) << command;
    }
  }
}

TEST(Command, ListsOfWholeShapesAreTaken) {
  for (const auto &[shapes, lines] : {std::pair{"8x768,1x4096", "8x768.*1x4096"},
                                      {"8x64,128x32", "8x64.*128x32"},
                                      {"8x1 --shape 536x8", "8x1.*536x8"},
                                      {"2x8x7x7,128x8x7x7 --channels-first", "2x8x49.*128x8x49"}}) {
    EXPECT_THAT(normkiln(std::string("bench --seconds 0 --dtype f32 --pass forward --shape ") + shapes).output,
                ContainsRegex(lines));
  }
}

TEST(Command, CheckRunsWhatTheCapAllows) {
  const auto baseline =
      std::ranges::count_if(library_kernels({NORMKILN_RMS_NORM, op_named("rms_norm_gemma")}),
                            [](const Kernel *k) { return k->conditions.target == Target::kBaseline; });
  const Outcome outcome = normkiln("check --op rms_norm,rms_norm_gemma", "NORMKILN_MAX_ISA=baseline");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.output, HasSubstr("\n" + std::to_string(baseline) + " passed, 0 failed"));
}

TEST(Command, BenchReportsFiguresThatAgreeWithEachOther) {
  const Outcome outcome =
      normkiln("bench --shape 1x40 --shape 700x200 --dtype f32,bf16 --threads 2 --seconds 0 --json 2>/dev/null",
               "OMP_WAIT_POLICY=passive");
  ASSERT_EQ(outcome.status, 0);
  const auto report = nlohmann::json::parse(outcome.output);
  EXPECT_EQ(report["threads"], 2);
  ASSERT_EQ(report["results"].size(), 8);
  for (const auto &result : report["results"]) {
    const double time = result["microseconds"], elements = result.value("rows", 0.0) * result.value("width", 0.0);
    const double bytes = elements * (result["dtype"] == "f32" ? 4 : 2) * (result["pass"] == "forward" ? 2 : 3);
    EXPECT_NEAR(result.value("gigabytes_per_second", 0.0) * time * 1e3 / bytes, 1, 1e-9);
    EXPECT_NEAR(result.value("time_over_copy", 0.0) * result.value("copy_microseconds", 0.0) / time, 1, 1e-9);
    EXPECT_LE(result.value("error", 2.0), 1);
    EXPECT_TRUE(result["dtype"] != "f32" || result.contains("speedup_over_onednn") != report["onednn"].is_null());
  }
}

// oneDNN 3.13 gets the backward of RMSNorm wrong.
TEST(Command, BenchTimesOnlyAPeerThatComputesTheOp) {
  const auto results = [](const std::string &flags) {
    const std::string common = "bench --op layer_norm,rms_norm --shape 64x96 --dtype f32 --seconds 0 --json ";
    return nlohmann::json::parse(normkiln(common + flags + " 2>/dev/null").output)["results"];
  };
  const nlohmann::json centred = results(""), hard = results("--mean 10000");
  ASSERT_EQ(centred.size(), 4);
  for (size_t i = 0; i < centred.size(); i++) {
    const bool is_right = centred[i].value("onednn_error", 1e9) < 10;
    EXPECT_EQ(centred[i].contains("speedup_over_onednn"), is_right) << centred[i];
    EXPECT_EQ(hard[i].contains("speedup_over_onednn"), is_right) << hard[i];
  }
}

TEST(Command, ExplainAndBenchCoverTheOtherForms) {
  for (const auto &[flags, kernel] : std::vector<std::array<std::string, 2>>{
           {"--shape 64x32 --op rms_norm", "rms_norm_backward_f32"},
           {"--shape 64x96 --residual", "layer_norm_backward_f32_[a-z0-9]+_residual"},
           {"--shape 2x96x7x7 --channels-first", "layer_norm_backward_f32_[a-z0-9]+_channels_first"}}) {
    for (const std::string command : {"explain ", "bench --seconds 0 "}) {
      const Outcome outcome = normkiln(command + flags + " --dtype f32");
      EXPECT_EQ(outcome.status, 0) << outcome.output;
      EXPECT_THAT(outcome.output, ContainsRegex(kernel));
    }
  }
  EXPECT_THAT(normkiln("explain --shape 2x96x7x7 --channels-first").output,
              HasSubstr("1 of each image left over, copied for"));
  EXPECT_THAT(normkiln("bench --shape 64x96 --dtype f32 --seconds 0 --read-after").output,
              HasSubstr("against unstreamed"));
}

TEST(Command, BenchOfOpFilesCountsTheirBytesAndSkipsABackwardThatDoesNotExist) {
  const Outcome outcome =
      normkiln("bench --op add_rms_norm_i8,add_rms_norm_f32 --shape 1x40 --dtype bf16 --seconds 0 --json 2>/dev/null");
  ASSERT_EQ(outcome.status, 0);
  const auto report = nlohmann::json::parse(outcome.output);
  std::vector<std::string> lines;
  for (const auto &result : report["results"]) {
    const double bytes = result.value("gigabytes_per_second", 0.0) * result.value("microseconds", 0.0) * 1e3;
    lines.push_back(result.value("op", "") + " " + result.value("pass", "") + " " +
                    std::to_string(std::lround(bytes / 40)));
    EXPECT_TRUE(result.contains("time_over_copy") && !result.contains("onednn_error"));
  }
  // That backward reads sum, dsum and dy, and writes dx and dresidual.
  EXPECT_THAT(lines, testing::ElementsAre("add_rms_norm_i8 forward 7", "add_rms_norm_f32 forward 12",
                                          "add_rms_norm_f32 backward 16"));
}

// A loop is timed only if it computes what our kernel does.
TEST(Command, BenchRacesEveryOpAgainstItsPlainLoop) {
  std::string ops;
  for (const normkiln_op op : library_ops()) ops += std::string(ops.empty() ? "" : ",") + name_of(op);
  const std::string flags = "bench --shape 5x256 --pass forward --dtype bf16 --seconds 0 --json ";
  const auto results = nlohmann::json::parse(normkiln(flags + "--op " + ops + " 2>/dev/null").output)["results"];
  EXPECT_EQ(results.size(), library_ops().size());
  for (const auto &result : results) EXPECT_GT(result.value("speedup_over_loop", 0.0), 0) << result;

  const Outcome without = normkiln(flags, "PATH=/nowhere");
  EXPECT_EQ(without.status, 0);
  EXPECT_THAT(without.output, AllOf(HasSubstr("cc cannot compile it"), testing::Not(HasSubstr("speedup_over_loop"))));
}

TEST(Command, BadInputGetsAMessageAndAFailingStatus) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"explain --shape 12x", "", "expected positive sizes"},
      {"explain --shape 0x8", "", "expected positive sizes"},
      {"explain --shape 99999999999x99999999999", "", "over 2^48 elements"},
      {"explain --shape 1x300000000", "", "wider than the limit"},
      {"explain --shape 4x8 --dtype f8", "", "f8 not in"},
      {"explain --shape 4x8 --channels-first", "", "expected images, channels and pixels"},
      {"list --op gemma", "", "no op \"gemma\"; expected one of layer_norm, rms_norm, adaptive_layer_norm"},
      {"explain --shape 4x8 --op layer_norm_i8 --pass backward", "",
       "layer_norm_i8 has no backward: its output q is i8"},
      {"bench --op layer_norm_i8 --pass backward", "", "layer_norm_i8 has no backward"},
      {"bench --op rms_norm_gemma --residual", "", "a residual is for layer_norm and rms_norm"},
      {"bench --threads 0", "", "--threads"},
      {"list", "NORMKILN_MAX_ISA=avx", "NORMKILN_MAX_ISA is \"avx\"; expected baseline, avx2 or avx512"},
      {"list", "NORMKILN_CACHE_BYTES=8M", "NORMKILN_CACHE_BYTES is \"8M\""},
      {"", "", "Subcommands"}};
  for (const auto &[arguments, environment, message] : cases) {
    const Outcome outcome = normkiln(arguments, environment);
    EXPECT_GT(outcome.status, 0) << arguments;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

std::vector<std::string> symbols(const std::string &flags) {
  const Outcome outcome = shell("nm --demangle --format=just-symbols " + flags + " '" NORMKILN_LIBRARY "'");
  EXPECT_EQ(outcome.status, 0);
  std::vector<std::string> names;
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);) names.push_back(line);
  return names;
}

TEST(Library, DefinesOnlyItsOwnNames) {
  const std::vector<std::string> defined = symbols("--defined-only --extern-only");
  EXPECT_THAT(defined, testing::Contains("normkiln_forward"));
  EXPECT_THAT(defined, testing::Each(HasSubstr("normkiln")));
}

// So it holds no Halide runtime, starts no thread, opens no file and never aborts.
TEST(Library, NeedsOnlyPlainFunctionsOfTheCLibrary) {
  std::vector<std::string> needed = symbols("--undefined-only");
  const std::vector<std::string> own = symbols("--defined-only --extern-only");
  std::erase_if(needed,
                [defined = std::set(own.begin(), own.end())](const auto &name) { return defined.contains(name); });
  EXPECT_THAT(
      needed,
      testing::Each(testing::MatchesRegex(
          "fmaf?|malloc|free|mem(cmp|cpy|move|set)|v?snprintf|getenv|str(casecmp|cpy|str)|(__"
          "isoc23_)?strtoll|"
          "dl(open|sym|error|_iterate_phdr)|clock_gettime|pthread_mutex_(un)?lock|sysconf|__cpu_(model|indicator_"
          "init)|__tls_get_addr|_GLOBAL_OFFSET_TABLE_|__.*_chk(_fail)?")));
}

}  // namespace
}  // namespace normkiln::tests

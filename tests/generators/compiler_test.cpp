// normkiln-gen, as a program.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

using testing::HasSubstr;
using testing::Not;

class Compiler : public InTemporaryFolder {
 protected:
  static Outcome generate(const std::string &entry, const std::string &flags = "") {
    write(R"({"version": 1, "target": "x86-avx512", "kernels": [{"op": "layer_norm", "pass": "forward", )" + entry +
          "}]}");
    return shell("'" NORMKILN_GEN "' my.json --defaults '" SCHEDULES_DIR
                 "' --targets x86-avx512 --passes forward "
                 "--output libmy.a --listings listings " +
                 flags);
  }
};

TEST_F(Compiler, KnobsReachTheMachineCode) {
  const Outcome outcome = generate(
      R"("dtypes": ["f32"], "width": 96, "schedule": {"prefetch": "l2", "stores": "streaming"})", "--dtypes f32");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  const std::string tuned = read_file("listings/layer_norm_forward_f32_avx512_n96_streaming16.s");
  for (const char *expected : {"vmovntps", "sfence", "prefetcht1", "vfmadd", "zmm"})
    EXPECT_THAT(tuned, HasSubstr(expected));
  const std::string plain = read_file("listings/layer_norm_forward_f32_avx512_n32up.s");
  EXPECT_THAT(plain, testing::AllOf(HasSubstr("vfmadd"), Not(HasSubstr("vmovnt")), Not(HasSubstr("prefetch"))));
}

TEST_F(Compiler, RowsThatShareALoopLoadBeforeAnyStores) {
  const Outcome outcome = generate(
      R"("dtypes": ["f32"], "width": 1024, "schedule": {"rows_per_step": 2, "write_rows": 2, "stores": "streaming"})",
      "--dtypes f32");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  const std::string assembly = read_file("listings/layer_norm_forward_f32_avx512_n1024_streaming64_r2by2.s");
  const size_t first = assembly.find('\n', assembly.find("vmovntps")), second = assembly.find("vmovntps", first);
  ASSERT_NE(second, std::string::npos);
  EXPECT_THAT(assembly.substr(first, second - first), Not(HasSubstr("(%r")));
}

// A vector of f16 is half a line.
TEST_F(Compiler, RowsThatShareALoopStreamALineAtATime) {
  const Outcome outcome = generate(
      R"("dtypes": ["f16"], "width": 1024, "schedule": {"rows_per_step": 2, "write_rows": 2, "stores": "streaming"})",
      "--dtypes f16");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  std::istringstream lines(read_file("listings/layer_norm_forward_f16_avx512_n1024_streaming64_r2by2.s"));
  std::vector<std::string> rows;  // the registers that address each store
  for (std::string line; std::getline(lines, line);) {
    if (line.find("vmovnt") != std::string::npos) rows.push_back(line.substr(line.find('(')));
  }
  ASSERT_EQ(rows.size(), 4);
  EXPECT_THAT(rows, testing::ElementsAre(rows[0], rows[0], rows[2], rows[2]));
  EXPECT_NE(rows[0], rows[2]);
}

TEST_F(Compiler, F64IsVectorised) {
  ASSERT_EQ(generate(R"("dtypes": ["f64"])", "--dtypes f64").status, 0);
  EXPECT_THAT(read_file("listings/layer_norm_forward_f64_avx512_n32up.s"),
              testing::ContainsRegex("vfmadd[0-9]+pd[^\n]*zmm"));
}

// The innermost loops of a listing: those that jump back to their own label.
std::vector<std::string> inner_loops(const std::string &assembly) {
  std::vector<std::string> loops;
  for (size_t start = assembly.find("\n.LBB"); start != std::string::npos;) {
    const size_t colon = assembly.find(':', start), next = assembly.find("\n.LBB", colon);
    const size_t jump = assembly.find(assembly.substr(start + 1, colon - start - 1) + "\n", colon);
    if (jump < next) loops.push_back(assembly.substr(colon, jump - colon));
    start = next;
  }
  return loops;
}

// Rows of fewer than 8 columns fill no vector, and are left out.
TEST_F(Compiler, NeonLoopsNeitherSpillNorConvertScalars) {
  ASSERT_EQ(shell("'" NORMKILN_GEN "' --with-defaults --targets arm-neon --ops layer_norm,rms_norm --dtypes "
                  "f32,f16,bf16 --kernels-only -o arm.a --listings . "
                  "--cache \"${NORMKILN_CACHE_DIR:-kept}\"")
                .status,
            0);
  int kernels = 0;
  for (const auto &file : std::filesystem::directory_iterator(".")) {
    const std::string name = file.path().filename();
    if (!testing::Value(name, testing::MatchesRegex("(layer|rms)_norm.*\\.s")) ||
        testing::Value(name, testing::ContainsRegex("n1to7|channels_first")))
      continue;
    int vector_loops = 0;
    for (const std::string &loop : inner_loops(read_file(name))) {
      if (!testing::Value(loop, testing::ContainsRegex("fmla|fmul\tv"))) continue;
      vector_loops++;
      EXPECT_THAT(loop, Not(testing::ContainsRegex("Spill|Reload|fcvt\t|fmadd|umov|\tbl\t"))) << name;
      if (name.find("_f16_") != std::string::npos && loop.find("\tld") != std::string::npos) {
        EXPECT_THAT(loop, HasSubstr("fcvtl")) << name;
      }
    }
    EXPECT_GE(vector_loops, 2) << name;
    kernels++;
  }
  EXPECT_GT(kernels, 30);
}

TEST_F(Compiler, ItShowsWhichKernelsAreUsed) {
  const Outcome listed = generate(R"("dtypes": ["f32"], "width": 96)", "--dtypes f32 --list");
  EXPECT_THAT(listed.output, testing::StartsWith("layer_norm_forward_f32_avx512_n96  my.json: kernels[0]\n"));
  EXPECT_THAT(generate(R"("dtypes": ["f16"])", "--dtypes f32").output, HasSubstr("my.json: not used, since"));
  write(
      R"({"version": 1, "target": "x86-baseline", "kernels": [{"op": "layer_norm", "pass": "forward", "dtypes": ["f32"]}]})");
  EXPECT_THAT(
      shell("'" NORMKILN_GEN "' my.json --targets x86-baseline,x86-avx2 --dtypes f32 --passes forward -o a.a").output,
      HasSubstr("my.json: not used on a CPU with avx2"));
}

TEST_F(Compiler, ItNamesTheEntriesThatALibraryLeavesOut) {
  write(R"({"version": 1, "target": "x86-baseline", "kernels": [
    {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": 1},
    {"op": "layer_norm", "pass": "forward", "dtypes": ["f32", "bf16"], "width": 2},
    {"op": "layer_norm", "pass": "forward", "dtypes": ["bf16"], "width": 3},
    {"op": ["layer_norm", "rms_norm"], "pass": "backward", "dtypes": ["f32"], "width": 4},
    {"op": "rms_norm_gemma", "pass": "forward", "dtypes": ["bf16"], "width": 5},
    {"op": "*", "pass": "forward", "dtypes": ["f32"], "width": 6},
    {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": 7, "schedule": {"rows_per_step": 2}},
    {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": 7}]})");
  write(
      R"({"version": 1, "target": "arm-neon", "kernels": [{"op": "rms_norm", "pass": "forward", "dtypes": ["f32"]}]})",
      "arm.json");
  const Outcome outcome = shell("'" NORMKILN_GEN
                                "' my.json arm.json --targets x86-baseline --ops layer_norm "
                                "--dtypes f32 --passes forward -o a.a");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.output,
            "my.json: kernels[1] to kernels[2], kernels[4]: left out where this library's dtypes lack bf16\n"
            "my.json: kernels[5]: left out where this library's ops lack an op file for \"*\"\n"
            "my.json: kernels[3]: left out where this library's ops lack rms_norm\n"
            "my.json: kernels[4]: left out where this library's ops lack rms_norm_gemma\n"
            "my.json: kernels[3]: left out where this library's passes lack backward\n"
            "my.json: kernels[7]: left out, since an earlier entry also takes its rows, in a shorter last step; "
            "move it up, or remove it\n"
            "arm.json: not used, since it has no kernel for this library's targets, ops, dtypes and passes\n"
            "arm.json: kernels[0]: left out where this library's targets lack arm-neon\n");
}

TEST_F(Compiler, KernelsTakeOnlyWholeStepsIfTheyStreamOrAreToldTo) {
  write(R"({"version": 1, "target": "x86-avx2", "kernels": [
    {"op": "rms_norm", "pass": "forward", "dtypes": ["f32"], "width": 32, "exceeds_cache": true, "schedule": {"rows_per_step": 4, "stores": "staged"}},
    {"op": "rms_norm", "pass": "forward", "dtypes": ["f32"], "width": 33, "exceeds_cache": true, "schedule": {"rows_per_step": 4}},
    {"op": "rms_norm", "pass": "forward", "dtypes": ["f32"], "width": 34, "exceeds_cache": true, "schedule": {"rows_per_step": 4, "stores": "staged", "parameters": "in_place"}},
    {"op": "rms_norm", "pass": "forward", "dtypes": ["f32"], "width": 35, "schedule": {"rows_per_step": 4, "whole_steps": true}},
    {"op": "rms_norm", "pass": "forward", "dtypes": ["f32"], "width": 36, "schedule": {"rows_per_step": 4, "stores": "staged", "whole_steps": false}}]})");
  const Outcome outcome =
      shell("'" NORMKILN_GEN "' my.json --targets x86-avx2 --ops rms_norm --dtypes f32 -o a.a --list");
  for (const char *name : {"_n32_large_staged_r4by4", "_n33_large_r4[^b]", "_n34_large_staged_in_place_r4[^b]",
                           "_n35_r4by4", "_n36_staged_r4[^b]"})
    EXPECT_THAT(outcome.output, testing::ContainsRegex(name));
}

TEST_F(Compiler, ItNamesAnEntryInADtypeThatAShippedOpHasOnlyOnRequest) {
  write(R"({"version": 1, "target": "x86-baseline", "kernels": [
    {"op": "rms_norm_gemma", "pass": "forward", "dtypes": ["f32", "f64"], "width": 5}]})");
  write("no folder", "file");  // so that nothing is compiled
  EXPECT_THAT(shell("'" NORMKILN_GEN "' my.json --targets x86-baseline -o file/a.a").output,
              testing::StartsWith("my.json: kernels[0]: left out where this library's dtypes lack f64\n"));
}

TEST_F(Compiler, ItShowsProgressOnATerminalAndNowhereElse) {
  const std::string command =
      "'" NORMKILN_GEN "' --targets x86-baseline --ops rms_norm --dtypes f32 --passes forward --cache kept -o a.a";
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  ASSERT_TRUE(terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0);
  const Outcome outcome = shell(command + " 2>" + ptsname(terminal));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.output, "");
  std::string shown, expected;
  for (char letter = 0; read(terminal, &letter, 1) == 1;) shown += letter;
  close(terminal);
  const auto total = std::ranges::count(shown, '\r') - 2;
  ASSERT_GE(total, 3) << shown;
  for (int done = 0; done <= total; done++)
    expected += "\r" + std::to_string(done) + " of " + std::to_string(total) + " kernels compiled";
  EXPECT_EQ(shown, expected + "\r\n");
  EXPECT_EQ(shell(command).output, "");
}

TEST_F(Compiler, ItRefusesWhatIsNoRuntime) {
  for (const char *runtime : {"''", "/bin/sh", "my.json"}) {
    EXPECT_EQ(generate(R"("dtypes": ["f32"])", std::string("--runtime ") + runtime).status, 1) << runtime;
    EXPECT_FALSE(std::filesystem::exists("libmy.a"));
  }
}

TEST_F(Compiler, AFileThatIsCutShortLeavesTheOldLibrary) {
  write("old", "libmy.a");
  const Outcome outcome = shell("trap '' XFSZ; ulimit -f 100; '" NORMKILN_GEN
                                "' --targets x86-avx2 --dtypes f32 --passes forward -o libmy.a");
  EXPECT_THAT(outcome.output, HasSubstr("libmy.a: cannot be written"));
  EXPECT_EQ(read_file("libmy.a"), "old");
}

TEST_F(Compiler, ABadScheduleLeavesTheOldLibrary) {
  write("old", "libmy.a");
  const Outcome outcome = generate(R"("dtypes": ["f32"], "widht": 96)");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.output, "my.json: kernels[0]: unknown key \"widht\"; did you mean \"width\"?\n");
  EXPECT_EQ(read_file("libmy.a"), "old");
}

}  // namespace
}  // namespace normkiln::tests

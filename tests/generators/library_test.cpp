// Which ops normkiln-gen gives a library, and what its header says of them.
#include <gmock/gmock.h>

#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

using testing::HasSubstr;
using testing::Not;

class Library : public InTemporaryFolder {
 protected:
  static Outcome generate(const std::string &flags) { return shell("'" NORMKILN_GEN "' " + flags); }
  static std::string header(const std::string &flags) {
    const Outcome outcome = generate(flags + " --header my.h");
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    return read_file("my.h");
  }
  static std::string write_op(const std::string &name, const std::string &file) {
    return write(R"({"version": 1, "inputs": {"v": "element"}, "formula": ["w = -v"], "outputs": {"w": "element"},)"
                 R"( "name": ")" +
                     name + "\"}",
                 file);
  }
};

TEST_F(Library, TheHeaderOfTheShippedOpsIsCurrent) {
  EXPECT_EQ(header("--with-defaults"), read_file(SOURCE_DIR "/runtime/include/normkiln/ops.h"))
      << "Run: build/bin/normkiln-gen --with-defaults --header runtime/include/normkiln/ops.h";
}

TEST_F(Library, ItHoldsOnlyTheOpsThatWereAskedFor) {
  const std::string file = write_op("negated", "a.json");
  const auto own = HasSubstr("normkiln_negated("), shipped = HasSubstr("normkiln_rms_norm_gemma(");
  EXPECT_THAT(header(""), Not(shipped));
  EXPECT_THAT(header(file + " --with-defaults"), AllOf(own, Not(shipped)));
  EXPECT_THAT(header(file + " --ops rms_norm_gemma"), AllOf(own, shipped, Not(HasSubstr("llama"))));
  EXPECT_THAT(generate("--ops gemma -o my.a").output, HasSubstr("unknown op \"gemma\"; expected some of layer_norm"));
}

TEST_F(Library, AFileMayReplaceAShippedOpButNotAnotherFile) {
  const std::string file = write_op("rms_norm_gemma", "a.json");
  EXPECT_THAT(header(file), AllOf(HasSubstr("normkiln_input v;"), Not(HasSubstr("weight"))));
  EXPECT_THAT(generate(file + " " + write_op("rms_norm_gemma", "b.json") + " -o my.a").output,
              HasSubstr("b.json: name: a.json already has an op \"rms_norm_gemma\""));
  EXPECT_FALSE(std::filesystem::exists("my.a"));
}

TEST_F(Library, APrivateOpHasNoDeclarationAndLeavesItsNameFree) {
  EXPECT_THAT(header("--with-defaults"), Not(HasSubstr("private")));
  EXPECT_THAT(header(write_op("private_llama", "a.json")), HasSubstr("normkiln_private_llama("));
  EXPECT_THAT(generate("'" SOURCE_DIR "/ops/private/private_llama.json' --header my.h").output,
              HasSubstr("unknown key \"backward\""));
}

TEST_F(Library, AnOpsSymbolFollowsItsOperandsAndFormulaButNotItsAboutOrSpacing) {
  const auto symbol = [](const std::string &about, const std::string &kind, const std::string &formula) {
    const std::string text =
        header(write(R"({"version": 1, "name": "mine", "outputs": {"y": "element"}, "about": ")" + about +
                     R"(", "inputs": {"x": "element", "w": ")" + kind + R"("}, "formula": [")" + formula + "\"]}"));
    return text.substr(text.find("__asm__(\"normkiln_mine_"), 40);
  };
  const std::string first = symbol("", "column", "y = x * w");
  EXPECT_EQ(symbol("Scales.", "column", "y=x*w"), first);
  EXPECT_NE(symbol("", "row", "y = x * w"), first);
  EXPECT_NE(symbol("", "column", "y = x + w"), first);
}

TEST_F(Library, AScheduleMayComeBeforeItsOpAndOnlyShippedOpsGoWithoutF64) {
  write(R"({"version": 1, "target": "x86-baseline",
            "kernels": [{"op": "negated", "pass": "forward", "dtypes": ["f64"], "width": 5}]})");
  const Outcome outcome = generate("my.json " + write_op("negated", "a.json") +
                                   " --ops rms_norm_gemma --targets x86-baseline --passes forward --list -o my.a");
  EXPECT_THAT(outcome.output, AllOf(HasSubstr("negated_forward_f64_baseline_n5  my.json"),
                                    HasSubstr("gemma_forward_bf16"), Not(HasSubstr("gemma_forward_f64"))));
}

TEST_F(Library, ItsHeaderSaysWhatABackwardReads) {
  const std::string text = header("'" SOURCE_DIR "/examples/op_file/my_op.json'");
  EXPECT_THAT(text, testing::ContainsRegex("normkiln_input sum; [^\n]*; read [*]/"));
  EXPECT_THAT(text, testing::ContainsRegex("normkiln_input residual; [^\n]*; not read"));
}

}  // namespace
}  // namespace normkiln::tests

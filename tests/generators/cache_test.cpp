// The kernel cache of normkiln-gen.
#include <gmock/gmock.h>

#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

class Cache : public InTemporaryFolder {
 protected:
  void SetUp() override {
    InTemporaryFolder::SetUp();
    write_entry(R"("width": 96)");
    entries_ = build().size();
    ASSERT_GT(entries_, 4);
    library_ = read_file("libmy.a");
  }

  static void write_entry(const std::string &keys) {
    write(R"({"version": 1, "target": "x86-baseline", "kernels": [{"op": "rms_norm", "pass": "forward", )"
          R"("dtypes": ["f32"], )" +
          keys + "}]}");
  }

  static constexpr const char *kFlags =
      " --defaults '" SCHEDULES_DIR "' --targets x86-baseline --dtypes f32 --passes forward --kernels-only ";

  // Gives the entries that it wrote, which are new files.
  static std::vector<std::string> build(const std::string &compiler = "'" NORMKILN_GEN "'") {
    const Outcome outcome = shell("rm -rf before && mkdir -p kept && cp -rl kept before && " + compiler + kFlags +
                                  "my.json --ops rms_norm -o libmy.a --cache kept && find kept -type f -links 1");
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    std::vector<std::string> written;
    std::istringstream lines(outcome.output);
    for (std::string line; std::getline(lines, line);) written.push_back(line);
    return written;
  }

  size_t entries_ = 0;
  std::string library_;
};

TEST_F(Cache, KeepsWhatAnEditLeavesAlone) {
  EXPECT_THAT(build(), testing::IsEmpty());
  EXPECT_TRUE(read_file("libmy.a") == library_);
  write_entry(R"("width": 96, "schedule": {"unroll": 3})");
  EXPECT_THAT(build(), testing::ElementsAre(testing::StartsWith("kept/normkiln_rms_norm_forward_f32_baseline_n96-")));
  const std::string edited = read_file("libmy.a");
  std::filesystem::remove_all("kept");
  build();
  EXPECT_TRUE(edited != library_ && edited == read_file("libmy.a"));
}

TEST_F(Cache, KeepsListingsOnceTheyAreAskedFor) {
  EXPECT_EQ(build("'" NORMKILN_GEN "' --listings first").size(), 3 * entries_);
  EXPECT_THAT(build("'" NORMKILN_GEN "' --listings second"), testing::IsEmpty());
  EXPECT_EQ(shell("diff -r first second").status, 0);
  EXPECT_THAT(read_file("second/rms_norm_forward_f32_baseline_n96.s"), testing::HasSubstr("mulps"));
  EXPECT_TRUE(read_file("libmy.a") == library_);
}

TEST_F(Cache, ADamagedEntryIsBuiltAgain) {
  const std::vector<std::string> kept = [] {
    std::vector<std::string> names;
    for (const auto &entry : std::filesystem::directory_iterator("kept")) names.push_back(entry.path());
    return names;
  }();
  std::string flipped = read_file(kept[0]);
  flipped[flipped.size() / 2] ^= 1;
  write(flipped, kept[0]);
  std::filesystem::resize_file(kept[1], std::filesystem::file_size(kept[1]) - 1);
  write("", kept[2]);
  write(read_file(kept[4]), kept[3]);
  EXPECT_THAT(build(), testing::UnorderedElementsAre(kept[0], kept[1], kept[2], kept[3]));
  EXPECT_TRUE(read_file("libmy.a") == library_);
}

TEST_F(Cache, OnlyHalidesVariablesCount) {
  EXPECT_THAT(build("UNRELATED=1 '" NORMKILN_GEN "'"), testing::IsEmpty());
  EXPECT_EQ(build("HL_PERMIT_FAILED_UNROLL=1 '" NORMKILN_GEN "'").size(), entries_);
}

TEST_F(Cache, AnOpFileIsKnownByItsFormulaAndOperands) {
  const auto compiles = [](const std::string &about, const std::string &weight, const std::string &factor) {
    write(R"({"version": 1, "name": "mine", "about": ")" + about + R"(", "inputs": {"x": "element", "w": )" + weight +
              R"(}, "formula": ["y = x * w * )" + factor + R"("], "outputs": {"y": "element"}})",
          "op.json");
    return !build("'" NORMKILN_GEN "' op.json").empty();
  };
  EXPECT_TRUE(compiles("a", R"("column")", "2"));
  EXPECT_FALSE(compiles("b", R"("column")", "2.0"));
  EXPECT_TRUE(compiles("b", R"("column")", "3"));
  EXPECT_TRUE(compiles("b", R"("element")", "3"));
}

TEST_F(Cache, DropsWhatWasUsedLeastRecentlyAndNothingThatIsNotItsOwn) {
  ASSERT_EQ(shell("touch -d '3 days ago' kept/* && cd kept && truncate -s 600K mine.txt old.normkiln-kernel "
                  "new.normkiln-kernel && "
                  "touch -d '4 days ago' mine.txt && touch -d '2 days ago' old.* && touch -d yesterday new.*")
                .status,
            0);
  write_entry(R"("width": 64)");
  EXPECT_EQ(build("NORMKILN_CACHE_DIR_MIB=1 '" NORMKILN_GEN "'").size(), 1);
  EXPECT_EQ(shell("ls kept | grep -v _baseline").output, "mine.txt\nnew.normkiln-kernel\n");
  EXPECT_THAT(build(), testing::IsEmpty());
}

TEST_F(Cache, ServesSeveralBuildsAtOnceEvenWhileTheyEmptyIt) {
  const Outcome outcome =
      shell(std::string("mkdir shared; while [ -e shared ]; do rm -f shared/*-kernel; sleep 0.2; done & "
                        "seq 3 | NORMKILN_CACHE_DIR=shared xargs -P 3 -I @ '" NORMKILN_GEN "'") +
            kFlags +
            "my.json --ops rms_norm -o copy@/libmy.a; rm -rf shared; wait; "
            "for i in 1 2 3; do cmp libmy.a copy$i/libmy.a || exit; done");
  EXPECT_EQ(outcome.status, 0) << outcome.output;
}

// A byte behind the end of a program or library changes nothing but its identity. tests/cmake edits the back ends.
TEST_F(Cache, AnotherHalideOrLlvmBuildsEverythingAgain) {
  ASSERT_EQ(shell("cp '" NORMKILN_GEN "' gen && mkdir libraries && for name in Halide LLVM; do "
                  "cp \"$(ldd gen | sed -n \"s/.*lib$name.* => \\(.*\\) (.*/\\1/p\")\" libraries || exit; done")
                .status,
            0);
  const std::string copy = "LD_LIBRARY_PATH=libraries ./gen";
  EXPECT_THAT(build(copy), testing::IsEmpty());
  for (const std::string file : {"libraries/libHalide*", "libraries/libLLVM*"}) {
    ASSERT_EQ(shell("echo | tee -a " + file).status, 0);
    EXPECT_EQ(build(copy).size(), entries_) << file;
  }
}

}  // namespace
}  // namespace normkiln::tests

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

  // Gives the entries that it wrote.
  static std::vector<std::string> build(const std::string &compiler = "'" NORMKILN_GEN "'") {
    const Outcome outcome =
        shell("mkdir -p kept && find kept -type f -exec touch -d yesterday {} + && " + compiler +
              " my.json --defaults '" SCHEDULES_DIR
              "' --targets x86-baseline --ops rms_norm --dtypes f32 --passes forward --kernels-only -o libmy.a "
              "--cache kept && find kept -type f -mmin -600");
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
  EXPECT_THAT(build(), testing::ElementsAre(testing::StartsWith("kept/rms_norm_forward_f32_baseline_n96-")));
  EXPECT_EQ(std::stoul(shell("ls kept | wc -l").output), entries_);
  const std::string edited = read_file("libmy.a");
  std::filesystem::remove_all("kept");
  build();
  EXPECT_TRUE(edited != library_ && edited == read_file("libmy.a"));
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

// A byte behind the end of a program or library changes nothing but its identity.
TEST_F(Cache, AnotherCompilerHalideOrLlvmBuildsEverythingAgain) {
  ASSERT_EQ(shell("cp '" NORMKILN_GEN "' gen && mkdir libraries && for name in Halide LLVM; do "
                  "cp \"$(ldd gen | sed -n \"s/.*lib$name.* => \\(.*\\) (.*/\\1/p\")\" libraries || exit; done")
                .status,
            0);
  const std::string copy = "LD_LIBRARY_PATH=libraries ./gen";
  EXPECT_THAT(build(copy), testing::IsEmpty());
  for (const std::string file : {"gen", "libraries/libHalide*", "libraries/libLLVM*"}) {
    ASSERT_EQ(shell("echo | tee -a " + file).status, 0);
    EXPECT_EQ(build(copy).size(), entries_) << file;
  }
}

}  // namespace
}  // namespace normkiln::tests

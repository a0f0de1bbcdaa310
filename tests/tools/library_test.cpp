// The `normkiln` command on a user's library.
#include "tests/support/files.h"
#include "tests/support/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class UsersLibrary : public InTemporaryFolder {
 protected:
  static Outcome command(const std::string &arguments) { return shell("'" NORMKILN_COMMAND "' " + arguments); }

  static void generate(const std::string &arguments) {
    write(R"json({"version": 1, "name": "mine", "inputs": {"x": "element", "eps": "scalar"},
                  "formula": ["y = rms_norm(x, eps) * 1.2500"], "outputs": {"y": "element"}})json");
    const Outcome outcome =
        shell("'" NORMKILN_GEN "' --targets " + std::string(file_name_of(machine_for().best_target)) + " " + arguments);
    ASSERT_EQ(outcome.status, 0) << outcome.output;
  }

  static void copy_with(const std::string &from, const std::string &old, const std::string &replacement,
                        const std::string &to) {
    std::string bytes = read_file(from);
    for (size_t at = 0; (at = bytes.find(old, at)) != std::string::npos;) bytes.replace(at, old.size(), replacement);
    write(bytes, to);
  }
};

TEST_F(UsersLibrary, EveryCommandTakesItsOpAndNoOther) {
  generate("my.json --dtypes f32 -o libmine.so");
  for (const std::string each : {"list", "check", "explain --shape 4x40", "bench --shape 4x40 --seconds 0"}) {
    const Outcome outcome = command(each + " --library libmine.so");
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    EXPECT_THAT(outcome.output, ContainsRegex("mine_forward_f32.*mine_backward_f32"));
    EXPECT_THAT(outcome.output, Not(HasSubstr("_norm")));
    EXPECT_THAT(command(each + " --library libmine.so --op layer_norm").output,
                HasSubstr("no op \"layer_norm\"; expected one of mine"));
  }

  // The kernels stay, and the formula that they are judged by changes a little.
  copy_with("libmine.so", "* 1.2500", "* 1.2501", "libwrong.so");
  const Outcome checked = command("check --library libwrong.so");
  EXPECT_EQ(checked.status, 1);
  EXPECT_THAT(checked.output, ContainsRegex("FAILED at [0-9x]+: y.*FAILED at [0-9x]+: dx.*\n0 passed"));
  EXPECT_THAT(command("bench --shape 4x40 --library libwrong.so").output, HasSubstr("is wrong, so nothing is timed"));

  write(read_file("libmine.so").substr(0, 30000), "libcut.so");
  EXPECT_THAT(command("list --library libcut.so").output, HasSubstr("libcut.so: it is cut short"));

  copy_with("libmine.so", NORMKILN_ABI_HASH, "0123456789abcdef", "libother.so");
  EXPECT_THAT(command("list --library libother.so").output, HasSubstr("libother.so: it is from another version"));
}

TEST_F(UsersLibrary, AStaticOneOfTheNormsWorksToo) {
  generate("--ops rms_norm --dtypes bf16 --passes forward -o 'lib my norms.a'");
  for (const std::string each : {"check", "bench --shape 4x40 --seconds 0"}) {
    const Outcome outcome = command(each + " --library 'lib my norms.a'");
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr("rms_norm_forward_bf16"));
    EXPECT_THAT(outcome.output, Not(ContainsRegex("layer_norm|_f32|backward")));
  }
  EXPECT_THAT(shell("PATH=. '" NORMKILN_COMMAND "' list --library 'lib my norms.a'").output,
              HasSubstr("generate a .so in its place"));
}

TEST_F(UsersLibrary, ThePlainLoopWritesEveryOutputAndIsForTheLibrarysTarget) {
  write(R"json({"version": 1, "name": "turned", "inputs": {"x": "element", "r": "element"},
                "formula": ["s = stored(x + r)", "y = rotate_pairs(s) + s"], "outputs": {"s": "element", "y": "element"}})json");
  ASSERT_EQ(
      shell("'" NORMKILN_GEN "' my.json --targets x86-baseline --dtypes bf16 --passes forward -o libmine.so").status,
      0);
  EXPECT_THAT(command("bench --library libmine.so --shape 5x256 --seconds 0 --json").output,
              AllOf(HasSubstr("speedup_over_loop"), ContainsRegex("loop_implementation.: ?.baseline")));
}

TEST_F(UsersLibrary, AnyOtherFileIsRefusedAndNotRun) {
  write("#include <stdlib.h>\n__attribute__((constructor)) void start(void) { abort(); }", "other.c");
  ASSERT_EQ(shell("cc -shared -fPIC other.c -o libother.so && cc -c other.c && ar rc libother.a other.o").status, 0);
  write("", "empty.so");
  for (const auto &[file, message] : std::vector<std::array<std::string, 2>>{
           {"libother.so", "libother.so: it is not a library that normkiln-gen wrote"},
           {"libother.a", "libother.a: it is not a library that normkiln-gen wrote"},
           {"empty.so", "empty.so: it is not a library that normkiln-gen wrote"},
           {"libm.so.6", "libm.so.6: cannot be read"},
           {".", "expected a file"}}) {
    const Outcome outcome = command("list --library " + file);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

}  // namespace
}  // namespace normkiln::tests

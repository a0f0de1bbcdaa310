// normkiln-gen, as a program.
#include <gmock/gmock.h>

#include "tests/files.h"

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
                 "--output my.a --listings listings " +
                 flags);
  }
};

TEST_F(Compiler, KnobsReachTheMachineCode) {
  const Outcome outcome = generate(
      R"("dtypes": ["f32"], "width": 96, "schedule": {"prefetch": "l2", "stores": "streaming"})", "--dtypes f32");
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  const std::string tuned = read_file("listings/layer_norm_forward_f32_avx512_n96_streaming.s");
  for (const char *expected : {"vmovntps", "sfence", "prefetcht1", "vfmadd", "zmm"})
    EXPECT_THAT(tuned, HasSubstr(expected));
  const std::string plain = read_file("listings/layer_norm_forward_f32_avx512_n32up.s");
  EXPECT_THAT(plain, testing::AllOf(HasSubstr("vfmadd"), Not(HasSubstr("vmovnt")), Not(HasSubstr("prefetch"))));
}

TEST_F(Compiler, F64IsVectorised) {
  ASSERT_EQ(generate(R"("dtypes": ["f64"])", "--dtypes f64").status, 0);
  EXPECT_THAT(read_file("listings/layer_norm_forward_f64_avx512_n32up.s"),
              testing::ContainsRegex("vfmadd[0-9]+pd[^\n]*zmm"));
}

TEST_F(Compiler, ABadScheduleLeavesTheOldLibrary) {
  write("old", "my.a");
  const Outcome outcome = generate(R"("dtypes": ["f32"], "widht": 96)");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.output, "my.json: kernels[0]: unknown key \"widht\"; did you mean \"width\"?\n");
  EXPECT_EQ(read_file("my.a"), "old");
}

}  // namespace
}  // namespace normkiln::tests

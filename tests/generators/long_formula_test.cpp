// What Halide and LLVM are given for a long formula, on which their time depends.
#include <gmock/gmock.h>

#include "tests/generators/op_text.h"
#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

class LongFormula : public InTemporaryFolder {
 protected:
  struct Sizes {
    size_t statements, longest_function;
  };

  // Each line has four operations, and a value of a row whose gradient is a sum over the row.
  static Sizes sizes_for(int lines) {
    OpText op{{"r0 = row_mean(x)", "v0 = x"}};
    for (int i = 0; i < lines; i++) {
      op.add_line("r", i + 1, " = r", i, " * s");
      op.add_line("v", i + 1, " = gelu(v", i, ") * r", i + 1, " + weight");
    }
    op.formula.push_back("y = rms_norm(v" + std::to_string(lines) + ", eps)");
    write(op.text());
    const Outcome outcome = shell("'" NORMKILN_GEN
                                  "' my.json --targets x86-baseline,cuda --dtypes f32 --passes backward --listings out "
                                  "-o libmy.a && cat out/mine_*.stmt | wc -c && "
                                  "awk '/Begin function/ {n = 0} ++n > most {most = n} END {print most}' out/mine_*.s");
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    Sizes sizes{};
    std::istringstream(outcome.output) >> sizes.statements >> sizes.longest_function;
    return sizes;
  }
};

TEST_F(LongFormula, GivesHalideNoLargerStatementAndLlvmNoLargerFunctionAsItGrows) {
  const Sizes shorter = sizes_for(50), longer = sizes_for(500);
  EXPECT_GT(shorter.statements, 0);
  EXPECT_LT(longer.statements, shorter.statements * 3 / 2);
  EXPECT_LT(longer.longest_function, shorter.longest_function * 2);
}

}  // namespace
}  // namespace normkiln::tests

// `normkiln --device cuda`, with the stand-in driver and with none.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

class CudaCommand : public InTemporaryFolder {
 protected:
  static Outcome normkiln(const std::string &arguments, const std::string &environment = "") {
    return shell(environment + " '" NORMKILN_COMMAND "' " + arguments);
  }
};

TEST_F(CudaCommand, BenchVerifiesAndComparesWithACopy) {
  const Outcome outcome = normkiln("bench --device cuda --shape 9x40 --dtype f32,bf16 --seconds 0 --json 2>/dev/null");
  ASSERT_EQ(outcome.status, 0);
  const auto report = nlohmann::json::parse(outcome.output);
  EXPECT_THAT(report.value("gpu", ""), HasSubstr("stand-in"));
  ASSERT_EQ(report["results"].size(), 4);
  for (const auto &result : report["results"]) {
    EXPECT_THAT(result.value("kernel", ""), HasSubstr("_cuda_"));
    EXPECT_LE(result.value("error", 2.0), 1);
    EXPECT_NEAR(result.value("time_over_copy", 0.0) * result.value("copy_microseconds", 0.0) /
                    result.value("microseconds", 0.0),
                1, 1e-9);
  }
}

TEST_F(CudaCommand, ExplainNeedsNoGpu) {
  const Outcome outcome = normkiln("explain --device cuda --shape 8x1001 --dtype bf16", "CUDA_VISIBLE_DEVICES=");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.output, ContainsRegex("needs a width that is a multiple of 8.*chosen: [a-z0-9_]+_scalar"));
}

TEST_F(CudaCommand, WithoutAUsableDriverThereIsAMessage) {
  const auto error_with = [](const std::string &environment) {
    const Outcome outcome = normkiln("check --device cuda", environment);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(normkiln("list", environment).status, 0);
    return outcome.output;
  };
  EXPECT_THAT(error_with("CUDA_VISIBLE_DEVICES="), HasSubstr("starting the CUDA driver failed with CUDA error 100"));
  write("", "libcuda.so.1");
  EXPECT_THAT(error_with("LD_LIBRARY_PATH=."), HasSubstr("no CUDA driver: "));
  ASSERT_EQ(shell("cc -shared -x c /dev/null -o libcuda.so.1").status, 0);
  EXPECT_THAT(error_with("LD_LIBRARY_PATH=."), HasSubstr("lacks cuInit; expected one for CUDA 12.0 or later"));
}

}  // namespace
}  // namespace normkiln::tests

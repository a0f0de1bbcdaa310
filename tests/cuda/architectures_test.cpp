// The GPUs that a library is for: which code each device gets, and machine code that no driver has to compile.
#include "tests/cuda/fixtures.h"
#include "tests/support/files.h"

namespace normkiln::tests {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class Architectures : public InTemporaryFolder {
 protected:
  static Outcome generate(const std::string &flags) {
    return shell("'" NORMKILN_GEN "' --ops rms_norm --dtypes bf16 --passes forward -o libmine.so " + flags);
  }
  static Outcome command(const std::string &arguments, const std::string &environment = "") {
    return shell(environment + " '" NORMKILN_COMMAND "' " + arguments + " --device cuda --library libmine.so");
  }
  static void write_ptxas(const std::string &body) {
    write("#!/bin/sh\n" + body + "\n", "my ptxas");
    std::filesystem::permissions("my ptxas", std::filesystem::perms::owner_all);
  }
  static std::string write_entry(const std::string &target, const std::string &schedule) {
    return write(R"({"version": 1, "target": ")" + target + R"(", "kernels": [{"op": "rms_norm", "pass": "forward",
                     "dtypes": ["bf16"], "width": 256, "schedule": {)" +
                     schedule + "}}]}",
                 target + ".json");
  }

  // See ptx_in() in the stand-in.
  static constexpr const char *kWrapsPtx =
      R"({ printf '\177ELF%s\n' "$2"; cat "$5"; printf '\0'; } >"$4"; echo >>runs)";
  static constexpr const char *kNoJit = "CUDA_DISABLE_PTX_JIT=1";
};

TEST_F(Architectures, AScheduleForOneComesFirstThereAndNowhereElse) {
  ASSERT_EQ(generate("--targets cuda " + write_entry("cuda-sm90", "") + " " + write_entry("cuda", "")).status, 0);
  EXPECT_THAT(command("explain --shape 99x256 --cuda-arch sm_90").output, ContainsRegex("chosen: [a-z_16]*sm_90_n256"));
  EXPECT_THAT(command("explain --shape 99x256 --cuda-arch sm_86").output, ContainsRegex("chosen: [a-z_16]*cuda_n256"));
  EXPECT_THAT(command("bench --shape 99x256 --seconds 0").output, HasSubstr("_sm_90_n256"));
}

TEST_F(Architectures, AFollowerWithoutALeaderIsNotCountedAsChecked) {
  write(R"({"version": 1, "target": "cuda", "kernels": [{"op": "rms_norm", "pass": "forward", "dtypes": ["bf16"],
            "width": 256, "rows": {"max": 16}}]})");
  ASSERT_EQ(generate("--targets cuda my.json").status, 0);
  EXPECT_THAT(command("check").output, testing::AllOf(HasSubstr("0 failed, 1 skipped"), Not(HasSubstr("_m1to16"))));
}

TEST_F(Architectures, MachineCodeRunsWhereTheDriverMayNotCompile) {
  write_ptxas(kWrapsPtx);
  const std::string flags = "--targets cuda --ptxas './my ptxas' --cache kept --cuda-arch ";
  ASSERT_EQ(generate(flags + "sm_86").status, 0);
  EXPECT_THAT(command("check", kNoJit).output, HasSubstr("CUDA error 223"));
  EXPECT_EQ(command("check").status, 0);

  ASSERT_EQ(generate(flags + "sm_90,sm_86").status, 0);
  EXPECT_EQ(command("check", kNoJit).status, 0);
  std::filesystem::remove("runs");
  ASSERT_EQ(generate(flags + "sm_86,sm_90").status, 0);
  EXPECT_FALSE(std::filesystem::exists("runs"));
}

TEST_F(Architectures, ThePtxServesADriverThatRefusesTheMachineCode) {
  write_ptxas(R"(printf '\177ELF from a later toolkit\0' >"$4")");
  ASSERT_EQ(generate("--targets cuda --ptxas './my ptxas' --cuda-arch sm_90").status, 0);
  EXPECT_EQ(command("check").status, 0);
  EXPECT_EQ(command("check", kNoJit).status, 1);
}

TEST_F(Architectures, WhatCannotBeAssembledIsRefusedAndLeavesNoLibrary) {
  write_ptxas("echo 'no such GPU' >&2; exit 1");
  for (const auto &[flags, message] : std::vector<std::array<std::string, 2>>{
           {"--cuda-arch sm_75", "expected sm_80 or later"},
           {"--cuda-arch 'sm_90;ls'", "expected sm_80 or later"},
           {"--cuda-arch sm_86 --targets cuda-sm90", "--targets has nothing that runs there"},
           {"--cuda-arch sm_90 --targets x86-baseline", "--targets has nothing that runs there"},
           {"--cuda-arch sm_90 --targets cuda --ptxas missing", "expected a program"},
           {"--cuda-arch sm_990 --targets cuda --ptxas './my ptxas'", "no such GPU"}}) {
    const Outcome outcome = generate(flags);
    EXPECT_EQ(outcome.status, 1) << flags;
    EXPECT_THAT(outcome.output, HasSubstr(message));
    EXPECT_FALSE(std::filesystem::exists("libmine.so"));
  }
}

TEST(CudaArchitectures, ALibraryForSm90RefusesAnEarlierDeviceAndOneForSm80OverlapsNothing) {
  const auto launches = [](Target built_for, int device) {
    const EditedLibrary library([&](std::vector<Kernel> &kernels) {
      for (Kernel &kernel : kernels) kernel.conditions.gpus &= gpus_of(built_for);
    });
    const Gpu gpu(device);
    const Problem problem(NORMKILN_F32, 3, 64);
    const OnGpu on_gpu(gpu, problem.forward_args(), library.dispatch());
    stand_in::clear_log();
    on_gpu.launch();
    return stand_in::read_log().launches;
  };
  EXPECT_THAT([&] { launches(Target::kSm90, 1); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("is sm_86, but this library was built for sm_90")));
  EXPECT_FALSE(launches(Target::kSm80, stand_in::add_device({.major = 12})).at(0).overlaps);
}

TEST(CudaArchitectures, Sm90ConvertsFp8InPairsToTheSameValues) {
  for (const char *name : {"add_rms_norm_f8", "add_rms_norm_f8_blocks"}) {
    const normkiln_op op = op_named(name);
    const Kernel &kernel =
        select_cuda(library_dispatch(op).family(Target::kCuda, Pass::kForward, NORMKILN_BF16, {op}), 1024);
    EXPECT_THAT(ptx_of(*kernel.cuda, Target::kSm90), HasSubstr("cvt.rn.satfinite.e4m3x2.f32"));
    EXPECT_THAT(ptx_of(*kernel.cuda, Target::kSm80), Not(HasSubstr("e4m3")));
    const auto solve = [&](int device, int64_t rows, int64_t width) {
      Problem problem = problem_of({op}, NORMKILN_BF16, rows, width);
      problem.make_rows_awkward();
      for (int64_t i = 0; i < problem.width(); i++)
        problem["weight"].set(i, std::ldexp(1.0, -static_cast<int>(i % 20)));
      problem["x"].set(1, INFINITY), problem["x"].set(problem.width(), NAN);
      run_on(Gpu(device), problem.arguments(Pass::kForward));
      return problem;
    };
    for (const auto &[rows, width] : {std::pair{9, 1024}, {70, 256}, {9, 101}})
      EXPECT_TRUE(solve(0, rows, width).same_outputs(solve(1, rows, width))) << name << " " << rows << "x" << width;
  }
}

TEST_F(Architectures, ReleasingTheNextKernelEarlyIsAKnobAndNothingIsReadBeforeTheWait) {
  for (const bool early : {false, true}) {
    const std::string file = write_entry("cuda", std::string(R"("release_early": )") + (early ? "true" : "false"));
    ASSERT_EQ(generate("--targets cuda --listings listed " + file).status, 0);
    const std::string stem = "listed/rms_norm_forward_bf16_cuda_n256";
    EXPECT_EQ(read_file(stem + ".sm_90.ptx").find("griddepcontrol.launch_dependents") != std::string::npos, early);
    EXPECT_THAT(read_file(stem + ".ptx"), testing::AllOf(HasSubstr("ld.global"), Not(HasSubstr("griddepcontrol"))));
  }
  for (const Kernel *kernel : library_kernels()) {
    if (kernel->cuda == nullptr) continue;
    const std::string whole = ptx_of(*kernel->cuda, Target::kSm90), entry = whole.substr(whole.find(".entry"));
    const size_t wait = entry.find("griddepcontrol.wait");
    ASSERT_NE(wait, std::string::npos) << kernel->name;
    EXPECT_THAT(entry.substr(0, wait), Not(ContainsRegex("global|prefetch|bra|call"))) << kernel->name;
  }
}

}  // namespace
}  // namespace normkiln::tests

// The targets. The compiler, the runtime, the tools and cmake/NormkilnAddLibrary.cmake all read this one table.
#pragma once

#include <array>
#include <cstdint>

namespace normkiln::internal {

// The rows of the table. Among those of one architecture, a later one needs more and is preferred.
enum class Target : int32_t { kBaseline, kAvx2, kAvx512, kNeon, kCuda };
enum class Architecture { kX86, kArm, kGpu };

// The bits that an x86 CPU has to report: in cpuid's leaves 1 and 7, and for the registers that the system saves.
struct X86Features {
  uint32_t leaf1_ecx = 0, leaf7_ebx = 0, xcr0 = 0;
};

struct TargetRow {
  const char *file_name;  // in schedule files and on the command line
  Architecture architecture;
  const char *name;  // in a kernel's name and in NORMKILN_MAX_ISA
  int vector_bytes;
  bool converts_f16, has_fma;
  const char *halide_target, *llvm_triple, *llvm_cpu, *llvm_tune, *llvm_features;
  X86Features needs = {};  // exactly llvm_features
};

// CMake reads the first two columns, so they stay on one line.
// clang-format off
inline constexpr std::array kTargetTable = {
    TargetRow{"x86-baseline", Architecture::kX86, "baseline", 16, false, false, "x86-64-linux",
              "x86_64-unknown-linux-gnu", "x86-64", "generic", ""},
    TargetRow{"x86-avx2", Architecture::kX86, "avx2", 32, true, true, "x86-64-linux-avx2",
              "x86_64-unknown-linux-gnu", "x86-64", "skylake", "+avx2,+fma,+f16c", {0x30001000, 0x20, 0x6}},
    TargetRow{"x86-avx512", Architecture::kX86, "avx512", 64, true, true, "x86-64-linux-avx512_skylake",
              "x86_64-unknown-linux-gnu", "x86-64", "skylake-avx512",
              "+avx2,+fma,+f16c,+avx512f,+avx512vl,+avx512bw,+avx512dq", {0x30001000, 0xc0030020, 0xe6}},
    // Halide emulates f16 conversion without arm_fp16, which means Armv8.2. Every AArch64 core converts natively, so
    // Halide is told of the feature and LLVM is not.
    TargetRow{"arm-neon", Architecture::kArm, "neon", 16, true, true, "arm-64-linux-arm_fp16",
              "aarch64-unknown-linux-gnu", "generic", "neoverse-n1", "+neon"},
    TargetRow{"cuda", Architecture::kGpu, "cuda", 16, true, true, "host", "nvptx64-nvidia-cuda", "sm_80", "", "+ptx78"}};
// clang-format on

inline constexpr auto kTargets = [] {
  std::array<Target, kTargetTable.size()> targets{};
  for (size_t i = 0; i < targets.size(); i++) targets[i] = static_cast<Target>(i);
  return targets;
}();

constexpr const TargetRow &row_of(Target target) { return kTargetTable[static_cast<int>(target)]; }
constexpr const char *name_of(Target target) { return row_of(target).name; }
constexpr const char *file_name_of(Target target) { return row_of(target).file_name; }
constexpr Architecture architecture_of(Target target) { return row_of(target).architecture; }

// The one that every machine of the architecture runs.
constexpr Target lowest_target(Architecture architecture) {
  size_t i = 0;
  while (kTargetTable[i].architecture != architecture) i++;
  return kTargets[i];
}

}  // namespace normkiln::internal

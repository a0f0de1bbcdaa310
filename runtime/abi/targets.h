// The targets. The compiler, the runtime, the tools and cmake/NormkilnAddLibrary.cmake all read this one table.
#pragma once

#include <array>
#include <cstdint>

namespace normkiln::internal {

// The rows of the table. Among those of one architecture, a later one needs more and is preferred. kCuda stands
// for all GPUs, which are the rows after it. They share its families, and a kernel has code for some of them.
enum class Target : int32_t { kBaseline, kAvx2, kAvx512, kNeon, kCuda, kSm80, kSm90 };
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
  int capability = 0;      // the least of a GPU, such as 90 for sm_90
  bool converts_f8 = false;
  bool overlaps = false;  // a kernel may start before the one in front of it has ended, and then waits for it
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
    TargetRow{"cuda", Architecture::kGpu, "cuda", 16, true, true, "host", "nvptx64-nvidia-cuda", "sm_80", "", "+ptx78"},
    TargetRow{"cuda-sm80", Architecture::kGpu, "sm_80", 16, true, true, "", "", "", "", "", {}, 80},
    TargetRow{"cuda-sm90", Architecture::kGpu, "sm_90", 16, true, true, "", "", "", "", "", {}, 90, true, true}};
// clang-format on

template <size_t kFirst, size_t kEnd>
inline constexpr auto kRowsOfTable = [] {
  std::array<Target, kEnd - kFirst> targets{};
  for (size_t i = 0; i < targets.size(); i++) targets[i] = static_cast<Target>(kFirst + i);
  return targets;
}();
inline constexpr auto kTargets = kRowsOfTable<0, static_cast<size_t>(Target::kCuda) + 1>;  // those with families
inline constexpr auto kGpus = kRowsOfTable<kTargets.size(), kTargetTable.size()>;
inline constexpr auto kTargetsAndGpus = kRowsOfTable<0, kTargetTable.size()>;

constexpr const TargetRow &row_of(Target target) { return kTargetTable[static_cast<int>(target)]; }
constexpr const char *name_of(Target target) { return row_of(target).name; }
constexpr const char *file_name_of(Target target) { return row_of(target).file_name; }
constexpr Architecture architecture_of(Target target) { return row_of(target).architecture; }

// A bit for each of kGpus.
using GpuSet = int16_t;
constexpr GpuSet kAllGpus = (1 << kGpus.size()) - 1;
constexpr size_t index_of(Target gpu) { return static_cast<size_t>(gpu) - kTargets.size(); }
constexpr GpuSet gpus_of(Target target) {
  return static_cast<GpuSet>(target < Target::kCuda ? 0 : target == Target::kCuda ? kAllGpus : 1 << index_of(target));
}
constexpr bool has_gpu(GpuSet gpus, Target gpu) { return (gpus & gpus_of(gpu)) != 0; }

// The best of them that a device runs, or kCuda if it runs none.
constexpr Target best_gpu(GpuSet gpus, int capability) {
  Target best = Target::kCuda;
  for (const Target gpu : kGpus) best = has_gpu(gpus, gpu) && row_of(gpu).capability <= capability ? gpu : best;
  return best;
}

// The one that every machine of the architecture runs.
constexpr Target lowest_target(Architecture architecture) {
  size_t i = 0;
  while (kTargetTable[i].architecture != architecture) i++;
  return kTargets[i];
}

}  // namespace normkiln::internal

// What only NVIDIA's toolkit can tell: whether the PTX assembles within its registers, and what cuda.h declares.
#include "tests/cuda/fixtures.h"
#include "tests/support/files.h"

#if __has_include(<cuda.h>)
#include <cuda.h>
#endif

namespace normkiln::tests {
namespace {

using testing::HasSubstr;
using testing::Not;

class Toolkit : public InTemporaryFolder {
 protected:
  static Outcome assemble(const std::string &ptx, const std::string &flags) {
    return shell("ptxas --verbose --warning-as-error -o /dev/null " + flags + " " + write(ptx, "kernel.ptx"));
  }
};

constexpr const char *kInRegisters = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";

// The test of scripts/cuda-cost assembles the others.
TEST_F(Toolkit, EveryGeneralKernelOfTheNormsAssemblesWithNoSpillAndNoStackFrame) {
  std::vector kernels(normkiln_kernel_table.cuda_totals.begin(), normkiln_kernel_table.cuda_totals.end());
  for (const Kernel &kernel : cuda_kernels()) {
    if (kernel.conditions.access == Access::kGeneral) kernels.push_back(kernel.cuda);
  }
  for (const CudaKernel *kernel : kernels) {
    const Outcome outcome = assemble(ptx_of(*kernel, Target::kSm80), "-arch=sm_80");
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr(kInRegisters));
  }
}

TEST_F(Toolkit, TheKernelThatAddsUpPartialSumsTakesAtMost40Registers) {
  for (const CudaKernel *kernel : normkiln_kernel_table.cuda_totals) {
    for (const Target gpu : kGpus) {
      const std::string said = assemble(ptx_of(*kernel, gpu), std::string("-arch=") + name_of(gpu)).output;
      EXPECT_THAT(said, testing::AllOf(HasSubstr(kInRegisters), testing::ContainsRegex("Used ([123][0-9]|40) reg")));
    }
  }
}

TEST_F(Toolkit, ALibraryHoldsTheMachineCodeOfEachArchitectureThatIsAskedFor) {
  const auto elf_files = [](const std::string &flags) {
    const Outcome outcome =
        shell("'" NORMKILN_GEN "' --ops rms_norm --dtypes bf16 --passes forward --targets cuda -o libmine.so " + flags);
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    const std::string bytes = read_file("libmine.so");
    int count = -1;
    for (size_t at = 0; (at = bytes.find("\177ELF", at)) != std::string::npos; at++) count++;
    return count;
  };
  EXPECT_EQ(elf_files(""), 0);
  const int for_one = elf_files("--cuda-arch sm_90");
  EXPECT_GT(for_one, 1);
  EXPECT_EQ(elf_files("--cuda-arch sm_86,sm_90"), 2 * for_one);
}

TEST_F(Toolkit, ASpillWouldBeSeen) {
  const Kernel &kernel = select_cuda(library_dispatch().family(Target::kCuda, Pass::kBackward, NORMKILN_F32), 8192);
  const Outcome outcome =
      assemble(ptx_of(*kernel.cuda, Target::kSm80), "-arch=sm_80 --override-directive-values --maxrregcount 32");
  EXPECT_THAT(outcome.output, testing::AllOf(HasSubstr("bytes spill stores"), Not(HasSubstr(kInRegisters))));
}

#ifdef CUDA_VERSION

// An enum is passed as an int.
template <typename T>
struct Plain {
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <typename T>
struct Plain<T *> {
  using type = typename Plain<T>::type *;
};
template <typename Result, typename... Parameters>
struct Plain<Result(Parameters...)> {
  using type = typename Plain<Result>::type(typename Plain<Parameters>::type...);
};

#define SAME_FUNCTION(name, ...) static_assert(std::is_same_v<Plain<decltype(name)>::type, int(__VA_ARGS__)>, #name);
#define SAME_CONSTANT(name, original, value) static_assert((original) == (value));
NORMKILN_CUDA_FUNCTIONS(SAME_FUNCTION)
NORMKILN_GPU_FUNCTIONS(SAME_FUNCTION)
SAME_FUNCTION(cuStreamGetCtx_v2, CUstream_st *, CUctx_st **, CUgreenCtx_st **)
NORMKILN_CUDA_CONSTANTS(SAME_CONSTANT)
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute) && sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchAttribute, value) ==
              offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX) &&
              offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes) &&
              offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream) &&
              offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs) &&
              offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

#endif

}  // namespace
}  // namespace normkiln::tests

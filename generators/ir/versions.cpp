// The Halide and the LLVM that the passes were written for. cmake/compiler_dependencies.cmake reads the three numbers.
// Another version can compile and still be wrong: in Halide 22, a For takes a maximum in the place of its extent.
#include <HalideRuntime.h>
#include <llvm/Config/llvm-config.h>

#define NORMKILN_HALIDE 21
#define NORMKILN_OLDEST_LLVM 21
#define NORMKILN_NEWEST_LLVM 22

#define NORMKILN_QUOTE(text) #text
#define NORMKILN_TEXT(number) NORMKILN_QUOTE(number)

static_assert(HALIDE_VERSION_MAJOR == NORMKILN_HALIDE, "normkiln takes Halide " NORMKILN_TEXT(NORMKILN_HALIDE));
static_assert(LLVM_VERSION_MAJOR >= NORMKILN_OLDEST_LLVM && LLVM_VERSION_MAJOR <= NORMKILN_NEWEST_LLVM,
              "normkiln takes LLVM " NORMKILN_TEXT(NORMKILN_OLDEST_LLVM) " to " NORMKILN_TEXT(NORMKILN_NEWEST_LLVM));

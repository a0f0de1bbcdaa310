#include "runtime/call/machine.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "runtime/call/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace normkiln::internal {
namespace {

// A call can count on half of the last-level cache, since other data lives there too. Servers report the whole
// socket's, of which one core gets to keep about this much.
constexpr int64_t kMostCacheBytes = 20 << 20;

// Checks the features that generators/spec/cpu_target.h compiles for, and that the operating system has enabled them.
Target best_target_of_cpu() {
#ifdef __x86_64__
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Target::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return avx512 ? Target::kAvx512 : Target::kAvx2;
#else
  return Target::kNeon;
#endif
}

const char *setting(const char *name) {
  const char *value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

normkiln_status apply_max_isa(Target &target) {
  const char *cap = setting("NORMKILN_MAX_ISA");
  if (cap == nullptr) return NORMKILN_OK;
  for (const Target named : {Target::kBaseline, Target::kAvx2, Target::kAvx512}) {
    if (strcasecmp(cap, name_of(named)) != 0) continue;
    if (target != Target::kNeon) target = std::min(target, named);
    return NORMKILN_OK;
  }
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "NORMKILN_MAX_ISA is \"%.40s\"; expected baseline, avx2 or avx512",
                       cap);
}

normkiln_status find_cache_bytes(int64_t &bytes) {
  if (const char *text = setting("NORMKILN_CACHE_BYTES")) {
    char *end = nullptr;
    bytes = std::strtoll(text, &end, 10);
    if (*end == '\0' && bytes > 0) return NORMKILN_OK;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "NORMKILN_CACHE_BYTES is \"%.40s\"; expected a positive integer",
                         text);
  }
  const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  bytes = reported > 0 ? std::min(reported / 2, kMostCacheBytes) : kMostCacheBytes;
  return NORMKILN_OK;
}

// No lock, so that a fork cannot leave one held. Threads that race here find the same values.
std::atomic<Target> known_target;
std::atomic<int64_t> known_cache_bytes;

[[gnu::noinline]] normkiln_status look_at_machine(Machine &machine) {
  machine.best_target = best_target_of_cpu();
  NORMKILN_TRY(apply_max_isa(machine.best_target));
  NORMKILN_TRY(find_cache_bytes(machine.cache_bytes));
  known_target.store(machine.best_target, std::memory_order_relaxed);
  known_cache_bytes.store(machine.cache_bytes, std::memory_order_release);
  return NORMKILN_OK;
}

}  // namespace

normkiln_status this_machine(Machine &machine) {
  machine.cache_bytes = known_cache_bytes.load(std::memory_order_acquire);
  machine.best_target = known_target.load(std::memory_order_relaxed);
  return machine.cache_bytes != 0 ? NORMKILN_OK : look_at_machine(machine);
}

}  // namespace normkiln::internal

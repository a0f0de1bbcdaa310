#include "runtime/call/machine.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "runtime/call/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace normkiln::internal {
namespace {

// A call can count on half of the last-level cache, since other data lives there too. Servers report the whole
// socket's, of which one core gets to keep about this much. On AMD's, eight cores share 32 MiB and reach no more.
constexpr int64_t kMostCacheBytes = 20 << 20, kMostCacheBytesOfAmd = 6 << 20;

void ask_cpu(Machine &machine) {
#ifdef __x86_64__
  X86Features has;
  unsigned other = 0, maker = 0, leaf7_more = 0;
  __get_cpuid(0, &other, &maker, &other, &other);
  __get_cpuid_count(7, 1, &leaf7_more, &other, &other, &other);
  machine.vendor = maker == signature_AMD_ebx ? Vendor::kAmd : Vendor::kIntel;
  machine.rounds_bf16 = (leaf7_more & bit_AVX512BF16) != 0;
  __get_cpuid(1, &other, &other, &has.leaf1_ecx, &other);
  __get_cpuid_count(7, 0, &other, &has.leaf7_ebx, &other, &other);
  if ((has.leaf1_ecx & bit_OSXSAVE) != 0) __asm__ volatile("xgetbv" : "=a"(has.xcr0) : "c"(0) : "edx");
  machine.best_target = lowest_target(Architecture::kX86);
  for (const Target target : kTargets) {
    const X86Features &needs = row_of(target).needs;
    const uint32_t lacking =
        (needs.leaf1_ecx & ~has.leaf1_ecx) | (needs.leaf7_ebx & ~has.leaf7_ebx) | (needs.xcr0 & ~has.xcr0);
    if (architecture_of(target) == Architecture::kX86 && lacking == 0) machine.best_target = target;
  }
#else
  machine = {lowest_target(Architecture::kArm), 0};
#endif
}

const char *setting(const char *name) {
  const char *value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

normkiln_status apply_max_isa(Target &target) {
  const char *cap = setting("NORMKILN_MAX_ISA");
  if (cap == nullptr) return NORMKILN_OK;
  std::array<char, 100> names{};
  int used = 0;
  for (const Target named : kTargets) {
    if (architecture_of(named) != Architecture::kX86) continue;
    if (strcasecmp(cap, name_of(named)) == 0) {
      if (architecture_of(target) == Architecture::kX86) target = std::min(target, named);
      return NORMKILN_OK;
    }
    const bool is_last = architecture_of(kTargets[static_cast<int>(named) + 1]) != Architecture::kX86;
    used += std::snprintf(&names[used], names.size() - used, "%s%s",
                          used == 0 ? ""
                          : is_last ? " or "
                                    : ", ",
                          name_of(named));
  }
  return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "NORMKILN_MAX_ISA is \"%.40s\"; expected %s", cap, names.data());
}

normkiln_status find_cache_bytes(Vendor vendor, int64_t &bytes) {
  if (const char *text = setting("NORMKILN_CACHE_BYTES")) {
    char *end = nullptr;
    bytes = std::strtoll(text, &end, 10);
    if (*end == '\0' && bytes > 0) return NORMKILN_OK;
    return NORMKILN_FAIL(NORMKILN_INVALID_ARGUMENT, "NORMKILN_CACHE_BYTES is \"%.40s\"; expected a positive integer",
                         text);
  }
  const int64_t most = vendor == Vendor::kAmd ? kMostCacheBytesOfAmd : kMostCacheBytes;
#ifdef _SC_LEVEL3_CACHE_SIZE
  const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
#else
  const int64_t reported = 0;  // musl cannot tell
#endif
  bytes = reported > 0 ? std::min(reported / 2, most) : most;
  return NORMKILN_OK;
}

// No lock, so that a fork cannot leave one held. Threads that race here find the same values.
std::atomic<Target> known_target;
std::atomic<Vendor> known_vendor;
std::atomic<bool> known_rounding;
std::atomic<int64_t> known_cache_bytes;

[[gnu::cold, gnu::noinline]] normkiln_status look_at_machine(Machine &machine) {
  ask_cpu(machine);
  NORMKILN_TRY(apply_max_isa(machine.best_target));
  NORMKILN_TRY(find_cache_bytes(machine.vendor, machine.cache_bytes));
  known_target.store(machine.best_target, std::memory_order_relaxed);
  known_vendor.store(machine.vendor, std::memory_order_relaxed);
  known_rounding.store(machine.rounds_bf16, std::memory_order_relaxed);
  known_cache_bytes.store(machine.cache_bytes, std::memory_order_release);
  return NORMKILN_OK;
}

}  // namespace

normkiln_status this_machine(Machine &machine) {
  machine.cache_bytes = known_cache_bytes.load(std::memory_order_acquire);
  machine.best_target = known_target.load(std::memory_order_relaxed);
  machine.vendor = known_vendor.load(std::memory_order_relaxed);
  machine.rounds_bf16 = known_rounding.load(std::memory_order_relaxed);
  return machine.cache_bytes != 0 ? NORMKILN_OK : look_at_machine(machine);
}

}  // namespace normkiln::internal

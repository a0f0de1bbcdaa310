// Threads, scratch memory and memory traffic.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include "tests/support/fixtures.h"

namespace {
std::atomic<int> allocations;
std::atomic<bool> allocations_fail;
}  // namespace

// The linker sends the library's calls of malloc here.
// NOLINTBEGIN(clang-diagnostic-reserved-*)
extern "C" void *__real_malloc(size_t bytes);
extern "C" void *__wrap_malloc(size_t bytes) {
  allocations++;
  return allocations_fail ? nullptr : __real_malloc(bytes);
}
// NOLINTEND(clang-diagnostic-reserved-*)

namespace normkiln::tests {
namespace {

SUITE_ON_EVERY_TARGET(Resources);

size_t workspace_size(const Problem &problem, const normkiln_context *context) {
  const normkiln_forward_args f = problem.forward_args();
  const normkiln_backward_args b = problem.backward_args();
  size_t forward = 0, backward = 0;
  expect_ok(normkiln_forward_workspace_size(&f, context, &forward));
  expect_ok(normkiln_backward_workspace_size(&b, context, &backward));
  return std::max(forward, backward);
}

TEST_P(Resources, TwoThreadsShareAFewWideRows) {
  for (const normkiln_dtype dtype : kDtypes) {
    for (const auto &[rows, width] : {std::pair{17, 8001}, {32, 4096}, {100, 1400}}) {
      const Problem alone(dtype, rows, width), shared(dtype, rows, width);
      both(alone);
      EXPECT_TRUE(keeps_promises(alone));
      int most_tasks = 0;
      const normkiln_context context = with_threads(2, most_tasks);
      run(shared, Pass::kForward, dispatch());
      run(shared, Pass::kBackward, dispatch(), &context);
      EXPECT_EQ(most_tasks, 2);
      EXPECT_TRUE(shared.same_outputs(alone)) << describe(shared);
    }
  }
}

TEST_P(Resources, TheNumberOfThreadsChangesNoBit) {
  for (const auto &[rows, width] : {std::pair{4099, 257}, {70, 40001}}) {
    for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
      const Problem alone(dtype, rows, width);
      both(alone);
      EXPECT_TRUE(keeps_promises(alone));
      for (const int threads : {2, 3, 8}) {
        Problem shared(dtype, rows, width);
        int most_tasks = 0;
        const normkiln_context context = with_threads(threads, most_tasks);
        both(shared, &context);
        EXPECT_EQ(most_tasks, threads);
        EXPECT_TRUE(shared.same_outputs(alone)) << describe(shared) << " on " << threads;

        shared.mean = Array();  // now each thread needs scratch of its own
        run(shared, Pass::kBackward, dispatch(), &context);
        EXPECT_TRUE(shared.dx.same_bits(alone.dx) && shared.dweight.same_bits(alone.dweight));
      }
    }
  }
}

TEST_P(Resources, TheNumberOfThreadsChangesNoBitOfTheOtherForms) {
  int most_tasks = 0;
  const normkiln_context context = with_threads(3, most_tasks);
  for (const Variant &variant : {Variant{NORMKILN_RMS_NORM, true}, Variant{NORMKILN_LAYER_NORM, false, 196}}) {
    const Problem alone = problem_of(variant, NORMKILN_BF16, 2156, 96),
                  shared = problem_of(variant, NORMKILN_BF16, 2156, 96);
    both(alone);
    both(shared, &context);
    EXPECT_TRUE(shared.same_outputs(alone)) << describe(shared);
  }
  EXPECT_EQ(most_tasks, 3);
}

TEST_P(Resources, SmallCallsNeverUseThreads) {
  int most_tasks = 0;
  const normkiln_context context = with_threads(8, most_tasks);
  for (const auto &[rows, width] : {std::pair{1, 500000}, {16, 4096}, {3000, 32}})
    both(Problem(NORMKILN_F32, rows, width), &context);
  EXPECT_EQ(most_tasks, 0);
}

TEST_P(Resources, AWorkspaceOfAnyAlignmentAndContentReplacesAllocation) {
  for (const normkiln_dtype dtype : kDtypes) {
    for (const int threads : {1, 3}) {
      Problem plain(dtype, 100, 3001, dtype);
      plain.weight = Array();
      plain.rstd = Array();
      const int before = allocations;
      both(plain);
      ASSERT_GT(allocations, before);
      for (const size_t shift : {1, 62}) {
        Problem problem(dtype, 100, 3001, dtype);
        problem.weight = Array();
        problem.rstd = Array();
        int most_tasks = 0;
        normkiln_context context = with_threads(threads, most_tasks);
        context.workspace_size = workspace_size(problem, &context);
        std::vector workspace(context.workspace_size + shift, std::byte{0xff});
        context.workspace = &workspace[shift];
        allocations = 0;
        both(problem, &context);
        EXPECT_EQ(allocations, 0);
        EXPECT_TRUE(problem.same_outputs(plain));
      }
    }
  }
}

TEST(Scratch, DoesNotGrowWithTheRows) {
  int most_tasks = 0;
  for (const int threads : {1, 16}) {
    const normkiln_context context = with_threads(threads, most_tasks);
    for (const int64_t width : {8, 4096, 2097152}) {
      Problem problem(NORMKILN_BF16, 1, 1);  // only the shapes are read
      problem.mean = Array();
      problem.shape = {10'000'000, width};
      const size_t size = workspace_size(problem, &context);
      problem.shape[0] *= 1000;
      EXPECT_EQ(workspace_size(problem, &context), size);
      EXPECT_LE(size, (24 * width) + (threads * ((12 * width) + (400 << 10))));
    }
  }
}

TEST(Scratch, RunningOutOfMemoryIsAnErrorThatWritesNothing) {
  Problem problem(NORMKILN_BF16, 2, 100000);
  set_statistics(problem);
  const normkiln_backward_args args = problem.backward_args();
  allocations_fail = true;
  const normkiln_status status = normkiln_backward(&args, nullptr);
  allocations_fail = false;
  EXPECT_EQ(status, NORMKILN_OUT_OF_MEMORY);
  EXPECT_THAT(values_of(problem.dx), testing::Each(testing::IsNan()));
}

bool matches_when_repeated(const Problem &expected) {
  for (int i = 0; i < 20; i++) {
    const Problem problem(expected.x.dtype(), expected.rows(), expected.width());
    const normkiln_forward_args f = problem.forward_args();
    const normkiln_backward_args b = problem.backward_args();
    if (normkiln_forward(&f, nullptr) != NORMKILN_OK || normkiln_backward(&b, nullptr) != NORMKILN_OK) return false;
    if (!problem.same_outputs(expected)) return false;
  }
  return true;
}

#ifndef __SANITIZE_ADDRESS__
// The stack is painted, and what a call leaves of the paint is measured.
size_t stack_taken_by(const std::function<void()> &call) {
  const Array stack(NORMKILN_F32, 1 << 16, Placement::kStartsAtGuard);  // every bit starts as 1
  const std::span<std::byte> bytes = stack.bytes();
  struct Work {
    const std::function<void()> &call;
    const std::byte *top;
  } work = {call, nullptr};
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, bytes.data(), bytes.size());
  const auto start = [](void *own) -> void * {
    static_cast<Work *>(own)->top = static_cast<const std::byte *>(__builtin_frame_address(0));
    static_cast<Work *>(own)->call();
    return nullptr;
  };
  EXPECT_EQ(pthread_create(&thread, &attributes, start, &work), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  return work.top - &bytes[std::strspn(reinterpret_cast<const char *>(bytes.data()), "\xff")];
}

TEST_P(Resources, ACallTakesUnder96KiBOfStack) {
  Variant broadcast = {.op = op_named("adaptive_layer_norm"), .leading = {2, 64}};
  broadcast.leading_of["scale"] = {2, 1};
  const Variant gated = {op_named("gated_rms_norm_mamba")};
  size_t most = 0;
  for (const Variant &variant : {Variant(), Variant{NORMKILN_RMS_NORM, true}, Variant{NORMKILN_LAYER_NORM, true, 64},
                                 Variant{NORMKILN_LAYER_NORM, false, 64}, broadcast, gated}) {
    for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
      const Problem problem(dtype, 128, 300, {}, Placement::kOneElementIn, variant);
      Dispatch streams = library_dispatch(variant.op);
      streams.machine.best_target = GetParam();
      for (const int64_t cache_bytes : {1, 1 << 30}) {
        streams.machine.cache_bytes = cache_bytes;
        for (const Pass pass : kPasses) most = std::max(most, stack_taken_by([&] { run(problem, pass, streams); }));
      }
    }
  }
  EXPECT_THAT(most, testing::AllOf(testing::Gt(16 << 10), testing::Lt(96 << 10)));
  RecordProperty("bytes", static_cast<int>(most));
}
#endif

TEST(Concurrency, ManyThreadsCallAtOnceAndKeepTheirOwnErrors) {
  const Problem expected(NORMKILN_BF16, 70, 333);
  run_both(expected, library_dispatch());
  std::vector<std::jthread> threads;
  for (int i = 1; i <= 8; i++) {
    threads.emplace_back([&expected, i] {
      normkiln_forward_args bad = expected.forward_args();
      bad.x.rank = -i;
      EXPECT_EQ(normkiln_forward(&bad, nullptr), NORMKILN_INVALID_ARGUMENT);
      EXPECT_TRUE(matches_when_repeated(expected));
      EXPECT_THAT(normkiln_last_error(), testing::HasSubstr("rank " + std::to_string(-i)));
    });
  }
}

TEST(Concurrency, AForkedChildCanCall) {
  const Problem expected(NORMKILN_F32, 300, 500);
  int most_tasks = 0;
  const normkiln_context context = with_threads(2, most_tasks);
  run_both(expected, library_dispatch(), &context);
  const pid_t child = fork();
  if (child == 0) _exit(matches_when_repeated(expected) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// Stands in for a cache: only the pages that were touched last are readable, and each fault counts as a read of memory.
class SmallCache {
 public:
  static constexpr size_t kPage = 64 << 10;

  template <typename Work>
  static size_t pages_read(const Problem &problem, Work work) {
    struct sigaction action{}, old{};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t *info, void *) { admit(static_cast<std::byte *>(info->si_addr)); };
    watched = {problem.x.bytes(), problem.dy.bytes()};
    resident = {};
    faults = 0;
    sigaction(SIGSEGV, &action, &old);
    for (const std::span<std::byte> tensor : watched) mprotect(tensor.data(), tensor.size(), PROT_NONE);
    work();
    for (const std::span<std::byte> tensor : watched) mprotect(tensor.data(), tensor.size(), PROT_READ | PROT_WRITE);
    sigaction(SIGSEGV, &old, nullptr);
    return faults;
  }

 private:
  static void admit(const std::byte *address) {
    for (const std::span<std::byte> tensor : watched) {
      if (address < tensor.data() || address >= tensor.data() + tensor.size()) continue;
      std::byte *&page = resident[faults++ % resident.size()];
      if (page != nullptr) mprotect(page, kPage, PROT_NONE);
      page = tensor.data() + ((address - tensor.data()) / kPage * kPage);
      mprotect(page, kPage, PROT_READ);
      return;
    }
    std::abort();
  }

  static inline std::array<std::span<std::byte>, 2> watched;
  static inline std::array<std::byte *, 4> resident;
  static inline std::atomic<size_t> faults;
};

TEST_P(Resources, TheBackwardReadsXAndDyFromMemoryOnce) {
  Problem problem(NORMKILN_F32, 512, 1024, {}, Placement::kStartsAtGuard);
  forward(problem);
  const size_t pages = 2 * problem.x.bytes().size() / SmallCache::kPage;
  EXPECT_EQ(SmallCache::pages_read(problem, [&] { backward(problem); }), pages);
  problem.mean = Array();
  problem.rstd = Array();
  EXPECT_EQ(SmallCache::pages_read(problem, [&] { backward(problem); }), pages);
}

}  // namespace
}  // namespace normkiln::tests

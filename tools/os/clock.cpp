#include "tools/os/clock.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <optional>
#include <utility>

namespace normkiln::os {
namespace {

std::atomic<int> interrupt_count = 0;
std::atomic<double> interrupt_time = INFINITY;
static_assert(std::atomic<double>::is_always_lock_free);
int interrupts_passed_over = 0;

std::optional<double> deadline_of_work;

// No std::exception, so that nothing on the way takes it for a failure.
struct Stopped {};

void note_interrupt(int /*number*/) {
  if (interrupt_count++ == 0) interrupt_time = now();
}

}  // namespace

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void count_interrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto before = std::signal(number, note_interrupt);
    if (number == SIGHUP && before == SIG_IGN) std::signal(number, SIG_IGN);  // under nohup
  }
}

int interrupts() { return interrupt_count; }
double first_interrupt() { return interrupt_time; }

bool go_on_after_interrupt() { return interrupts() == 1 && std::exchange(interrupts_passed_over, 1) == 0; }

bool must_stop(double deadline) { return interrupts() > interrupts_passed_over || now() >= deadline; }

bool run_until(double deadline, const std::function<void()> &work) {
  struct Scope {
    std::optional<double> outer;
    ~Scope() { deadline_of_work = outer; }
  } const scope = {std::exchange(deadline_of_work, deadline)};
  try {
    work();
    return true;
  } catch (const Stopped &) {
    return false;
  }
}

void may_stop() {
  if (deadline_of_work && must_stop(*deadline_of_work)) throw Stopped();  // NOLINT(bugprone-std-exception-baseclass)
}

}  // namespace normkiln::os

#include "tools/os/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>
#include <utility>

#include "tools/os/files.h"

namespace normkiln::os {
namespace {

constexpr size_t kMostOutput = 1 << 20;
constexpr int kPollMilliseconds = 50;
constexpr double kLongestTurn = 0.25;

volatile std::sig_atomic_t interrupt_count = 0;

[[noreturn]] void be_child(const std::function<std::string(int output)> &work, int output) {
  setpgid(0, 0);  // so that the terminal's Ctrl-C does not look like a crash, and so that its own children can be ended
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  try {
    _exit(write_all(output, work(output)) ? 0 : 1);
  } catch (const std::exception &error) {
    write_all(output, error.what());
  }
  _exit(1);
}

// Reads until the child is gone, or else says why it has to go.
std::optional<Ending> watch(int input, std::string &text, double limit, double deadline) {
  double watched = 0, last = now();
  for (const int known = interrupts(); interrupts() == known && now() < deadline;) {
    // A longer turn means that this process was stopped, as by Ctrl-Z, which is not the child's fault.
    const double before = std::exchange(last, now());
    watched += std::min(last - before, kLongestTurn);
    if (watched > limit) {
      return Ending{Ending::Kind::kFailed, "ran for over " + std::to_string(static_cast<int>(limit)) + " s"};
    }
    if (pollfd ready = {input, POLLIN, 0}; poll(&ready, 1, kPollMilliseconds) <= 0) continue;
    std::array<char, 4096> buffer{};
    const ssize_t count = read(input, buffer.data(), buffer.size());
    if (count == 0) return std::nullopt;
    if (count > 0 && text.size() < kMostOutput) text.append(buffer.data(), count);
  }
  return Ending{Ending::Kind::kStopped, ""};
}

Ending supervise(const std::function<std::string(int output)> &work, double limit, double deadline) {
  std::array<int, 2> ends{};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child == 0) be_child(work, ends[1]);
  setpgid(child, child);
  close(ends[1]);
  std::string text;
  const std::optional<Ending> cut = watch(ends[0], text, limit, deadline);
  close(ends[0]);
  if (cut) kill(-child, SIGKILL);
  int status = 0;
  waitpid(child, &status, 0);
  if (cut) return *cut;
  if (WIFSIGNALED(status)) return {Ending::Kind::kFailed, std::string("crashed: ") + strsignal(WTERMSIG(status))};
  text.erase(text.find_last_not_of('\n') + 1);
  return {status == 0 ? Ending::Kind::kDone : Ending::Kind::kFailed, text};
}

}  // namespace

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void count_interrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto before = std::signal(number, [](int) { interrupt_count = interrupt_count + 1; });
    if (number == SIGHUP && before == SIG_IGN) std::signal(number, SIG_IGN);  // under nohup
  }
}

int interrupts() { return interrupt_count; }

Ending run_in_child(const std::function<std::string()> &work, double limit, double deadline) {
  return supervise([&](int) { return work(); }, limit, deadline);
}

Ending run_program(std::vector<std::string> words, double limit, double deadline) {
  const auto start = [&](int output) -> std::string {
    std::vector<char *> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string &word) { return word.data(); });
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execvp(arguments[0], arguments.data());
    fail_on(words[0], "cannot be started");
  };
  return supervise(start, limit, deadline);
}

}  // namespace normkiln::os

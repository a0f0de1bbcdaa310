#include "tools/os/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstring>
#include <map>
#include <utility>

#include "tools/os/files.h"

namespace normkiln::os {
namespace {

constexpr size_t kMostOutput = 1 << 20;
constexpr double kPollSeconds = 0.05, kLongestTurn = 0.25;

// The child's status says whether the work succeeded.
pid_t start_child(const std::function<bool()> &work) {
  const pid_t parent = getpid(), child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    _exit(getppid() == parent && work() ? 0 : 1);
  } catch (...) {
    _exit(1);
  }
}

bool run_and_report(const std::function<std::string(int output)> &work, int output) {
  setpgid(0, 0);  // so that the terminal's Ctrl-C does not look like a crash, and so that its own children can be ended
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  try {
    return write_all(output, work(output));
  } catch (const std::exception &error) {
    write_all(output, error.what());
    return false;
  }
}

Ending stopped() { return {Ending::Kind::kStopped, interrupts() > 0 ? "interrupted" : ""}; }

// Reads until the child is gone, or else says why it has to go.
std::optional<Ending> watch(int input, std::string &text, double limit, double deadline) {
  double watched = 0, last = now();
  while (!must_stop(deadline)) {
    // A longer turn means that this process was stopped, as by Ctrl-Z, which is not the child's fault.
    const double before = std::exchange(last, now());
    watched += std::min(last - before, kLongestTurn);
    if (watched > limit) {
      return Ending{Ending::Kind::kFailed, "ran for over " + std::to_string(static_cast<int>(limit)) + " s"};
    }
    const auto milliseconds = static_cast<int>(std::ceil(1e3 * std::clamp(deadline - last, 0.0, kPollSeconds)));
    if (pollfd ready = {input, POLLIN, 0}; poll(&ready, 1, milliseconds) <= 0) continue;
    std::array<char, 4096> buffer{};
    const ssize_t count = read(input, buffer.data(), buffer.size());
    if (count == 0) return std::nullopt;
    if (count > 0 && text.size() < kMostOutput) text.append(buffer.data(), count);
  }
  return stopped();
}

Ending supervise(const std::function<std::string(int output)> &work, double limit, double deadline) {
  if (must_stop(deadline)) return stopped();
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // so that the child's own children can be waited for
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  const pid_t child = start_child([&] { return run_and_report(work, ends[1]); });
  setpgid(child, child);
  close(ends[1]);
  std::string text;
  const std::optional<Ending> cut = watch(ends[0], text, limit, deadline);
  close(ends[0]);
  if (cut) kill(-child, SIGKILL);
  int status = 0;
  waitpid(child, &status, 0);
  for (int other = 0; kill(-child, SIGKILL) == 0 && waitpid(-child, &other, 0) > 0;) continue;
  if (cut) return *cut;
  if (WIFSIGNALED(status)) return {Ending::Kind::kFailed, std::string("crashed: ") + strsignal(WTERMSIG(status))};
  text.erase(text.find_last_not_of('\n') + 1);
  return {status == 0 ? Ending::Kind::kDone : Ending::Kind::kFailed, text};
}

}  // namespace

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

std::optional<Failure> run_in_children(size_t count, size_t at_once, const std::function<bool(size_t index)> &work,
                                       const std::function<void(size_t done)> &progress) {
  std::map<pid_t, size_t> running;
  std::optional<Failure> failure;
  size_t next = 0, done = 0;
  progress(done);
  while (!running.empty() || (next < count && !failure)) {
    if (next < count && !failure && running.size() < at_once) {
      const size_t index = next++;
      running[start_child([&] { return work(index); })] = index;
      continue;
    }
    int status = 0;
    const pid_t child = wait(&status);
    if (child < 0) throw std::system_error(errno, std::generic_category(), "lost a child process");
    const auto finished = running.extract(child);
    if (finished.empty() || failure) continue;
    if (status == 0) {
      progress(++done);
    } else {
      failure = {finished.mapped(), WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : ""};
    }
  }
  return failure;
}

}  // namespace normkiln::os

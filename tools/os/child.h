// Runs what may crash or hang in a child process, and watches the clock and Ctrl-C meanwhile.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace normkiln::os {

// Seconds on a steady clock.
double now();

// From here on SIGINT, SIGTERM and SIGHUP are counted, and each stops the child that is running.
void count_interrupts();
int interrupts();

struct Ending {
  enum class Kind {
    kDone,
    kFailed,
    kStopped  // by the deadline or an interrupt, which says nothing about the child
  };
  Kind kind;
  std::string text;  // what it returned, or why it failed
};

// A child fails if it throws, crashes or runs for over `limit` seconds. It dies with this process, which must have one
// thread.
Ending run_in_child(const std::function<std::string()> &work, double limit, double deadline);

// The first word is a path, or a name to look for in PATH. No shell sees the words.
Ending run_program(std::vector<std::string> words, double limit, double deadline);

}  // namespace normkiln::os

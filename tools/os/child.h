// Runs work in child processes. A child dies with this process, which must have one thread.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/os/clock.h"

namespace normkiln::os {

struct Ending {
  enum class Kind {
    kDone,
    kFailed,
    kStopped  // by the deadline or an interrupt, which says nothing about the child
  };
  Kind kind;
  std::string text;  // what it returned, or why it failed
};

// A child fails if it throws, crashes or runs for over `limit` seconds. Whatever it has started ends with it.
Ending run_in_child(const std::function<std::string()> &work, double limit, double deadline);

// The first word is a path, or a name to look for in PATH. No shell sees the words.
Ending run_program(std::vector<std::string> words, double limit, double deadline);

struct Failure {
  size_t index;
  std::string signal;  // that ended it, if one did
};

// Gives each index below `count` a child, and starts no more once one has failed, by returning false or by a crash.
// `progress` is told how many have succeeded, from 0 on.
std::optional<Failure> run_in_children(size_t count, size_t at_once, const std::function<bool(size_t index)> &work,
                                       const std::function<void(size_t done)> &progress);

}  // namespace normkiln::os

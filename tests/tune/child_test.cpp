// The processes that the tuner starts, and how they end.
#include "tools/os/child.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <csignal>

#include "tools/os/clock.h"

namespace normkiln::tune {
namespace {

using namespace os;

TEST(Child, ADeadlineIsNoFailureAndWordsMeetNoShell) {
  EXPECT_EQ(run_program({"sleep", "1000"}, INFINITY, now() + 0.1).kind, Ending::Kind::kStopped);
  EXPECT_EQ(run_program({"sleep", "1000"}, 0.1, INFINITY).kind, Ending::Kind::kFailed);
  EXPECT_EQ(run_program({"echo", "$(a) 'b"}, INFINITY, INFINITY).text, "$(a) 'b");
}

TEST(Child, AnInterruptBetweenTwoChildrenStopsTheSecond) {
  const auto tuner = [] {
    count_interrupts();
    std::raise(SIGTERM);
    return run_program({"sleep", "1000"}, 5, INFINITY).text;
  };
  EXPECT_EQ(run_in_child(tuner, INFINITY, INFINITY).text, "interrupted");
}

TEST(Child, TheTimeForWhichTheTunerWasStoppedIsNoHang) {
  const auto stops_its_parent = [] {
    kill(getppid(), SIGSTOP);
    usleep(1'200'000);
    kill(getppid(), SIGCONT);
    return std::string("done");
  };
  const auto tuner = [&] { return run_in_child(stops_its_parent, 1, INFINITY).text; };
  EXPECT_EQ(run_in_child(tuner, INFINITY, INFINITY).text, "done");
}

TEST(Child, WhatItHasStartedIsGoneWhenItEnds) {
  const Ending ending = run_program({"sh", "-c", "sleep 9 >/dev/null 2>&1 & echo $!"}, INFINITY, INFINITY);
  EXPECT_EQ(kill(std::stoi(ending.text), 0), -1);
}

// One that lived on would hold the pipe open until the limit.
TEST(Child, TheCompilersChildrenDieWithIt) {
  const auto kills_its_parent = [](size_t) { return kill(getppid(), SIGKILL) == 0 && pause() == 0; };
  const auto compiler = [&] { return run_in_children(1, 1, kills_its_parent, [](size_t) {}) ? "failed" : "done"; };
  EXPECT_EQ(run_in_child(compiler, 9, INFINITY).text, "crashed: Killed");
}

}  // namespace
}  // namespace normkiln::tune

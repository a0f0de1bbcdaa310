// The two things that end a piece of work early: a deadline and an interrupt.
#pragma once

#include <functional>

namespace normkiln::os {

// Seconds on a steady clock.
double now();

// From here on SIGINT, SIGTERM and SIGHUP are counted, and end nothing by themselves.
void count_interrupts();
int interrupts();
double first_interrupt();  // its time; infinite if there was none

// Lets work go on until the second interrupt. True once, after the first.
bool go_on_after_interrupt();

// Whether the deadline has passed, or an interrupt stands.
bool must_stop(double deadline);

// Runs work in this process. False if it had to stop, which it can do wherever it calls may_stop().
bool run_until(double deadline, const std::function<void()> &work);
void may_stop();

}  // namespace normkiln::os

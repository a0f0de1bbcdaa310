// Lets the C++ headers of a glibc system stand on musl's C headers: they ask glibc's version, and name its types and a
// function that the runtime does not call.
#pragma once

// NOLINTBEGIN(clang-diagnostic-reserved-*, readability-identifier-naming)
#define __GLIBC_PREREQ(major, minor) 0
#define __locale_t locale_t
#define pthread_cond_clockwait(...) 0
// NOLINTEND(clang-diagnostic-reserved-*, readability-identifier-naming)

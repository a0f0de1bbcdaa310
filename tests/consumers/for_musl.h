// Lets the C++ headers of a glibc system stand on musl's C headers: they ask glibc's version, and name its types.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __GLIBC_PREREQ(major, minor) 0
#define __locale_t locale_t
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

// The text behind normkiln_last_error(). Nothing here allocates.
#pragma once

#include <array>
#include <cstdint>

#include "normkiln/normkiln.h"

// Returns from the calling function unless the status is NORMKILN_OK.
#define NORMKILN_TRY(status)                                                         \
  do {                                                                               \
    if (const normkiln_status failed = (status); failed != NORMKILN_OK) [[unlikely]] \
      return failed;                                                                 \
  } while (false)

// Records this thread's error, and gives its status. As a macro, it lets the compiler see that the status is not OK.
#define NORMKILN_FAIL(status, ...) (normkiln::internal::record_error(__VA_ARGS__), (status))

namespace normkiln::internal {

[[gnu::cold, gnu::noinline, gnu::format(printf, 1, 2)]] void record_error(const char *format, ...);

// Puts the op in front of this thread's error.
[[gnu::cold, gnu::noinline]] void name_error_after(const char *op);

// This thread's last error in this copy of the runtime. Unlike normkiln_error(), it never takes the loader's lock.
const char *own_error();

// A shape as "(4, 8)".
class ShapeText {
 public:
  [[gnu::cold, gnu::noinline]] ShapeText(const int64_t *shape, int rank);
  const char *c_str() const { return text_.data(); }

 private:
  std::array<char, 160> text_;
};

}  // namespace normkiln::internal

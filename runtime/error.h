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

namespace normkiln::internal {

// Records this thread's error, and returns its status.
[[gnu::cold, gnu::noinline, gnu::format(printf, 2, 3)]] normkiln_status fail(normkiln_status status, const char *format,
                                                                             ...);

// A shape as "(4, 8)".
class ShapeText {
 public:
  [[gnu::cold, gnu::noinline]] ShapeText(const int64_t *shape, int rank);
  const char *c_str() const { return text_.data(); }

 private:
  std::array<char, 160> text_;
};

}  // namespace normkiln::internal

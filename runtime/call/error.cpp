#include "runtime/call/error.h"

#include <cinttypes>
#include <cstdarg>
#include <cstdio>

#include "runtime/abi/kernel.h"

namespace normkiln::internal {
namespace {

thread_local std::array<char, 640> last_error;

}  // namespace

void record_error(const char *format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(last_error.data(), last_error.size(), format, values);
  va_end(values);
}

void name_error_after(const char *op) {
  const auto message = last_error;
  record_error("%s: %s", op, message.data());
}

ShapeText::ShapeText(const int64_t *shape, int rank) : text_{'('} {
  constexpr size_t kReserve = 32;  // for one more size, and the ending
  size_t used = 1;
  int shown = 0;
  for (; shown < rank && used + kReserve < text_.size(); shown++) {
    used += std::snprintf(&text_[used], text_.size() - used, "%s%" PRId64, shown == 0 ? "" : ", ", shape[shown]);
  }
  std::snprintf(&text_[used], text_.size() - used, "%s", shown < rank ? ", ...)" : ")");
}

}  // namespace normkiln::internal

[[gnu::used]] const char *normkiln_error() { return normkiln::internal::last_error.data(); }

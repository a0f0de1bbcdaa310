#include "runtime/call/error.h"

#include <link.h>

#include <atomic>
#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "runtime/abi/kernel.h"

// A process may hold several copies of this runtime: one in each library, and one in the program. Any copy's
// normkiln_last_error() has to describe a call of any other. No symbol can join them, since a program exports none to
// what it loads with dlopen. So they find each other's errors among the loader's thread-local data, by a mark.
namespace normkiln::internal {
namespace {

// Other versions read it too, so another layout needs another mark.
constexpr uint64_t kErrorMark = 0x9c3f'51e8'a74d'026b;
struct ThreadError {
  uint64_t mark;
  std::atomic<bool> *has_company;
  int64_t nanoseconds;
  std::array<char, 640> text;
};

// A copy that is alone never takes the loader's lock, which a forked child can inherit locked.
constinit std::atomic<bool> has_company = false;
[[gnu::used]] constinit thread_local ThreadError last_error = {kErrorMark, &has_company, 0, {}};

// Visits each copy's error: either this thread's, where the loader has made it, or what every thread starts with.
template <bool kOfThisThread, typename Visit>
void for_each_error(Visit visit) {
  const auto search = [](dl_phdr_info *object, size_t /*size*/, void *closure) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
      const auto &segment = object->dlpi_phdr[i];
      const uintptr_t start =
          kOfThisThread ? reinterpret_cast<uintptr_t>(object->dlpi_tls_data) : object->dlpi_addr + segment.p_vaddr;
      if (segment.p_type != PT_TLS || segment.p_align < alignof(ThreadError) || start == 0) continue;
      for (size_t at = 0; at + sizeof(ThreadError) <= segment.p_filesz; at += alignof(ThreadError)) {
        const auto *found = reinterpret_cast<const ThreadError *>(start + at);  // NOLINT(performance-no-int-to-ptr)
        if (read_field<uint64_t>(found, 0) == kErrorMark) (*static_cast<Visit *>(closure))(*found, object->dlpi_addr);
      }
    }
    return 0;
  };
  dl_iterate_phdr(search, &visit);
}

[[gnu::constructor]] void look_for_company() {
  for_each_error<false>([](const ThreadError &other, uintptr_t base) {
    // A library that another thread has yet to relocate will find this one later.
    if (other.has_company == &has_company || reinterpret_cast<uintptr_t>(other.has_company) < base) return;
    *other.has_company = has_company = true;
  });
}

}  // namespace

void record_error(const char *format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(last_error.text.data(), last_error.text.size(), format, values);
  va_end(values);
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  last_error.nanoseconds = (int64_t{now.tv_sec} * 1'000'000'000) + now.tv_nsec;
}

void name_error_after(const char *op) {
  const auto message = last_error.text;
  record_error("%s: %s", op, message.data());
}

const char *own_error() { return last_error.text.data(); }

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

[[gnu::used]] const char *normkiln_error() {
  using namespace normkiln::internal;
  ThreadError &own = last_error;
  if (!has_company) return own.text.data();
  // A copy of the text outlasts the other library.
  for_each_error<true>([&own](const ThreadError &other, uintptr_t /*base*/) {
    if (other.nanoseconds <= own.nanoseconds) return;
    own.nanoseconds = other.nanoseconds;
    own.text = other.text;
  });
  return own.text.data();
}

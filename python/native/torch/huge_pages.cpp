#include "python/native/torch/huge_pages.h"

#include <sys/mman.h>

#include <cstdlib>
#include <fstream>
#include <memory>
#include <string>

#include "python/native/torch/tensor.h"
#include "runtime/abi/signature.h"

namespace normkiln::python {
namespace {

constexpr size_t kHugePage = 2 << 20;

// Only then does a request change anything, and only then is the opposite advice the same as none.
bool come_only_on_request() {
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return modes.find("[madvise]") != std::string::npos;
}

bool has_page(void *address) {
  unsigned char flags = 0;
  return mincore(address, 1, &flags) != 0 || (flags & 1) != 0;
}

}  // namespace

void HugePages::request(const normkiln_input &tensor) {
  size_t bytes = product(sizes_of(tensor)) * internal::size_of(tensor.dtype);
  if (bytes < 2 * kHugePage) return;
  static const bool kComeOnlyOnRequest = come_only_on_request();
  const char *setting = std::getenv("NORMKILN_HUGE_PAGES");
  if (!kComeOnlyOnRequest || (setting != nullptr && std::string_view(setting) == "0")) return;
  void *start = const_cast<void *>(tensor.data);
  std::align(kHugePage, kHugePage, start, bytes);
  const std::span pages(static_cast<std::byte *>(start), bytes / kHugePage * kHugePage);
  if (has_page(pages.last(kHugePage).data())) return;
  requested_.push_back(pages);
  madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
}

HugePages::~HugePages() {
  for (const std::span<std::byte> pages : requested_) madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
}

}  // namespace normkiln::python

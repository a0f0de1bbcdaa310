// A large result is often fresh memory, and faulting that in by small pages takes several times as long as the kernel.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "normkiln/normkiln.h"

namespace normkiln::python {

// Asks Linux for huge pages while it lives. The memory is the allocator's, and may go to others afterwards.
class HugePages {
 public:
  HugePages() = default;
  HugePages(const HugePages &) = delete;
  HugePages &operator=(const HugePages &) = delete;
  ~HugePages();

  // For a tensor without gaps that is about to be written. A small one, or one that has its pages, is left alone.
  void request(const normkiln_input &tensor);

 private:
  std::vector<std::span<std::byte>> requested_;
};

}  // namespace normkiln::python

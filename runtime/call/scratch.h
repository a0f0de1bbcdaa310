// A call's scratch memory is planned before it exists, so that one plan gives both its size and its parts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>

namespace normkiln::internal {

constexpr size_t kScratchAlignment = 64, kScratchOnStack = 17 << 10;  // a row of 4096 floats

// A workspace has any alignment.
inline size_t workspace_for(size_t scratch_bytes) {
  return scratch_bytes == 0 ? 0 : scratch_bytes + kScratchAlignment - 1;
}

inline std::byte *aligned(void *memory) {
  return static_cast<std::byte *>(memory) + (-reinterpret_cast<uintptr_t>(memory) & (kScratchAlignment - 1));
}

// Aligned memory, from the stack if that is enough.
class Scratch {
 public:
  Scratch(std::span<std::byte> on_stack, size_t bytes)
      : allocated_(bytes > on_stack.size() ? std::malloc(workspace_for(bytes)) : nullptr),
        start_(bytes > on_stack.size() ? aligned(allocated_) : on_stack.data()) {}
  Scratch(const Scratch &) = delete;
  Scratch &operator=(const Scratch &) = delete;
  ~Scratch() {
    if (allocated_ != nullptr) std::free(allocated_);
  }

  std::byte *start() const { return start_; }  // null if there is no memory

 private:
  void *allocated_;
  std::byte *start_;
};

class ScratchLayout {
 public:
  // The offset of a new part. The gap keeps parts of 4096 bytes from sharing their low address bits, which would make
  // the CPU hold a load from one until a store to the other is done.
  size_t add(int64_t bytes) {
    constexpr size_t kGap = 4 * kScratchAlignment;
    const size_t offset = size_;
    if (bytes > 0) size_ += ((bytes + kScratchAlignment - 1) & ~(kScratchAlignment - 1)) + kGap;
    return offset;
  }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

}  // namespace normkiln::internal

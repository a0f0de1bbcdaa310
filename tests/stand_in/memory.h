// Memory that remembers who last read and wrote each part of it.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tests/stand_in/stand_in.h"

namespace stand_in {

enum class Space { global, shared, param };
enum class Access { read, read_nc, write };

// An epoch ends at each barrier and with each block, and its number is never used again.
struct Epochs {
  uint32_t launch_start = 0, block_start = 0, now = 0;
};

// One global allocation, shared variable or kernel parameter. Every byte starts as 0xff.
class Allocation {
 public:
  Allocation(Space space, uint64_t address, uint64_t size);
  Allocation(const Allocation &) = delete;
  Allocation &operator=(const Allocation &) = delete;
  ~Allocation();

  bool holds(uint64_t address, uint64_t bytes) const {
    return address - address_ <= size_ && bytes <= size_ - (address - address_);
  }
  uint64_t size() const { return size_; }

  void read(uint64_t address, void *to, uint64_t bytes) const { invert(to, bytes_ + (address - address_), bytes); }
  void write(uint64_t address, const void *from, uint64_t bytes) { invert(bytes_ + (address - address_), from, bytes); }
  template <typename T>
  T load(uint64_t address) const {
    T inverted;
    std::memcpy(&inverted, bytes_ + (address - address_), sizeof(T));
    return ~inverted;
  }
  template <typename T>
  void store(uint64_t address, T value) {
    T inverted = ~value;
    std::memcpy(bytes_ + (address - address_), &inverted, sizeof(T));
  }
  void fill(uint64_t address, uint8_t value, uint64_t bytes) {
    std::memset(bytes_ + (address - address_), ~value, bytes);
  }
  void copy(uint64_t address, const Allocation &source, uint64_t from, uint64_t bytes) {
    std::memmove(bytes_ + (address - address_), source.bytes_ + (from - source.address_), bytes);
  }

  // Notes an aligned access of 1 to 16 bytes by a thread of the running block, and fails if it is a hazard.
  void record(uint64_t address, unsigned bytes, Access access, const Epochs &epochs, uint16_t thread);

  void watch();
  const std::optional<Traffic> &traffic() const { return traffic_; }

 private:
  struct History;

  static void invert(void *to, const void *from, uint64_t bytes) {
#pragma omp simd
    for (uint64_t i = 0; i < bytes; i++) static_cast<uint8_t *>(to)[i] = ~static_cast<const uint8_t *>(from)[i];
  }
  void update(History &history, Access access, const Epochs &epochs, uint16_t thread) const;
  void count(Traffic &total, uint64_t offset, unsigned bytes, bool write);

  Space space_;
  uint64_t address_, size_, mapped_bytes_;
  uint8_t *bytes_;  // inverted, so that the untouched pages of a huge allocation cost nothing and read as 0xff
  History *coarse_, *fine_, *finest_;  // for each 16 bytes until a narrower access splits them, then 2, then 1
  std::optional<Traffic> traffic_;
  std::pair<int, uint64_t> neighbour_;    // the thread and the offset that would continue the last access
  std::vector<uint32_t> reads_, writes_;  // of each byte, while watched
};

class AddressSpace {
 public:
  explicit AddressSpace(Space space) : space_(space) {}

  Allocation &add(uint64_t address, uint64_t size) {
    return allocations_.try_emplace(address, space_, address, size).first->second;
  }
  bool remove(uint64_t address) { return allocations_.erase(address) != 0; }

  Allocation *find(uint64_t address, uint64_t bytes);
  // Fails with `error` where find() gives null.
  Allocation &at(uint64_t address, uint64_t bytes, int error);

 private:
  Space space_;
  std::map<uint64_t, Allocation> allocations_;
};

}  // namespace stand_in

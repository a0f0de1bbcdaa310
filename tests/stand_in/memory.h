// Memory that remembers who last read and wrote each part of it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tests/stand_in/stand_in.h"

namespace stand_in {

constexpr int warp_size = 32;

// A register of a warp. An instruction ignores the bits above its type, and a predicate is zero or not.
struct alignas(64) Lanes : std::array<uint64_t, warp_size> {};

using Mask = uint32_t;
constexpr Mask all_lanes = ~Mask{0};

[[gnu::always_inline]] inline void for_each_lane(Mask lanes, const auto &visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

enum class Space { global, shared, param };
enum class Access { read, read_nc, write };

// An epoch ends at each barrier and with each block, and its number is never used again.
struct Epochs {
  uint32_t launch_start = 0, block_start = 0, now = 0;
};

// Some lanes of a warp of the running block each access 1 to 16 bytes, which are aligned.
struct Accesses {
  const Lanes &addresses;
  Mask lanes;
  unsigned bytes, first_thread;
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
  uint64_t address() const { return address_; }
  uint64_t size() const { return size_; }

  void read(uint64_t address, void *to, uint64_t bytes) const { invert(to, bytes_ + (address - address_), bytes); }
  void write(uint64_t address, const void *from, uint64_t bytes) { invert(bytes_ + (address - address_), from, bytes); }
  // The element at `offset` from each lane's address. A signed T is extended by its sign.
  template <typename T>
  void load(const Accesses &accesses, unsigned offset, Lanes &values) const {
    const uint8_t *const bytes = bytes_;
    const uint64_t start = address_ - offset;
    for_each_lane(accesses.lanes, [&](int lane) {
      T inverted;
      std::memcpy(&inverted, bytes + (accesses.addresses[lane] - start), sizeof(T));
      values[lane] = static_cast<uint64_t>(static_cast<T>(~inverted));  // NOLINT(bugprone-signed-char-misuse)
    });
  }
  template <typename T>
  void store(const Accesses &accesses, unsigned offset, const Lanes &values) {
    uint8_t *const bytes = bytes_;
    const uint64_t start = address_ - offset, *const addresses = accesses.addresses.data();
    for_each_lane(accesses.lanes, [&](int lane) {
      const auto inverted = static_cast<T>(~values[lane]);
      std::memcpy(bytes + (addresses[lane] - start), &inverted, sizeof(T));
    });
  }
  void fill(uint64_t address, uint8_t value, uint64_t bytes) {
    std::memset(bytes_ + (address - address_), ~value, bytes);
  }
  void copy(uint64_t address, const Allocation &source, uint64_t from, uint64_t bytes) {
    std::memmove(bytes_ + (address - address_), source.bytes_ + (from - source.address_), bytes);
  }

  // Notes the accesses in the order of their lanes. At a hazard it fails, and `thread` says whose it is.
  void record(const Accesses &accesses, Access access, Epochs epochs, unsigned &thread);

  void watch();
  const std::optional<Traffic> &traffic() const { return traffic_; }

 private:
  struct History;

  static void invert(void *to, const void *from, uint64_t bytes) {
#pragma omp simd
    for (uint64_t i = 0; i < bytes; i++) static_cast<uint8_t *>(to)[i] = ~static_cast<const uint8_t *>(from)[i];
  }
  template <Access access>
  void record_as(const Accesses &accesses, Epochs epochs, unsigned &thread);
  History *histories(uint64_t chunk, unsigned splits) const;
  void split(uint64_t chunk, unsigned splits);
  void count(Traffic &total, uint64_t offset, unsigned bytes, bool write);

  Space space_;
  uint64_t address_, size_;
  uint64_t chunks_;     // of 16 bytes, for which there is room
  History *histories_;  // one for each chunk, then two for each, and so on to sixteen
  uint8_t *splits_;     // how often narrower accesses have halved the parts of each chunk
  uint8_t *bytes_;      // inverted, so that the untouched pages of a huge allocation cost nothing and read as 0xff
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

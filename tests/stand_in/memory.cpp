#include "tests/stand_in/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "tests/stand_in/fault.h"

namespace stand_in {
namespace {

constexpr uint16_t several_threads = UINT16_MAX;

const char *name_of(Space space) {
  return space == Space::global ? "global" : space == Space::shared ? "shared" : "param";
}

[[noreturn]] void race(Space space, const char *verb, const char *earlier_verb, bool same_block, uint16_t thread) {
  std::string other =
      thread == several_threads ? "other threads" : "thread " + std::to_string(thread) + " of the block";
  fail(CUDA_ERROR_LAUNCH_FAILED, name_of(space), "-memory race: ", verb, " what ", same_block ? other : "another block",
       " ", earlier_verb, same_block ? " with no barrier between" : "");
}

}  // namespace

// All zeros means never touched.
struct Allocation::History {
  uint32_t write_epoch, read_epoch;
  uint16_t writer, reader;
  bool read_nc;  // in the launch of read_epoch
  bool split;
};

Allocation::Allocation(Space space, uint64_t address, uint64_t size) : space_(space), address_(address), size_(size) {
  uint64_t chunks = size / 16 + 1;
  mapped_bytes_ = chunks * (16 + 25 * sizeof(History));
  void *pages =
      mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY, "the host cannot map ", mapped_bytes_, " bytes");
  coarse_ = static_cast<History *>(pages);
  fine_ = coarse_ + chunks;
  finest_ = fine_ + 8 * chunks;
  bytes_ = reinterpret_cast<uint8_t *>(finest_ + 16 * chunks);
}

Allocation::~Allocation() { munmap(coarse_, mapped_bytes_); }

inline void Allocation::update(History &history, Access access, const Epochs &epochs, uint16_t thread) const {
  uint32_t start = space_ == Space::shared ? epochs.block_start : epochs.launch_start;
  bool was_written = history.write_epoch >= start, was_read = history.read_epoch >= start;
  bool writes = access == Access::write;
  auto unordered = [&](uint32_t epoch, uint16_t other) {
    return epoch < epochs.block_start || (epoch == epochs.now && other != thread);
  };
  bool after_nc = was_read && history.read_nc;
  bool races_with_read = was_read && unordered(history.read_epoch, history.reader);

  if (writes ? after_nc : access == Access::read_nc && was_written) {
    fail(CUDA_ERROR_LAUNCH_FAILED, "a .nc load reads bytes that the same launch writes");
  }
  if (was_written && unordered(history.write_epoch, history.writer)) {
    race(space_, writes ? "writes" : "reads", "wrote", history.write_epoch == epochs.now, history.writer);
  }
  if (writes) {
    if (races_with_read) race(space_, "writes", "read", history.read_epoch == epochs.now, history.reader);
    history.write_epoch = epochs.now;
    history.writer = thread;
    return;
  }
  if (space_ == Space::shared && !was_written) fail(CUDA_ERROR_LAUNCH_FAILED, "read of unwritten shared memory");
  history.read_nc = after_nc || access == Access::read_nc;
  // A read that a later write could race with must not be forgotten in favour of this one.
  history.reader = races_with_read ? several_threads : thread;
  if (!races_with_read) history.read_epoch = epochs.now;
}

void Allocation::record(uint64_t address, unsigned bytes, Access access, const Epochs &epochs, uint16_t thread) {
  uint64_t offset = address - address_;
  if (traffic_) {
    Traffic &traffic = *traffic_;
    count(traffic, offset, bytes, access == Access::write);
    if (std::exchange(neighbour_, {thread + 1, offset + bytes}) == std::pair<int, uint64_t>(thread, offset))
      traffic.neighbourly_bytes += bytes;
  }
  if (bytes == 16 && offset % 16 == 0 && !coarse_[offset / 16].split) {
    update(coarse_[offset / 16], access, epochs, thread);
    return;
  }
  const auto split = [](History &whole, History *parts, int count) {
    if (!whole.split) std::fill_n(parts, count, whole);
    whole.split = true;
  };
  for (uint64_t i = offset; i < offset + bytes; i += fine_[i / 2].split ? 1 : 2) {
    split(coarse_[i / 16], fine_ + i / 16 * 8, 8);
    if (bytes == 1) split(fine_[i / 2], finest_ + i / 2 * 2, 2);
    update(fine_[i / 2].split ? finest_[i] : fine_[i / 2], access, epochs, thread);
  }
}

void Allocation::watch() {
  traffic_ = Traffic{};
  neighbour_ = {-1, 0};
  reads_.assign(size_, 0);
  writes_.assign(size_, 0);
}

void Allocation::count(Traffic &total, uint64_t offset, unsigned bytes, bool write) {
  (write ? total.bytes_written : total.bytes_read) += bytes;
  if (total.narrowest_access == 0 || bytes < total.narrowest_access) total.narrowest_access = bytes;
  unsigned &most = write ? total.most_writes : total.most_reads;
  std::vector<uint32_t> &times = write ? writes_ : reads_;
  for (uint64_t i = offset; i < offset + bytes; i++) most = std::max(most, ++times[i]);
}

Allocation *AddressSpace::find(uint64_t address, uint64_t bytes) {
  auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  Allocation &allocation = std::prev(after)->second;
  return allocation.holds(address, bytes) ? &allocation : nullptr;
}

Allocation &AddressSpace::at(uint64_t address, uint64_t bytes, int error) {
  if (Allocation *allocation = find(address, bytes)) return *allocation;
  std::ostringstream place;
  place << "0x" << std::hex << address << std::dec;
  auto distance = [&](const auto &entry) {
    return address < entry.first ? entry.first - address
                                 : address - std::min(address, entry.first + entry.second.size());
  };
  auto nearest = std::ranges::min_element(allocations_, {}, distance);
  if (nearest != allocations_.end() && distance(*nearest) < (1 << 18)) {
    place << ", offset " << static_cast<int64_t>(address - nearest->first) << " of an allocation of "
          << nearest->second.size() << " bytes";
  } else {
    place << ", near no allocation of this context";
  }
  fail(error, name_of(space_), " access out of bounds: ", bytes, " bytes at ", place.str());
}

}  // namespace stand_in

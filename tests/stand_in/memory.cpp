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

[[noreturn, gnu::noinline]] void race(Space space, const char *verb, const char *earlier_verb, bool same_block,
                                      uint16_t thread) {
  std::string other =
      thread == several_threads ? "other threads" : "thread " + std::to_string(thread) + " of the block";
  fail(CUDA_ERROR_LAUNCH_FAILED, name_of(space), "-memory race: ", verb, " what ", same_block ? other : "another block",
       " ", earlier_verb, same_block ? " with no barrier between" : "");
}

[[noreturn, gnu::noinline]] void hazard(const char *text) { fail(CUDA_ERROR_LAUNCH_FAILED, text); }

// Fresh pages would take a fifth of the time, so small mappings are used again. Their histories are of launches that
// have ended, and so say nothing.
constexpr uint64_t most_spare_chunks = 1 << 16;
std::vector<void *> &spare_mappings(uint64_t chunks) {
  static auto *const spares = new std::map<uint64_t, std::vector<void *>>;  // as the driver's state, never destroyed
  return (*spares)[chunks];
}

}  // namespace

// All zeros means never touched.
struct alignas(16) Allocation::History {
  uint32_t write_epoch, read_epoch;
  uint16_t writer, reader;
  bool read_nc;  // in the launch of read_epoch

  static constexpr uint64_t for_each_chunk = 1 + 2 + 4 + 8 + 16;
  static uint64_t mapped_bytes(uint64_t chunks) { return chunks * (for_each_chunk * sizeof(History) + 16 + 1); }

  template <Access access>
  [[gnu::always_inline]] void update(Space space, Epochs epochs, uint16_t thread) {
    constexpr bool writes = access == Access::write;
    const uint32_t start = space == Space::shared ? epochs.block_start : epochs.launch_start;
    const bool was_written = write_epoch >= start, was_read = read_epoch >= start;
    const auto unordered = [&](uint32_t epoch, uint16_t other) {
      return epoch < epochs.block_start || (epoch == epochs.now && other != thread);
    };
    const bool after_nc = was_read && read_nc, races_with_read = was_read && unordered(read_epoch, reader);

    if (writes ? after_nc : access == Access::read_nc && was_written)
      hazard("a .nc load reads bytes that the same launch writes");
    if (was_written && unordered(write_epoch, writer))
      race(space, writes ? "writes" : "reads", "wrote", write_epoch == epochs.now, writer);
    if (writes) {
      if (races_with_read) race(space, "writes", "read", read_epoch == epochs.now, reader);
      write_epoch = epochs.now;
      writer = thread;
      return;
    }
    if (space == Space::shared && !was_written) hazard("read of unwritten shared memory");
    read_nc = after_nc || access == Access::read_nc;
    // A read that a later write could race with must not be forgotten in favour of this one.
    reader = races_with_read ? several_threads : thread;
    if (!races_with_read) read_epoch = epochs.now;
  }
};

// Chunks are aligned in the address space, so that no access lies in two.
Allocation::Allocation(Space space, uint64_t address, uint64_t size)
    : space_(space), address_(address), size_(size), chunks_(size / 16 + 2) {
  const uint64_t used_chunks = chunks_;
  if (chunks_ <= most_spare_chunks) chunks_ = std::bit_ceil(chunks_);
  const bool is_spare = chunks_ <= most_spare_chunks && !spare_mappings(chunks_).empty();
  const uint64_t mapped_bytes = History::mapped_bytes(chunks_);
  void *pages = is_spare ? spare_mappings(chunks_).back()
                         : mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY, "the host cannot map ", mapped_bytes, " bytes");
  histories_ = static_cast<History *>(pages);
  bytes_ = reinterpret_cast<uint8_t *>(histories_ + History::for_each_chunk * chunks_);
  splits_ = bytes_ + 16 * chunks_;
  if (!is_spare) return;
  spare_mappings(chunks_).pop_back();
  std::memset(bytes_, 0, size);
  std::memset(splits_, 0, used_chunks);
}

Allocation::~Allocation() {
  if (chunks_ <= most_spare_chunks)
    spare_mappings(chunks_).push_back(histories_);
  else
    munmap(histories_, History::mapped_bytes(chunks_));
}

inline Allocation::History *Allocation::histories(uint64_t chunk, unsigned splits) const {
  return histories_ + (((chunks_ + chunk) << splits) - chunks_);
}

void Allocation::split(uint64_t chunk, unsigned splits) {
  const unsigned before = std::exchange(splits_[chunk], splits);
  const History *wholes = histories(chunk, before);
  History *parts = histories(chunk, splits);
  for (unsigned i = 0; i < 1U << splits; i++) std::memcpy(&parts[i], &wholes[i >> (splits - before)], sizeof(History));
}

template <Access access>
void Allocation::record_as(const Accesses &accesses, Epochs epochs, unsigned &thread) {
  const unsigned least_splits = 4 - std::countr_zero(accesses.bytes), first_thread = accesses.first_thread;
  const uint64_t start = address_ & ~uint64_t{15};
  const Space space = space_;
  const uint64_t *const addresses = accesses.addresses.data();
  const uint8_t *const all_splits = splits_;
  History *const usual = histories(0, least_splits);
  for_each_lane(accesses.lanes, [&](int lane) __attribute__((always_inline)) {
    const uint64_t offset = addresses[lane] - start, chunk = offset / 16;
    thread = first_thread + lane;
    if (all_splits[chunk] < least_splits) split(chunk, least_splits);
    const unsigned splits = all_splits[chunk];
    if (splits == least_splits) [[likely]]
      return usual[offset << least_splits >> 4].update<access>(space, epochs, first_thread + lane);
    History *part = histories(0, splits) + (offset << splits >> 4), *const end = part + (1U << (splits - least_splits));
    do part->update<access>(space, epochs, first_thread + lane);
    while (++part != end);
  });
}

void Allocation::record(const Accesses &accesses, Access access, Epochs epochs, unsigned &thread) {
  if (traffic_) {
    Traffic &traffic = *traffic_;
    for_each_lane(accesses.lanes, [&](int lane) {
      const uint64_t offset = accesses.addresses[lane] - address_;
      const int own = static_cast<int>(accesses.first_thread) + lane;
      count(traffic, offset, accesses.bytes, access == Access::write);
      if (std::exchange(neighbour_, {own + 1, offset + accesses.bytes}) == std::pair(own, offset))
        traffic.neighbourly_bytes += accesses.bytes;
    });
  }
  if (access == Access::write) return record_as<Access::write>(accesses, epochs, thread);
  if (access == Access::read) return record_as<Access::read>(accesses, epochs, thread);
  record_as<Access::read_nc>(accesses, epochs, thread);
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

// How a test steers and observes the stand-in for libcuda.so.1. driver.h declares the driver's own functions.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace stand_in {

using Dim3 = std::array<unsigned, 3>;

struct Device {
  int major = 9, minor = 0;
  int opt_in_shared_bytes = 227 << 10;
  int max_grid_x = INT32_MAX;
  int multiprocessors = 4;
  int l2_bytes = 4 << 10;
};

struct Launch {
  std::string kernel;
  int device = 0;
  void *stream = nullptr;
  Dim3 grid{}, block{};
  unsigned shared_bytes = 0;      // dynamic
  bool overlaps = false;          // the launch in front
  void *green_context = nullptr;  // the stream's; null for the primary context
};

struct Log {
  std::vector<std::string> calls;  // by exported name, such as "cuMemAlloc_v2"
  std::vector<Launch> launches;    // as they run: a captured one appears with each launch of its graph
};

// What kernels did to an allocation. Copies, memsets and prefetches do not count.
struct Traffic {
  uint64_t bytes_read = 0, bytes_written = 0;
  unsigned narrowest_access = 0;             // in bytes; 0 if there was none
  unsigned most_reads = 0, most_writes = 0;  // of any one byte
  uint64_t neighbourly_bytes = 0;            // of accesses that start where that of the thread before ended
};

#pragma GCC visibility push(default)

// Returns its ordinal. There are four to begin with: 0 is sm_90, 1 is sm_86 with 99 KB of shared memory, 2 is sm_75,
// and 3 is like 0 but takes grids of only 1000 blocks in x.
int add_device(const Device &device);

// A stream of a new green context of the device. Such a context may be current in one thread only, and has functions
// of its own.
void *add_green_stream(int device);

// What cuDriverGetVersion gives; 12030 to begin with.
void set_driver_version(int version);

// The next valid launch, on any thread, returns this CUresult and runs nothing.
void fail_next_launch(int error);

Log read_log();
void clear_log();

// Counts the traffic, from zero, of the allocation that holds this device address. Both throw if there is none, and
// traffic() also if it is not watched.
void watch_traffic(uint64_t address);
Traffic traffic(uint64_t address);

#pragma GCC visibility pop

}  // namespace stand_in

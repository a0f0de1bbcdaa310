// The objects behind the driver's handles, and what all its functions have in common.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "tests/stand_in/fault.h"
#include "tests/stand_in/kernel.h"

namespace stand_in {

// A handle is the address of an object. None is used twice, so that a stale one is always caught.
template <typename T>
class Handles {
 public:
  explicit Handles(const char *kind, CUresult error = CUDA_ERROR_INVALID_HANDLE) : kind_(kind), error_(error) {}

  T *add(T object) {
    T *added = &objects_.emplace_back(std::move(object));
    return live_[added] = added;
  }
  void remove(void *handle) { live_.erase(&(*this)[handle]); }
  const std::map<void *, T *> &live() const { return live_; }

  T &operator[](void *handle) const {
    auto found = live_.find(handle);
    if (found == live_.end()) fail(error_, handle, " is not a live ", kind_);
    return *found->second;
  }

 private:
  const char *kind_;
  CUresult error_;
  std::deque<T> objects_;
  std::map<void *, T *> live_;
};

// A device and its primary context.
struct Context {
  int ordinal = 0;
  Device device;
  AddressSpace memory{Space::global};
  uint64_t nanoseconds = 0;  // made up from the work that has run
};

struct GreenContext {
  Context *primary = nullptr;
  std::optional<std::thread::id> current_in;
};

// Something to do on a stream, which it is given for the log.
using Work = std::function<void(CUstream)>;

struct Graph {
  Context *context = nullptr;
  std::vector<Work> work;
};

struct Capture {
  int mode = 0;
  std::thread::id thread;
  bool invalidated = false;
  std::vector<Work> work;
};

struct Stream {
  Context *context = nullptr;
  bool blocking = true;
  std::optional<Capture> capture;
  GreenContext *green = nullptr;
};

struct Event {
  Context *context = nullptr;
  bool timed = true, captured = false;
  std::optional<uint64_t> nanoseconds;
};

struct Function {
  Context *context = nullptr;
  const Kernel *kernel = nullptr;
  uint64_t dynamic_shared_limit = 0;
};

struct LoadedKernel {
  Kernel kernel;
  std::map<Context *, Function *> functions;
};

using Library = std::map<std::string, LoadedKernel *>;

struct State {
  std::mutex mutex;  // held for the whole of every call
  bool initialised = false;
  int version = 12030;
  Handles<GreenContext> green_contexts{"green context"};
  std::deque<Context> contexts;
  Handles<Library> libraries{"library"};
  Handles<LoadedKernel> kernels{"kernel"};
  Handles<Function> functions{"function"};
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};
  Handles<Graph> graphs{"graph", CUDA_ERROR_INVALID_VALUE};
  Handles<Graph> executables{"executable graph", CUDA_ERROR_INVALID_VALUE};
  CUresult next_launch_error = CUDA_SUCCESS;
  std::vector<const char *> calls;
  std::vector<Launch> launches;
};

State &state();

// Runs the body of a driver function: locks, logs, and turns a Fault into a result.
CUresult call(const char *name, const std::function<void()> &body, bool needs_init = true);

template <typename T>
T &required(T *pointer) {
  if (!pointer) fail(CUDA_ERROR_INVALID_VALUE, "a pointer is null");
  return *pointer;
}

Context &current_context();  // the primary one, also of a green one
GreenContext *current_green_context();
void require_current(const Context *owner, const char *kind);

// Null for the null stream.
Stream *find_stream(CUstream handle);
// That of the stream, or for a default stream the current one. Null if it is not green.
GreenContext *green_context_of(CUstream handle);

// Runs the work now, or records it if the stream is capturing.
void submit(CUstream stream, Work work);

// For a call that a capture could not replay. If a capture forbids it, that capture is invalidated too.
void forbid_during_capture();

}  // namespace stand_in

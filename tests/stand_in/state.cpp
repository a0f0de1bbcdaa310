// The driver's state, its errors, and the functions through which tests reach it.
#include "tests/stand_in/state.h"

#include <set>

namespace stand_in {
namespace {

thread_local CUresult last_error = CUDA_SUCCESS;
thread_local const char *last_text = "no error";

int add_context(State &to, const Device &device) {
  Context &context = to.contexts.emplace_back();
  context.device = device;
  return context.ordinal = static_cast<int>(to.contexts.size()) - 1;
}

const char *name_of(CUresult error) {
#define STAND_IN_NAME(name, code) \
  if (error == (code)) return "CUDA_ERROR_" #name;
  STAND_IN_ERRORS(STAND_IN_NAME)
  return error == CUDA_SUCCESS ? "CUDA_SUCCESS" : nullptr;
}

CUresult give_text(const char **to, const char *text) {
  if (to) *to = text;
  return to && text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Allocation &allocation_at(uint64_t address) {
  for (Context &context : state().contexts) {
    if (Allocation *allocation = context.memory.find(address, 1)) return *allocation;
  }
  fail(CUDA_ERROR_INVALID_VALUE, "no allocation holds 0x", std::hex, address);
}

}  // namespace

State &state() {
  // Never destroyed, since a caller's static destructors may still free memory.
  static State *const instance = [] {
    auto *made = new State;
    add_context(*made, {});
    add_context(*made, {.major = 8, .minor = 6, .opt_in_shared_bytes = 99 << 10});
    add_context(*made, {.major = 7, .minor = 5, .opt_in_shared_bytes = 64 << 10});
    add_context(*made, {.max_grid_x = 1000});
    return made;
  }();
  return *instance;
}

CUresult call(const char *name, const std::function<void()> &body, bool needs_init) {
  std::scoped_lock lock(state().mutex);
  state().calls.push_back(name);
  try {
    if (needs_init && !state().initialised) fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
    body();
    return CUDA_SUCCESS;
  } catch (const Fault &fault) {
    static auto *const texts = new std::set<std::string>;  // a caller may keep the driver's strings for ever
    last_text = texts->insert(fault.what()).first->c_str();
    return last_error = fault.code;
  }
}

CUresult cuGetErrorName(CUresult error, const char **name) { return give_text(name, name_of(error)); }

CUresult cuGetErrorString(CUresult error, const char **text) {
  return give_text(text, error == last_error ? last_text : name_of(error));
}

int add_device(const Device &device) {
  std::scoped_lock lock(state().mutex);
  return add_context(state(), device);
}

void *add_green_stream(int device) {
  std::scoped_lock lock(state().mutex);
  Context *primary = &state().contexts.at(device);
  return state().streams.add({primary, false, {}, state().green_contexts.add({primary, {}})});
}

void set_driver_version(int version) {
  std::scoped_lock lock(state().mutex);
  state().version = version;
}

void fail_next_launch(int error) {
  std::scoped_lock lock(state().mutex);
  state().next_launch_error = error;
}

Log read_log() {
  std::scoped_lock lock(state().mutex);
  return {{state().calls.begin(), state().calls.end()}, state().launches};
}

void clear_log() {
  std::scoped_lock lock(state().mutex);
  state().calls.clear();
  state().launches.clear();
}

void watch_traffic(uint64_t address) {
  std::scoped_lock lock(state().mutex);
  allocation_at(address).watch();
}

Traffic traffic(uint64_t address) {
  std::scoped_lock lock(state().mutex);
  const std::optional<Traffic> &counted = allocation_at(address).traffic();
  if (!counted) fail(CUDA_ERROR_INVALID_VALUE, "call watch_traffic first");
  return *counted;
}

}  // namespace stand_in

// The driver's functions for devices and contexts.
#include <cstdio>
#include <cstdlib>

#include "tests/stand_in/state.h"

namespace stand_in {
namespace {

struct Current {
  Context *primary;
  GreenContext *green;  // null if the primary one itself is current

  CUcontext handle() const { return green ? CUcontext{green} : primary; }
};
thread_local std::vector<Current> context_stack;

Context &context_of(CUdevice device) {
  if (device < 0 || device >= std::ssize(state().contexts)) fail(CUDA_ERROR_INVALID_DEVICE, "no device ", device);
  return state().contexts[device];
}

Context *retained(CUcontext handle) {
  for (Context &context : state().contexts) {
    if (&context == handle) return &context;
  }
  fail(CUDA_ERROR_INVALID_CONTEXT, handle, " is not a context");
}

void push_context(CUcontext handle) {
  if (!state().green_contexts.live().contains(handle)) return context_stack.push_back({retained(handle), nullptr});
  GreenContext &green = state().green_contexts[handle];
  if (green.current_in) fail(CUDA_ERROR_ILLEGAL_STATE, "the green context is current in another thread");
  green.current_in = std::this_thread::get_id();
  context_stack.push_back({green.primary, &green});
}

void pop_context() {
  if (GreenContext *green = context_stack.back().green) green->current_in.reset();
  context_stack.pop_back();
}

int attribute_of(const Device &device, int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return device.max_grid_x;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return device.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return device.l2_bytes;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return device.major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return device.minor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return device.opt_in_shared_bytes;
    default:
      fail(CUDA_ERROR_INVALID_VALUE, "the stand-in has no device attribute ", attribute);
  }
}

}  // namespace

Context &current_context() {
  if (context_stack.empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  return *context_stack.back().primary;
}

GreenContext *current_green_context() { return context_stack.empty() ? nullptr : context_stack.back().green; }

void require_current(const Context *owner, const char *kind) {
  if (const Context &current = current_context(); owner != &current) {
    fail(CUDA_ERROR_INVALID_HANDLE, "the ", kind, " belongs to device ", owner->ordinal, ", but device ",
         current.ordinal, " is current");
  }
}

CUresult cuInit(unsigned flags) {
  auto body = [&] {
    if (flags != 0) fail(CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    const char *visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible && *visible == '\0') fail(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected");
    state().initialised = true;
  };
  return call(__func__, body, /*needs_init=*/false);
}

CUresult cuDriverGetVersion(int *version) {
  return call(__func__, [&] { required(version) = state().version; }, /*needs_init=*/false);
}

CUresult cuDeviceGetCount(int *count) {
  return call(__func__, [&] { required(count) = static_cast<int>(state().contexts.size()); });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  return call(__func__, [&] { required(device) = context_of(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  return call(__func__, [&] {
    const Device &found = context_of(device).device;
    if (length <= 0) fail(CUDA_ERROR_INVALID_VALUE, "no room for a name");
    std::snprintf(&required(name), length, "PTX interpreter (stand-in for sm_%d%d)", found.major, found.minor);
  });
}

CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device) {
  return call(__func__, [&] { required(value) = attribute_of(context_of(device).device, attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return call(__func__, [&] { required(context) = &context_of(device); });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return call(__func__, [&] { required(context) = context_stack.empty() ? nullptr : context_stack.back().handle(); });
}

CUresult cuCtxGetDevice(CUdevice *device) {
  return call(__func__, [&] { required(device) = current_context().ordinal; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return call(__func__, [&] {
    if (context && !state().green_contexts.live().contains(context)) retained(context);
    if (!context_stack.empty()) pop_context();
    if (context) push_context(context);
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  return call(__func__, [&] { push_context(context); });
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  return call(__func__, [&] {
    current_context();
    if (context) *context = context_stack.back().handle();
    pop_context();
  });
}

}  // namespace stand_in

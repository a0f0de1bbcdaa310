// The driver's functions that load and launch kernels.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in {
namespace {

void write_error_log(const char *text, const int *options, void **values, unsigned count) {
  char *buffer = nullptr;
  size_t size = 0;
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) buffer = static_cast<char *>(values[i]);
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      size = static_cast<unsigned>(reinterpret_cast<uintptr_t>(values[i]));
  }
  if (buffer) std::snprintf(buffer, size, "%s", text);
}

// Machine code cannot be interpreted. So a test's assembler writes the start of an ELF file, the architecture, and then
// the PTX itself. Any other is refused, as a driver refuses what a later toolkit has made.
const char *ptx_in(const char *code) {
  constexpr std::string_view kElf = "\177ELF";
  if (!std::string_view(code).starts_with(kElf)) {
    if (std::getenv("CUDA_DISABLE_PTX_JIT") == nullptr) return code;
    fail(CUDA_ERROR_JIT_COMPILATION_DISABLED, "CUDA_DISABLE_PTX_JIT is set");
  }
  code += kElf.size();
  if (!std::string_view(code).starts_with("sm_"))
    fail(CUDA_ERROR_INVALID_IMAGE, "the stand-in cannot run machine code");
  char *ptx = nullptr;
  const long capability = std::strtol(code + 3, &ptx, 10);
  const Device &device = current_context().device;
  if (capability / 10 != device.major || capability % 10 > device.minor)
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "code for sm_", capability, " cannot run on sm_", device.major, device.minor);
  return ptx;
}

Function &function_in(Context &context, LoadedKernel &loaded) {
  const Device &device = context.device;
  if (device.major < loaded.kernel.major) {
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "PTX for sm_", loaded.kernel.major, "0 cannot run on sm_", device.major,
         device.minor);
  }
  Function *&made = loaded.functions[&context];
  if (!made)
    made = state().functions.add({&context, &loaded.kernel, default_shared_limit - loaded.kernel.static_shared_bytes});
  return *made;
}

Function &function_to_launch(CUfunction handle, const Stream *stream) {
  if (state().kernels.live().contains(handle))
    return function_in(stream ? *stream->context : current_context(), state().kernels[handle]);
  Function &function = state().functions[handle];
  require_current(function.context, "function");
  if (stream && stream->green) fail(CUDA_ERROR_INVALID_HANDLE, "the function is not of the stream's green context");
  return function;
}

uint64_t product(const Dim3 &size) { return uint64_t{size[0]} * size[1] * size[2]; }

void check_size(const char *what, const Dim3 &size, const Dim3 &limit) {
  for (int axis = 0; axis < 3; axis++) {
    if (size[axis] == 0 || size[axis] > limit[axis]) {
      fail(CUDA_ERROR_INVALID_VALUE, "a ", what, " of ", size, " is empty or beyond the device's ", limit);
    }
  }
}

void check_limits(const Function &function, const Launch &launch) {
  const Kernel &kernel = *function.kernel;
  check_size("grid", launch.grid, {static_cast<unsigned>(function.context->device.max_grid_x), 65535, 65535});
  check_size("block", launch.block, {1024, 1024, 64});
  if (product(launch.block) > 1024)
    fail(CUDA_ERROR_INVALID_VALUE, "a block of ", launch.block, " is over 1024 threads");
  if (kernel.maxntid && product(launch.block) > product(*kernel.maxntid)) {
    fail(CUDA_ERROR_INVALID_VALUE, "a block of ", launch.block, " is over the .maxntid ", *kernel.maxntid, " of ",
         kernel.name);
  }
  if (kernel.reqntid && launch.block != *kernel.reqntid) {
    fail(CUDA_ERROR_INVALID_VALUE, "a block of ", launch.block, " is not the .reqntid ", *kernel.reqntid, " of ",
         kernel.name);
  }
  if (launch.shared_bytes > function.dynamic_shared_limit) {
    fail(CUDA_ERROR_INVALID_VALUE, launch.shared_bytes, " bytes of dynamic shared memory are over the limit of ",
         function.dynamic_shared_limit, " for ", kernel.name, ", which cuKernelSetAttribute sets");
  }
}

}  // namespace

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, int *jit_options, void **jit_values,
                           unsigned jit_count, int * /*library_options*/, void ** /*library_values*/,
                           unsigned /*library_count*/) {
  return call(__func__, [&] {
    Library loaded;
    try {
      for (Kernel &kernel : parse_ptx(ptx_in(&required(static_cast<const char *>(code))))) {
        LoadedKernel *&entry = loaded[kernel.name];
        if (entry) fail(CUDA_ERROR_INVALID_PTX, "a second kernel ", kernel.name);
        entry = state().kernels.add({std::move(kernel), {}});
      }
    } catch (const Fault &fault) {
      write_error_log(fault.what(), jit_options, jit_values, jit_count);
      throw;
    }
    required(library) = state().libraries.add(std::move(loaded));
  });
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  return call(__func__, [&] {
    const Library &kernels = state().libraries[library];
    auto found = kernels.find(&required(name));
    if (found == kernels.end()) fail(CUDA_ERROR_NOT_FOUND, "the library has no kernel ", name);
    required(kernel) = found->second;
  });
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  return call(__func__, [&] { required(function) = &function_in(current_context(), state().kernels[kernel]); });
}

CUresult cuKernelSetAttribute(int attribute, int value, CUkernel kernel, CUdevice device) {
  return call(__func__, [&] {
    if (device < 0 || device >= std::ssize(state().contexts)) fail(CUDA_ERROR_INVALID_DEVICE, "no device ", device);
    Function &found = function_in(state().contexts[device], state().kernels[kernel]);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      fail(CUDA_ERROR_INVALID_VALUE, "the stand-in cannot set function attribute ", attribute);
    }
    auto fixed = static_cast<int64_t>(found.kernel->static_shared_bytes);
    if (int limit = found.context->device.opt_in_shared_bytes; value < 0 || value + fixed > limit) {
      fail(CUDA_ERROR_INVALID_VALUE, value, " bytes of dynamic shared memory and ", fixed,
           " of static are outside the device's opt-in limit of ", limit);
    }
    found.dynamic_shared_limit = value;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  return call(__func__, [&] {
    CUstream stream = required(config).stream;
    const Function &found = function_to_launch(function, find_stream(stream));
    Context &context = *found.context;
    const Kernel &kernel = *found.kernel;
    Launch launch{kernel.name, context.ordinal, stream, config->grid, config->block, config->shared_bytes};
    launch.green_context = green_context_of(stream);
    for (unsigned i = 0; i < config->attribute_count; i++) {
      const auto &[id, value] = config->attributes[i];
      if (id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION || context.device.major < 9)
        fail(CUDA_ERROR_NOT_SUPPORTED, "no launch attribute ", id, " on this device");
      launch.overlaps = value[0] != 0;
    }
    check_limits(found, launch);
    if (extra) fail(CUDA_ERROR_NOT_SUPPORTED, "the stand-in takes parameters only through kernelParams");
    Arguments arguments;
    for (const Variable &parameter : kernel.parameters) {
      const uint8_t *bytes = &required(static_cast<const uint8_t *>((&required(parameters))[arguments.size()]));
      arguments.emplace_back(bytes, bytes + parameter.size);
    }
    if (CUresult error = std::exchange(state().next_launch_error, CUDA_SUCCESS)) {
      fail(error, "a test made this launch fail");
    }
    submit(stream, [&context, &kernel, launch, arguments](CUstream on) {
      state().launches.emplace_back(launch).stream = on;
      context.nanoseconds += 1000 + interpret(kernel, launch, arguments, context.memory);
    });
  });
}

}  // namespace stand_in

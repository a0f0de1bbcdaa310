#include "tools/verify/gpu.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "runtime/call/call.h"

namespace normkiln::verify {
namespace {

template <typename Function>
void find(void *library, const char *name, Function &function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
}

normkiln_status open_device(int index, const CudaDevice *&device) {
  const std::vector<const KernelTable *> &tables = library_tables();
  const auto found = std::ranges::find_if(tables, [](const KernelTable *t) { return t->open_library != nullptr; });
  return open_cuda_device(found == tables.end() ? *tables.front() : **found, index, device);
}

}  // namespace

int gpu_capability() {
  const CudaDevice *device = nullptr;
  return open_device(0, device) == NORMKILN_OK ? device->capability : 0;
}

Gpu::Gpu(int index) : index(index) {
  expect_ok(open_device(index, device));
#define NORMKILN_FIND(name, ...) find(device->driver->library, #name, name);
  NORMKILN_GPU_FUNCTIONS(NORMKILN_FIND)
#undef NORMKILN_FIND
  check(cuCtxSetCurrent(device->context), "entering the CUDA context");
  std::array<char, 256> model{};
  check(cuDeviceGetName(model.data(), model.size() - 1, device->handle), "asking the CUDA device");
  check(device->driver->cuDeviceGetAttribute(&l2_bytes, kL2Bytes, device->handle), "asking the CUDA device");
  name = model.data() + (", sm_" + std::to_string(device->capability));
}

void Gpu::check(int result, const char *action) const { expect_ok(device->driver->check(result, action)); }

DeviceMemory::DeviceMemory(const Gpu &gpu, size_t bytes) : gpu_(gpu), size_(bytes) {
  if (bytes == 0) return;
  gpu.check(gpu.cuMemAlloc_v2(&address_, bytes), "allocating device memory");
  gpu.check(gpu.cuMemsetD8Async(address_, 0xff, bytes, nullptr), "filling device memory");
}

DeviceMemory::~DeviceMemory() {
  if (address_ != 0) gpu_.cuMemFree_v2(address_);
}

void *DeviceMemory::pointer(size_t offset) const { return std::bit_cast<void *>(address_ + offset); }

OnGpu::OnGpu(const Gpu &gpu, const Arguments &on_host, const Dispatch &dispatch, size_t copies)
    : args(on_host), gpu_(gpu), dispatch_(dispatch) {
  context.struct_size = sizeof(context);
  context.device = NORMKILN_CUDA;
  context.device_index = gpu.index;
  Call call;
  expect_ok(execute(args.signature(), args.data(), &context, dispatch, &context.workspace_size));
  call.signature = &args.signature(), call.args = static_cast<const char *>(args.data()), call.given_context = &context;
  describe<Unknown>(call);
  expect_ok(call.lay_out());
  context.workspace = memory_.emplace_back(gpu, context.workspace_size).pointer();

  std::vector<Region> spans;
  for (const int i : call.present) {
    const Matrix &m = call.tensors[i];
    if (m.last != 0) spans.push_back({m.data + m.first, m.data + m.last, args.signature().outputs().has(i), 0});
  }
  std::ranges::sort(spans, {}, &Region::begin);
  for (const Region &span : spans) {
    if (regions_.empty() || span.begin >= regions_.back().end) regions_.push_back(span);
    regions_.back().end = std::max(regions_.back().end, span.end);
    regions_.back().is_output |= span.is_output;
  }
  for (Region &region : regions_) {
    const size_t lead = reinterpret_cast<uintptr_t>(region.begin) % kVectorBytes, bytes = region.end - region.begin;
    region.on_device = memory_.emplace_back(gpu, lead + ((copies - 1) * region.stride()) + bytes).address() + lead;
    gpu.check(gpu.cuMemcpyHtoD_v2(region.on_device, region.begin, bytes), "copying to the device");
    for (size_t done = 1; done < copies; done *= 2) {
      const size_t more = ((std::min(done, copies - done) - 1) * region.stride()) + bytes;
      gpu.check(gpu.cuMemcpyDtoDAsync_v2(region.on_device + (done * region.stride()), region.on_device, more, nullptr),
                "copying on the device");
    }
  }
  for (const int i : call.present) {
    const Matrix &m = call.tensors[i];
    const auto region = std::ranges::upper_bound(regions_, m.data, {}, &Region::end);
    if (m.last != 0) strides_[i] = region->stride();
    args.move(i, m.last == 0 ? nullptr : std::bit_cast<void *>(region->on_device + (m.data - region->begin)));
  }
}

void OnGpu::launch(size_t copy, CUstream_st *stream) const {
  Arguments own = args;
  for (const int i : args.signature().all()) {
    if (strides_[i] != 0)
      own.move(i, std::bit_cast<void *>(std::bit_cast<uintptr_t>(args[i].data) + (copy * strides_[i])));
  }
  normkiln_context on_stream = context;
  on_stream.stream = stream;
  expect_ok(execute(own.signature(), own.data(), &on_stream, dispatch_));
}

void OnGpu::download() const {
  for (const Region &region : regions_) {
    if (!region.is_output) continue;
    gpu_.check(gpu_.cuMemcpyDtoH_v2(region.begin, region.on_device, region.end - region.begin),
               "running on the device");
  }
}

}  // namespace normkiln::verify

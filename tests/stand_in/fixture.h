// Runs snippets of PTX through the stand-in's driver functions.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "tests/stand_in/driver.h"
#include "tests/stand_in/stand_in.h"

namespace stand_in {

// A result with its name and text, or "" for success.
inline std::string told(CUresult result) {
  if (result == CUDA_SUCCESS) return "";
  const char *name = nullptr, *text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  return std::string(name) + ": " + text;
}

#define EXPECT_OK(call) EXPECT_EQ(told(call), "")

// The body starts at line 10. It finds the thread's x in %t, the block's in %b, and the addresses of the buffer and of
// the thread's word of it in %buffer and %mine. Likewise %my_shared is its word of the 256 bytes of `fixed`.
inline std::string kernel_with(const std::string &body, const std::string &attributes = "") {
  return R"(.version 7.8
    .target sm_80
    .address_size 64
    .extern .shared .align 16 .b8 dynamic[];
    .visible .entry k(.param .align 8 .b8 arguments[16]) )" +
         attributes + R"( {
    .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %t, %b; .reg .b64 %d<4>, %buffer, %mine, %my_shared;
    .shared .align 16 .b8 fixed[256];
    mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; ld.param.b64 %buffer, [arguments]; mov.b64 %my_shared, fixed;
    mad.wide.u32 %mine, %t, 4, %buffer; mad.wide.u32 %my_shared, %t, 4, %my_shared;
    )" + body +
         "\nret; }";
}

class StandIn : public testing::Test {
 protected:
  static constexpr size_t buffer_words = 256;

  void SetUp() override {
    ASSERT_EQ(told(cuInit(0)), "");
    use_device(0);
    EXPECT_OK(cuMemAlloc_v2(&buffer, 4 * buffer_words));
    arguments[0] = buffer;
  }

  void TearDown() override {
    use_device(0);
    EXPECT_OK(cuMemFree_v2(buffer));
  }

  static CUcontext use_device(int device) {
    CUcontext context = nullptr;
    EXPECT_OK(cuDevicePrimaryCtxRetain(&context, device));
    EXPECT_OK(cuCtxSetCurrent(context));
    return context;
  }

  std::string load(const std::string &ptx) {
    CUlibrary library = nullptr;
    CUresult result = cuLibraryLoadData(&library, ptx.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (result == CUDA_SUCCESS) result = cuLibraryGetKernel(&kernel, library, "k");
    if (result == CUDA_SUCCESS) result = cuKernelGetFunction(&function, kernel);
    return told(result);
  }

  std::string launch(Dim3 block = {1, 1, 1}, Dim3 grid = {1, 1, 1}, unsigned shared_bytes = 0,
                     CUstream stream = nullptr) {
    void *parameters[] = {arguments.data()};
    const CUlaunchConfig config = {grid, block, shared_bytes, stream, &overlap, overlap.value[0] != 0 ? 1U : 0U};
    return told(cuLaunchKernelEx(&config, function, parameters, nullptr));
  }

  std::string run(const std::string &body, unsigned threads = 1, unsigned blocks = 1, unsigned shared_bytes = 0) {
    std::string refusal = load(kernel_with(body));
    return refusal.empty() ? launch({threads, 1, 1}, {blocks, 1, 1}, shared_bytes) : refusal;
  }

  std::vector<uint32_t> words(size_t count) const {
    std::vector<uint32_t> result(count);
    EXPECT_OK(cuMemcpyDtoH_v2(result.data(), buffer, 4 * count));
    return result;
  }

  CUdeviceptr buffer = 0;
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
  CUlaunchAttribute overlap = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {0}};
  std::array<uint64_t, 2> arguments{};
};

// Matches a message that has all of these parts.
template <typename... Parts>
auto says(const Parts &...parts) {
  return testing::AllOf(testing::HasSubstr(parts)...);
}

}  // namespace stand_in

// The stand-in keeps the driver's rules, and tells tests what was done.
#include <dlfcn.h>

#include <bit>
#include <cstdlib>
#include <functional>
#include <thread>

#include "tests/stand_in/fixture.h"

namespace stand_in {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

class Driver : public StandIn {
 protected:
  // Adds the second argument to the first word.
  void load_adder() {
    ASSERT_EQ(load(kernel_with("ld.param.b32 %r0, [arguments+8]; ld.global.b32 %r1, [%buffer];"
                               "add.s32 %r1, %r1, %r0; st.global.b32 [%buffer], %r1;")),
              "");
  }

  std::string launch_on(CUstream stream) { return launch({1, 1, 1}, {1, 1, 1}, 0, stream); }

  static CUstream new_stream(unsigned flags = CU_STREAM_DEFAULT) {
    CUstream stream = nullptr;
    EXPECT_OK(cuStreamCreate(&stream, flags));
    return stream;
  }

  static int attribute(int which, CUdevice device) {
    int value = 0;
    EXPECT_OK(cuDeviceGetAttribute(&value, which, device));
    return value;
  }

  static CUcontext current() {
    CUcontext context = std::bit_cast<CUcontext>(UINTPTR_MAX);
    EXPECT_OK(cuCtxGetCurrent(&context));
    return context;
  }
};

// Death tests run first, so the child starts with a driver that is not initialised.
TEST(DriverDeathTest, NothingWorksWithoutAVisibleDevice) {
  EXPECT_EXIT(
      {
        setenv("CUDA_VISIBLE_DEVICES", "", 1);
        int count = 0;
        bool refused = cuInit(0) == CUDA_ERROR_NO_DEVICE && cuDeviceGetCount(&count) == CUDA_ERROR_NOT_INITIALIZED;
        std::_Exit(refused ? 0 : 1);
      },
      testing::ExitedWithCode(0), "");
}

TEST_F(Driver, OpeningTheDriverByNameGivesThisInstance) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  ASSERT_NE(library, nullptr);
  clear_log();
  EXPECT_OK(reinterpret_cast<decltype(&cuInit)>(dlsym(library, "cuInit"))(0));
  EXPECT_THAT(read_log().calls, ElementsAre("cuInit"));
}

TEST_F(Driver, DevicesHaveTheirChosenProperties) {
  int added = add_device({12, 1, 50000, 7, 3, 4096}), count = 0;
  std::vector<int> values;
  for (int which : {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
                    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE}) {
    values.push_back(attribute(which, added));
  }
  EXPECT_THAT(values, ElementsAre(12, 1, 50000, 7, 3, 4096));
  EXPECT_OK(cuDeviceGetCount(&count));
  EXPECT_EQ(count, added + 1);
  EXPECT_EQ(cuDeviceGet(&added, count), CUDA_ERROR_INVALID_DEVICE);
  char name[64];
  EXPECT_OK(cuDeviceGetName(name, sizeof name, 1));
  EXPECT_THAT(name, says("stand-in", "sm_86"));
  use_device(2);
  EXPECT_THAT(run(""), says("NO_BINARY_FOR_GPU", "sm_75"));
}

TEST_F(Driver, EachThreadHasItsOwnStackOfContexts) {
  CUcontext second = use_device(1), first = use_device(0), popped = nullptr;
  EXPECT_OK(cuCtxPushCurrent_v2(second));
  std::thread([] {
    EXPECT_EQ(current(), nullptr);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
  EXPECT_OK(cuCtxPopCurrent_v2(&popped));
  EXPECT_EQ(popped, second);
  EXPECT_EQ(current(), first);
  EXPECT_OK(cuCtxSetCurrent(nullptr));
  EXPECT_EQ(cuCtxPopCurrent_v2(&popped), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_EQ(cuCtxPushCurrent_v2(this), CUDA_ERROR_INVALID_CONTEXT);
}

TEST_F(Driver, WhatBelongsToOneContextIsRefusedInAnother) {
  CUstream stream = new_stream();
  load_adder();
  use_device(1);
  EXPECT_THAT(launch(), says("INVALID_HANDLE", "function belongs to device 0, but device 1 is current"));
  load_adder();
  EXPECT_THAT(launch_on(stream), says("INVALID_HANDLE", "stream belongs to device 0"));
  EXPECT_THAT(launch(), says("ILLEGAL_ADDRESS", "no allocation of this context"));
  EXPECT_EQ(cuMemsetD8Async(buffer, 0, 4, nullptr), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemFree_v2(buffer), CUDA_ERROR_INVALID_VALUE);
  use_device(0);
  EXPECT_OK(cuStreamDestroy_v2(stream));
  EXPECT_THAT(told(cuStreamSynchronize(stream)), says("not a live stream"));
}

TEST_F(Driver, MemoryStartsAsOnesAndCopiesStayInBounds) {
  constexpr uint64_t size = uint64_t{5} << 30;
  CUdeviceptr huge = 0;
  ASSERT_EQ(told(cuMemAlloc_v2(&huge, size)), "");
  EXPECT_EQ(huge % 256, 0U);
  uint32_t word = 0x12345678;
  EXPECT_OK(cuMemcpyHtoD_v2(huge + size - 4, &word, 4));
  EXPECT_OK(cuMemsetD8Async(huge + size - 8, 7, 3, nullptr));
  EXPECT_OK(cuMemcpyDtoDAsync_v2(buffer, huge + size - 12, 12, nullptr));
  EXPECT_THAT(words(3), ElementsAre(0xffffffff, 0xff070707, word));
  EXPECT_THAT(told(cuMemcpyDtoH_v2(&word, huge + size - 3, 4)), says("INVALID_VALUE", "out of bounds"));
  EXPECT_OK(cuMemFree_v2(huge));
  EXPECT_EQ(cuMemAlloc_v2(&huge, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAlloc_v2(&huge, 100 * size), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(Driver, ARefusalOfPtxReachesTheErrorLog) {
  char log[100] = "";
  int options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, std::bit_cast<void *>(sizeof log)};
  CUlibrary library = nullptr;
  EXPECT_EQ(cuLibraryLoadData(&library, kernel_with("trap;").c_str(), options, values, 2, nullptr, nullptr, 0),
            CUDA_ERROR_INVALID_PTX);
  EXPECT_THAT(log, says("unknown instruction trap"));
  EXPECT_THAT(load(".version 7.8 .target sm_80 .address_size 64 .entry other() { ret; }"), says("NOT_FOUND"));
}

TEST_F(Driver, LaunchesAreLoggedAndOneCanBeMadeToFail) {
  CUstream stream = new_stream();
  ASSERT_EQ(load(kernel_with("")), "");
  clear_log();
  fail_next_launch(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  EXPECT_THAT(launch(), says("LAUNCH_OUT_OF_RESOURCES"));
  EXPECT_EQ(launch({4, 8, 1}, {2, 3, 1}, 64, stream), "");
  EXPECT_THAT(read_log().calls, ElementsAre("cuLaunchKernelEx", "cuLaunchKernelEx"));
  EXPECT_THAT(read_log().launches,
              ElementsAre(FieldsAre("k", 0, stream, Dim3{2, 3, 1}, Dim3{4, 8, 1}, 64U, false, nullptr)));
}

TEST_F(Driver, TrafficCountsWhatKernelsMove) {
  EXPECT_ANY_THROW(traffic(buffer));
  watch_traffic(buffer);
  EXPECT_EQ(run("prefetch.global.L2 [%buffer]; ld.global.v2.b64 {%d0, %d1}, [%buffer];", 3), "");
  EXPECT_THAT(traffic(buffer), FieldsAre(48U, 0U, 16U, 3U, 0U, testing::_));
  EXPECT_EQ(run("st.global.b32 [%mine], 0; st.global.b16 [%mine+2], %h0;", 5), "");
  EXPECT_THAT(traffic(buffer + 100), FieldsAre(48U, 30U, 2U, 3U, 2U, testing::_));
  watch_traffic(buffer);
  EXPECT_EQ(run("st.global.b32 [%mine], 0;", 5), "");
  EXPECT_THAT(traffic(buffer), FieldsAre(0U, 20U, 4U, 0U, 1U, testing::_));
}

TEST_F(Driver, TimeIsRepeatableAndGrowsWithTheWork) {
  CUevent start = nullptr, end = nullptr;
  float milliseconds = 0;
  EXPECT_OK(cuEventCreate(&start, 0));
  EXPECT_OK(cuEventCreate(&end, 0));
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, start, end), CUDA_ERROR_INVALID_HANDLE);
  auto time = [&](unsigned blocks, size_t bytes) {
    EXPECT_OK(cuEventRecord(start, nullptr));
    EXPECT_EQ(run("", 32, blocks), "");
    EXPECT_OK(cuMemcpyDtoDAsync_v2(buffer, buffer + 512, bytes, nullptr));
    EXPECT_OK(cuEventRecord(end, nullptr));
    EXPECT_OK(cuEventSynchronize(end));
    EXPECT_OK(cuEventElapsedTime(&milliseconds, start, end));
    return milliseconds;
  };
  float least = time(1, 16);
  EXPECT_EQ(time(1, 16), least);
  EXPECT_GT(time(2, 16), least);
  EXPECT_GT(time(1, 512), least);
  EXPECT_OK(cuEventDestroy_v2(end));
  EXPECT_EQ(cuEventSynchronize(end), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Driver, AGraphReplaysItsLaunchesWithTheParametersTheyHad) {
  CUstream stream = new_stream(), other = new_stream();
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  load_adder();
  EXPECT_OK(cuMemsetD8Async(buffer, 0, 4, stream));
  clear_log();
  EXPECT_OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  for (uint64_t amount : {1, 10}) {
    arguments[1] = amount;
    EXPECT_EQ(launch_on(stream), "");
  }
  EXPECT_OK(cuStreamEndCapture(stream, &graph));
  EXPECT_THAT(words(1), ElementsAre(0));
  EXPECT_THAT(read_log().launches, IsEmpty());

  EXPECT_OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  EXPECT_OK(cuGraphDestroy(graph));
  EXPECT_OK(cuGraphLaunch(executable, other));
  EXPECT_OK(cuGraphLaunch(executable, other));
  EXPECT_THAT(words(1), ElementsAre(22));
  EXPECT_THAT(read_log().launches, Contains(testing::Field(&Launch::stream, other)).Times(4));
  EXPECT_OK(cuGraphExecDestroy(executable));
  EXPECT_EQ(cuGraphLaunch(executable, other), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Driver, WhatCannotBeReplayedFailsAndSpoilsTheCapture) {
  CUstream stream = new_stream();
  CUdeviceptr address = 0;
  uint32_t word = 0;
  load_adder();
  auto check = [&](const char *error, const std::function<std::string()> &mistake) {
    CUgraph graph = &word;
    EXPECT_OK(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_THAT(mistake(), says(error));
    EXPECT_THAT(launch_on(stream), says("CAPTURE_INVALIDATED"));
    EXPECT_EQ(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT_EQ(graph, nullptr);
  };
  check("CAPTURE_UNSUPPORTED", [&] { return told(cuMemAlloc_v2(&address, 4)); });
  check("CAPTURE_UNSUPPORTED", [&] { return told(cuMemFree_v2(buffer)); });
  check("CAPTURE_UNSUPPORTED", [&] { return told(cuStreamSynchronize(stream)); });
  check("CAPTURE_UNSUPPORTED", [&] { return told(cuCtxSynchronize()); });
  check("CAPTURE_IMPLICIT", [&] { return told(cuMemcpyDtoH_v2(&word, buffer, 4)); });
  check("CAPTURE_IMPLICIT", [&] { return launch(); });
  stream = new_stream(CU_STREAM_NON_BLOCKING);
  check("CAPTURE_UNSUPPORTED", [&] { return told(cuMemcpyHtoD_v2(buffer, &word, 4)); });
  EXPECT_EQ(cuStreamBeginCapture_v2(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

TEST_F(Driver, TheModeOfACaptureSaysWhichThreadsMayAllocate) {
  CUstream stream = new_stream();
  auto may_allocate = [&](int mode, bool elsewhere) {
    CUresult result = CUDA_SUCCESS;
    auto allocate = [&] {
      CUdeviceptr address = 0;
      use_device(0);
      result = cuMemAlloc_v2(&address, 4);
    };
    CUgraph graph = nullptr;
    EXPECT_OK(cuStreamBeginCapture_v2(stream, mode));
    elsewhere ? std::thread(allocate).join() : allocate();
    EXPECT_EQ(cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS, result == CUDA_SUCCESS);
    return result == CUDA_SUCCESS;
  };
  EXPECT_FALSE(may_allocate(CU_STREAM_CAPTURE_MODE_GLOBAL, true));
  EXPECT_FALSE(may_allocate(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, false));
  EXPECT_TRUE(may_allocate(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, true));
  EXPECT_TRUE(may_allocate(CU_STREAM_CAPTURE_MODE_RELAXED, false));
}

TEST_F(Driver, ThreadsMayLaunchAtTheSameTime) {
  load_adder();
  arguments[1] = 1;
  EXPECT_OK(cuMemsetD8Async(buffer, 0, 4, nullptr));
  auto work = [&] {
    use_device(0);
    CUstream own = std::bit_cast<CUstream>(CU_STREAM_PER_THREAD);
    for (int i = 0; i < 500; i++) EXPECT_EQ(launch_on(own), "");
  };
  std::thread other(work);
  work();
  other.join();
  EXPECT_THAT(words(1), ElementsAre(1000));
}

}  // namespace
}  // namespace stand_in

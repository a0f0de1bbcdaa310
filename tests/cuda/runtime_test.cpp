// What the runtime asks of the CUDA driver: streams, graphs, devices, the workspace, and failures.
#include <thread>

#include "normkiln/normkiln.hpp"
#include "tests/cuda/fixtures.h"
#include "tests/stand_in/driver.h"

namespace normkiln::tests {
namespace {

using testing::AnyOf;
using testing::Each;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::IsNan;
using namespace stand_in;

// A forward and a backward, whose statistics the backward computes again.
struct Step {
  Step(const Gpu &gpu, const Problem &problem, void *stream = nullptr)
      : forward(gpu, problem.forward_args(), library_dispatch()),
        backward(gpu, without_statistics(problem.backward_args()), library_dispatch()) {
    forward.context.stream = backward.context.stream = stream;
  }

  static normkiln_backward_args without_statistics(normkiln_backward_args args) {
    args.mean = args.rstd = {};
    return args;
  }
  void launch() const {
    expect_ok(forward.args.call(&forward.context));
    expect_ok(backward.args.call(&backward.context));
  }
  void download() const { forward.download(), backward.download(); }

  OnGpu forward;
  OnGpu backward;
};

CUstream new_stream() {
  CUstream stream = nullptr;
  EXPECT_EQ(cuStreamCreate(&stream, CU_STREAM_DEFAULT), 0);
  return stream;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_EQ(cuCtxGetCurrent(&context), 0);
  return context;
}

TEST(CudaRuntime, AfterTheFirstCallItOnlyLaunchesAndOnlyOnTheCallersStream) {
  const Gpu gpu;
  CUstream stream = new_stream();
  for (const int64_t width : {768, 16384}) {
    const Problem problem(NORMKILN_F32, 7, width);
    const Step step(gpu, problem, stream);
    step.launch();
    clear_log();
    step.launch();
    const Log log = read_log();
    EXPECT_THAT(log.calls,
                Each(AnyOf("cuCtxPushCurrent_v2", "cuStreamGetCtx_v2", "cuLaunchKernelEx", "cuCtxPopCurrent_v2")));
    EXPECT_EQ(log.launches.size(), 4);
    EXPECT_THAT(log.launches, Each(Field(&Launch::stream, stream)));
  }
}

TEST(CudaRuntime, AGraphReplayedWithNewDataEqualsTheDirectCall) {
  const Gpu gpu;
  CUstream stream = new_stream();
  Problem replayed(NORMKILN_BF16, 37, 520), direct(NORMKILN_BF16, 37, 520);
  const Step step(gpu, replayed, stream);
  step.launch();
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ASSERT_EQ(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), 0);
  step.launch();
  ASSERT_EQ(cuStreamEndCapture(stream, &graph), 0);
  ASSERT_EQ(cuGraphInstantiateWithFlags(&executable, graph, 0), 0);

  direct.make_rows_awkward();
  for (const void *x : {step.forward.args[0].data, step.backward.args[0].data}) {
    ASSERT_EQ(cuMemcpyHtoD_v2(address_of(x), direct.x.data(), direct.x.bytes().size()), 0);
  }
  ASSERT_EQ(cuGraphLaunch(executable, stream), 0);
  step.download();
  run_both_on(gpu, direct);
  EXPECT_TRUE(replayed.same_outputs(direct));
}

TEST(CudaRuntime, OneCallLoadsTheKernelsOfItsWidthForAnyNumberOfRows) {
  for (const auto &[first, second] : {std::pair{1, 99}, {99, 1}}) {
    const Gpu gpu(add_device({}));
    const std::vector kernels = run_on(gpu, Problem(NORMKILN_F16, first, 512).forward_args());
    EXPECT_NE(run_on(gpu, Problem(NORMKILN_F16, second, 512).forward_args()), kernels);
    EXPECT_THAT(read_log().calls, Each(testing::Not(AnyOf("cuLibraryLoadData", "cuKernelGetFunction"))));
  }
}

TEST(CudaRuntime, ACallOnAnotherDeviceLeavesTheCurrentContext) {
  const Problem problem(NORMKILN_F32, 9, 100);
  const Gpu second(1);
  const Step step(second, problem, new_stream());
  for (CUcontext current : {static_cast<CUcontext>(Gpu(0).device->context), CUcontext{}}) {
    ASSERT_EQ(cuCtxSetCurrent(current), 0);
    clear_log();
    step.launch();
    EXPECT_THAT(read_log().launches, Each(Field(&Launch::device, 1)));
    EXPECT_EQ(current_context(), current);
  }
  ASSERT_EQ(cuCtxSetCurrent(second.device->context), 0);
  step.download();
  EXPECT_TRUE(keeps_promises(problem));
}

TEST(CudaRuntime, ADefaultStreamIsThatOfTheCurrentContextIfThatIsOnTheDevice) {
  const Gpu gpu;
  for (const uintptr_t stream : {uintptr_t{0}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    for (const int device : {0, 1}) {
      const Problem problem(NORMKILN_F32, 9, 100);
      const Step step(gpu, problem, std::bit_cast<CUstream>(stream));
      CUcontext green = nullptr;
      ASSERT_EQ(cuStreamGetCtx(add_green_stream(device), &green), 0);
      ASSERT_EQ(cuCtxSetCurrent(green), 0);
      clear_log();
      step.launch();
      EXPECT_EQ(read_log().launches.size(), 4);
      EXPECT_THAT(read_log().launches, Each(Field(&Launch::green_context, device == 0 ? green : nullptr)));
      EXPECT_THAT(read_log().launches, Each(Field(&Launch::device, 0)));
      EXPECT_EQ(current_context(), green);
      ASSERT_EQ(cuCtxSetCurrent(gpu.device->context), 0);
      step.download();
      EXPECT_TRUE(keeps_promises(problem));
    }
  }
}

// With handles of its own, so that the threads race to load the kernels whichever tests ran before.
TEST(CudaRuntime, ThreadsInGreenContextsOfTwoNewDevicesLoadEachKernelOnce) {
  std::deque<CudaKernel> copies;
  std::deque<LoadedKernel> handles;
  const EditedLibrary fresh([&](std::vector<Kernel> &kernels) {
    for (Kernel &kernel : kernels) {
      if (kernel.cuda == nullptr) continue;
      copies.emplace_back(*kernel.cuda).loaded = &handles.emplace_back();
      kernel.cuda = &copies.back();
    }
  });
  const std::array devices = {add_device({}), add_device({})};
  const std::array streams = {add_green_stream(devices[0]), add_green_stream(devices[1])};
  CUcontext green = nullptr;  // which the program itself is in meanwhile
  ASSERT_EQ(cuInit(0) | cuStreamGetCtx(streams[0], &green), 0);
  ASSERT_EQ(cuCtxPushCurrent_v2(green), 0);
  clear_log();
  std::vector<std::jthread> threads(6);
  for (size_t i = 0; i < threads.size(); i++) {
    threads[i] = std::jthread([&, i] {
      Problem problem(NORMKILN_F16, 1, 12288);  // whose kernel asks for more shared memory
      set_statistics(problem);
      const Gpu gpu(devices[i % 2]);
      OnGpu on_gpu(gpu, problem.backward_args(), fresh.dispatch());
      on_gpu.context.stream = streams[i % 2];
      for (int turn = 0; turn < 5; turn++) EXPECT_NO_THROW(on_gpu.launch());
      on_gpu.download();
      EXPECT_TRUE(keeps_promises(problem, Pass::kBackward));
    });
  }
  threads.clear();
  EXPECT_EQ(cuCtxPopCurrent_v2(&green), 0);
  EXPECT_THAT(std::ranges::count(read_log().calls, "cuLibraryLoadData"), AnyOf(1, 2));  // the second adds up the sums
  EXPECT_EQ(std::ranges::count(read_log().calls, "cuKernelSetAttribute"), 2);
  EXPECT_EQ(std::ranges::count(read_log().calls, "cuDevicePrimaryCtxRetain"), 2);
}

TEST(CudaRuntime, LaunchesOverlapOnSm90IfTheDriverCanCaptureThat) {
  const auto launches_on = [](int device) {
    const Gpu gpu(device);
    const Problem problem(NORMKILN_BF16, 5, 96);
    const Step step(gpu, problem);
    clear_log();
    step.launch();
    step.download();
    EXPECT_TRUE(keeps_promises(problem));
    return read_log().launches;
  };
  EXPECT_THAT(launches_on(0), Each(Field(&Launch::overlaps, true)));
  EXPECT_THAT(launches_on(1), Each(Field(&Launch::overlaps, false)));
  set_driver_version(12020);
  EXPECT_THAT(launches_on(add_device({})), Each(Field(&Launch::overlaps, false)));
  set_driver_version(12030);
}

class CudaFailures : public testing::Test {
 protected:
  void expect_refusal(normkiln_status status, const std::string &message) const {
    CUcontext before = current_context();
    clear_log();
    EXPECT_EQ(call_.args.call(&call_.context), status);
    EXPECT_THAT(normkiln_last_error(), HasSubstr(message));
    EXPECT_THAT(read_log().launches, IsEmpty());
    EXPECT_EQ(current_context(), before);
  }

  Gpu gpu_;
  Problem problem_{NORMKILN_F32, 9, 100};
  OnGpu call_{gpu_, problem_.backward_args(), library_dispatch()};
};

TEST_F(CudaFailures, AFailedLaunchGivesAStatusAndTheKernelsName) {
  fail_next_launch(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  expect_refusal(NORMKILN_DEVICE_ERROR, "launching normkiln_layer_norm_backward_f32_cuda");
  EXPECT_THAT(normkiln_last_error(), HasSubstr("CUDA error 701"));
  fail_next_launch(CUDA_ERROR_OUT_OF_MEMORY);
  expect_refusal(NORMKILN_OUT_OF_MEMORY, "CUDA error 2");
  EXPECT_EQ(call_.args.call(&call_.context), NORMKILN_OK);
}

TEST_F(CudaFailures, AnOldOrMissingDeviceIsRefused) {
  call_.context.device_index = 2;
  expect_refusal(NORMKILN_UNSUPPORTED, "CUDA device 2 is sm_75; expected sm_80 or later");
  for (const int index : {-1, 99, 1000}) {
    call_.context.device_index = index;
    expect_refusal(NORMKILN_INVALID_ARGUMENT, "device_index is " + std::to_string(index) + "; expected 0 to ");
  }
}

TEST_F(CudaFailures, AStreamOfAnotherDeviceIsAnError) {
  ASSERT_EQ(cuCtxPushCurrent_v2(Gpu(1).device->context), 0);
  call_.context.stream = new_stream();
  ASSERT_EQ(cuCtxSetCurrent(gpu_.device->context), 0);
  expect_refusal(NORMKILN_DEVICE_ERROR, "context.stream is on CUDA device 1; expected it on device_index, 0");
  call_.context.stream = add_green_stream(1);
  expect_refusal(NORMKILN_DEVICE_ERROR, "context.stream is on CUDA device 1");
}

TEST_F(CudaFailures, SumsOverTheRowsNeedAWorkspace) {
  call_.context.workspace_size--;
  expect_refusal(NORMKILN_INVALID_ARGUMENT, "but this call needs");
  call_.context.workspace = nullptr;
  call_.context.workspace_size = 0;
  expect_refusal(NORMKILN_INVALID_ARGUMENT, "the workspace is null, but this call needs");
  call_.download();
  EXPECT_THAT(values_of(problem_.dx), Each(IsNan()));
  for (const int i : call_.args.signature().summed) call_.args.set(i, {});
  EXPECT_EQ(call_.args.call(&call_.context), NORMKILN_OK);
}

TEST_F(CudaFailures, TooManySeparateDimensionsAreRefused) {
  const std::vector<int64_t> shape(50, 2), strides(50, 3);
  normkiln_backward_args args = problem_.backward_args();
  args.weight = {};
  args.dweight = args.dbias = {};
  args.x = args.dy = {nullptr, NORMKILN_F32, 50, shape.data(), strides.data()};
  args.mean = args.rstd = {nullptr, NORMKILN_F32, 49, shape.data(), strides.data()};
  args.dx = {nullptr, NORMKILN_F32, 50, shape.data(), strides.data()};
  call_.args = args;
  expect_refusal(NORMKILN_UNSUPPORTED, "the limit on CUDA is 213");
}

TEST(CudaRuntime, AWorkspaceOfAnyAlignmentGivesTheSameBits) {
  const Gpu gpu;
  const Problem aligned(NORMKILN_F32, 70, 256);
  run_both_on(gpu, aligned);
  for (const size_t lead : {1, 20}) {
    const Problem problem(NORMKILN_F32, 70, 256);
    Step step(gpu, problem);
    const DeviceMemory workspace(gpu, lead + step.backward.context.workspace_size);
    step.backward.context.workspace = workspace.pointer(lead);
    step.launch();
    step.download();
    EXPECT_TRUE(problem.same_outputs(aligned));
  }
}

TEST(CudaRuntime, TheCppInterfaceTakesViewsOfDeviceMemoryAndNoTensors) {
  const Gpu gpu;
  const Problem expected(NORMKILN_F32, 6, 40);
  run_both_on(gpu, expected);
  for (const bool keeps_statistics : {false, true}) {
    const Problem problem(NORMKILN_F32, 6, 40);
    const Step step(gpu, problem);
    const auto view = [](const auto &t) {
      return MutableView(const_cast<void *>(static_cast<const void *>(t.data)), t.dtype, {t.shape, t.shape + t.rank});
    };
    const auto f = read_field<normkiln_forward_args>(step.forward.args.data(), 0);
    const auto b = read_field<normkiln_backward_args>(step.backward.args.data(), 0);
    normkiln_context context = step.forward.context;
    const View x = view(f.x), weight = view(f.weight), bias = view(f.bias);
    const LayerNormBackward node =
        keeps_statistics
            ? LayerNormBackward::forward(x, weight, bias, 1e-5, view(f.y), view(f.mean), view(f.rstd), &context)
            : LayerNormBackward::forward(x, weight, bias, 1e-5, view(f.y), &context);
    const DeviceMemory workspace(
        gpu, node.workspace_size(view(b.dy), {}, view(b.dx), view(b.dweight), view(b.dbias), &context));
    context.workspace = workspace.pointer();
    context.workspace_size = workspace.size();
    clear_log();
    node.apply(view(b.dy), view(b.dx), view(b.dweight), view(b.dbias), &context);
    EXPECT_EQ(read_log().launches.size(), keeps_statistics ? 2 : 3);
    step.download();
    EXPECT_EQ(node.outer(), 6);
    EXPECT_TRUE(problem.y.same_bits(expected.y) && problem.dx.same_bits(expected.dx) &&
                problem.dweight.same_bits(expected.dweight));

    const auto is_refused = testing::ThrowsMessage<Error>(HasSubstr("would be CPU memory"));
    EXPECT_THAT([&] { node.apply(view(b.dy), &context); }, is_refused);
    EXPECT_THAT([&] { LayerNorm(40).forward(x, view(f.y), &context); }, is_refused);
    EXPECT_NO_THROW(LayerNorm(40, 1e-5, false).forward(x, view(f.y), &context));
  }
}

}  // namespace
}  // namespace normkiln::tests

// Which CUDA kernel a call gets, and what that kernel does to memory. `normkiln check` tries each on awkward values.
#include <set>

#include "tests/cuda/fixtures.h"

namespace normkiln::tests {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Sizes = std::vector<int64_t>;

class EveryCudaKernel : public testing::TestWithParam<const Kernel *> {
 protected:
  static const Conditions &conditions() { return GetParam()->conditions; }

  // The widest that no earlier kernel takes, with a ragged last chunk where there is a choice.
  static int64_t width() {
    const Conditions &c = conditions();
    if (c.access == Access::kGeneral) return c.form.channels_first != 0 ? 200 : 4104;
    const std::span family = library_dispatch().family(Target::kCuda, c.pass, c.dtype, c.form);
    int64_t width = is_resident() ? c.width.max - 1 : c.width.min + 4200;
    const int64_t rows = is_follower(c) ? 1 : 1000;
    while (width > 1 && &select_for_rows(family, select_cuda(family, width), width, rows, kGpus.front()) != GetParam())
      width--;
    return width;
  }

  static bool is_resident() {
    return conditions().access != Access::kGeneral && holds_a_row(conditions(), GetParam()->cuda->launch.row_threads);
  }

  // Each block of a backward gets more than one step, on the stand-in's four multiprocessors, and the last is ragged.
  static int64_t rows() {
    if (conditions().form.channels_first != 0) return (5 * kWarp) + 5;
    const CudaLaunch launch = launch_for(conditions(), GetParam()->cuda->launch, width());
    int blocks = conditions().pass == Pass::kBackward ? 4 * launch.blocks_at_once : 1;
    const bool has_follower = conditions().access == Access::kVector && width() <= 8192 && !is_follower(conditions());
    if (conditions().pass == Pass::kForward && has_follower) blocks = 64 / launch.rows;
    return (blocks * launch.rows) + launch.rows + (launch.rows > 1 ? 5 : 1);
  }

  void expect_moved_once(const void *tensor, bool written) const {
    const stand_in::Traffic traffic = stand_in::traffic(address_of(tensor));
    const uint64_t bytes = rows() * width() * size_of(conditions().dtype);
    EXPECT_EQ(traffic.bytes_read, written ? 0 : bytes);
    EXPECT_EQ(traffic.bytes_written, written ? bytes : 0);
    EXPECT_EQ(std::max(traffic.most_reads, traffic.most_writes), 1);
    EXPECT_EQ(traffic.narrowest_access, conditions().access == Access::kVector ? 16 : size_of(conditions().dtype));
  }

  static void expect_neighbours(const void *tensor) {
    const stand_in::Traffic traffic = stand_in::traffic(address_of(tensor));
    EXPECT_GT(traffic.neighbourly_bytes, 0.95 * static_cast<double>(traffic.bytes_read + traffic.bytes_written));
  }

  static Problem problem_for(bool residual) {
    const Conditions &c = conditions();
    const bool misaligns = c.access == Access::kGeneral && c.form.channels_first == 0;
    return Problem(c.dtype, rows(), width(), c.dtype, misaligns ? Placement::kOneElementIn : Placement::kStartsAtGuard,
                   {c.form.op, residual, c.form.channels_first != 0 ? rows() : 0});
  }

  void run_and_watch(const Arguments &args) const {
    const OnGpu on_gpu(gpu_, args, library_dispatch());
    TensorSet watched;
    for (const int i : args.signature().elements) watched.add(i, args[i].data != nullptr);
    for (const int i : watched) stand_in::watch_traffic(address_of(on_gpu.args[i].data));
    stand_in::clear_log();
    expect_ok(on_gpu.args.call(&on_gpu.context));
    on_gpu.download();
    EXPECT_EQ(stand_in::read_log().launches.at(0).kernel, GetParam()->cuda->entry);
    for (const int i : watched) {
      if (conditions().form.channels_first != 0) expect_neighbours(on_gpu.args[i].data);
      if (is_resident()) expect_moved_once(on_gpu.args[i].data, args.signature().written.has(i));
    }
  }

  Gpu gpu_{1};  // the one with the least shared memory
};

std::vector<const Kernel *> pointers_to(std::span<const Kernel> kernels) {
  std::vector<const Kernel *> pointers;
  for (const Kernel &kernel : kernels) pointers.push_back(&kernel);
  return pointers;
}

INSTANTIATE_TEST_SUITE_P(, EveryCudaKernel, testing::ValuesIn(pointers_to(cuda_kernels())),
                         [](const auto &test) { return test.param->name; });

// The stand-in also fails a launch in which one thread reads what another writes.
TEST_P(EveryCudaKernel, IsChosenKeepsThePromisesAndMovesARowInRegistersOnce) {
  for (const bool residual : {false, true}) {
    Problem problem = problem_for(residual);
    if (conditions().pass == Pass::kBackward) set_statistics(problem);
    run_and_watch(problem.arguments(conditions().pass));
    EXPECT_TRUE(keeps_promises(problem, conditions().pass));
  }
}

void for_each_family(const std::function<void(std::span<const Kernel>)> &visit) {
  for (const normkiln_op op : library_ops()) {
    for (const Pass pass : passes_of(op)) {
      for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_F16, NORMKILN_BF16})
        visit(library_dispatch(op).family(Target::kCuda, pass, dtype, {op}));
    }
  }
}

TEST(CudaSelection, NoWidthNeedsTheGeneralKernelAndThoseOfModelsStayInRegisters) {
  for_each_family([](std::span<const Kernel> family) {
    const Neighbours neighbours = signature_of(family[0].conditions).neighbours;
    for (int64_t width = 37; width <= 65536; width += 107) {
      if (neighbours.any() && width % std::max(neighbours.width_multiple(), 2 * kVectorBytes) != 0) continue;
      const Kernel &kernel = select_cuda(family, width);
      const Conditions &c = kernel.conditions;
      ASSERT_EQ(c.access, width * size_of(c.dtype) % 16 == 0 ? Access::kVector : Access::kScalar) << kernel.name;
      if (c.access == Access::kScalar || width > (is_norm(c.form.op) ? 16384 : 4096)) continue;
      ASSERT_TRUE(holds_a_row(c, kernel.cuda->launch.row_threads)) << kernel.name << " at " << width;
    }
  });
}

TEST(CudaSelection, AtMostATenthOfTheLanesIsIdleAtTheWidthsOfModels) {
  for_each_family([](std::span<const Kernel> family) {
    for (const int width : {96, 128, 384, 576, 768, 1152, 1280, 2560, 3584, 4096, 5120, 7168, 8192}) {
      if (fitting(family[0].conditions.form.op, width) != width) continue;
      const Kernel &kernel = select_cuda(family, width);
      // Only 40 columns a thread would fill the lanes there, and the three sums of a rotation would then spill.
      const Conditions &c = kernel.conditions;
      if (width == 576 && c.halves != 0 && c.pass == Pass::kBackward && size_of(c.dtype) == 2) continue;
      const int threads = launch_for(kernel.conditions, kernel.cuda->launch, width).row_threads;
      const int tile = threads * columns_per_thread(kernel.conditions, threads),
                held = (width + tile - 1) / tile * tile;
      EXPECT_LE(10 * (held - width), held) << kernel.name << " holds " << held << " for " << width;
    }
  });
}

// With the same bits as the dense call.
void expect_vectors(const Problem &problem, Pass pass, const Arguments &args, const Problem &dense) {
  const Gpu gpu;
  const Dispatch dispatch = library_dispatch(problem.variant.op, NORMKILN_CUDA);
  stand_in::clear_log();
  run(args, dispatch);
  EXPECT_THAT(stand_in::read_log().launches.at(0).kernel, AllOf(HasSubstr("_cuda_n"), Not(HasSubstr("scalar"))));
  run(dense, pass, dispatch);
  EXPECT_TRUE(problem.outputs(pass).back()->same_bits(*dense.outputs(pass).back()));
}

TEST(CudaSelection, ADyOfStride0TakesVectors) {
  for (const normkiln_dtype dtype : {NORMKILN_F32, NORMKILN_BF16}) {
    for (const int64_t width : {96, 20000}) {
      for (const Sizes &strides : {Sizes{0, 0}, Sizes{1, 0}}) {
        Problem dense(dtype, 5, width), problem(dtype, 5, width);
        for (int64_t i = 0; i < dense.dy.size(); i++) dense.dy.set(i, problem.dy[1 + (i / width * strides[0])]);
        set_statistics(dense), set_statistics(problem);
        normkiln_backward_args args = problem.backward_args();
        args.dy = {problem.dy.data(1), dtype, 2, problem.shape.data(), strides.data()};
        expect_vectors(problem, Pass::kBackward, args, dense);
        EXPECT_TRUE(problem.dweight.same_bits(dense.dweight));
      }
    }
  }
}

TEST(CudaSelection, RowsOfFourDimensionsInAnyOrderTakeVectors) {
  const Sizes shape = {2, 3, 5, 2, 40};
  std::array order = {0, 1, 2, 3};
  do {
    Sizes strides(5, 1);
    int64_t stride = shape[4];
    for (const int d : order) stride *= (strides[d] = stride, shape[d]);
    Problem dense(NORMKILN_F16, 60, 40), problem(NORMKILN_F16, 60, 40);
    for (int64_t row = 0; row < 60; row++) {
      const int64_t at =
          (row / 30 * strides[0]) + (row / 10 % 3 * strides[1]) + (row / 2 % 5 * strides[2]) + (row % 2 * strides[3]);
      std::copy_n(dense.x.data(40 * row), 80, problem.x.data(at));
    }
    normkiln_forward_args args = problem.forward_args();
    args.x = {problem.x.data(), NORMKILN_F16, 5, shape.data(), strides.data()};
    args.y.rank = 5;
    args.y.shape = shape.data();
    expect_vectors(problem, Pass::kForward, args, dense);
  } while (std::ranges::next_permutation(order).found);
}

TEST(CudaSelection, BroadcastColumnsTakeVectors) {
  for (const Sizes &of_scale : {Sizes{2, 1, 1}, Sizes{1, 1, 4}, Sizes{2, 1, 4}, Sizes{1, 3, 1}}) {
    Variant variant = {.op = op_named("adaptive_layer_norm"), .leading = {2, 3, 4}};
    variant.leading_of = {{"scale", of_scale}, {"shift", {1, 3, 1}}};
    const Problem problem(NORMKILN_BF16, 24, 64, NORMKILN_BF16, Placement::kStartsAtGuard, variant);
    for (const Pass pass : kPasses) expect_vectors(problem, pass, problem.arguments(pass), problem);
    EXPECT_TRUE(keeps_promises(problem));
  }
}

// With an eps of 0, the zeros of such a row normalise to NaN.
TEST(CudaShapes, RowsPastTheEndOfABlockAddNothingToAColumnsGradient) {
  for (const int64_t width : {96, 101}) {
    Problem problem(NORMKILN_F16, 3, width, {}, Placement::kStartsAtGuard, {op_named("rms_norm_gemma")});
    problem.eps = 0;
    for (const Pass pass : kPasses) run(problem, pass, library_dispatch(problem.variant.op, NORMKILN_CUDA));
    EXPECT_THAT(values_of(problem["dweight"]), Each(Not(testing::IsNan())));
  }
}

TEST(CudaSelection, TheHeadsOfAPackedQkvStayInRegisters) {
  const Gpu gpu;
  const int64_t tokens = 9, heads = 7, width = 128;
  const Problem dense(NORMKILN_BF16, tokens * heads, width), problem(NORMKILN_BF16, tokens * heads, width);
  run_both_on(gpu, dense);
  const Array packed(NORMKILN_BF16, 3 * dense.x.size());
  for (int64_t token = 0; token < tokens; token++) {
    std::copy_n(dense.x.data(token * heads * width), 2 * heads * width, packed.data(((3 * token) + 1) * heads * width));
  }
  const Sizes shape = {tokens, heads, width}, strides = {3 * heads * width, width, 1};
  normkiln_forward_args f = problem.forward_args();
  normkiln_backward_args b = problem.backward_args();
  f.x = b.x = {packed.data(heads * width), NORMKILN_BF16, 3, shape.data(), strides.data()};
  f.y.rank = b.dy.rank = b.dx.rank = 3;
  f.y.shape = b.dy.shape = b.dx.shape = shape.data();
  EXPECT_THAT(run_on(gpu, f), ElementsAre(HasSubstr("_cuda_n")));
  EXPECT_THAT(run_on(gpu, b), ElementsAre(HasSubstr("_cuda_n"), HasSubstr("totals")));
  EXPECT_TRUE(problem.same_outputs(dense));
}

TEST(CudaShapes, RowCountsAroundTheOldGridLimitAreEquallyRight) {
  for (const int64_t rows : {65535, 65536, 100000}) {
    const Problem problem(NORMKILN_F16, rows, 8, NORMKILN_F32);
    run_both_on(Gpu(), problem);
    EXPECT_TRUE(keeps_promises(problem));
  }
}

TEST(CudaShapes, MoreBlocksThanAGridHoldsTakeSeveralLaunches) {
  const Gpu small_grid(3);
  for (const Placement placement : {Placement::kStartsAtGuard, Placement::kOneElementIn}) {
    const Problem problem(NORMKILN_F32, 70001, 4, {}, placement);
    EXPECT_GT(run_on(small_grid, problem.forward_args()).size(), 1);
    EXPECT_TRUE(keeps_promises(problem, Pass::kForward));
  }
}

TEST(CudaShapes, WideRowsRunWithTheLeastSharedMemory) {
  for (const normkiln_dtype dtype : kDtypes) {
    for (const int64_t width : {16384, 131072}) {
      const Problem problem(dtype, 5, width);
      run_both_on(Gpu(1), problem);
      EXPECT_TRUE(keeps_promises(problem));
    }
  }
}

TEST(CudaShapes, RowsMayBeFartherApartThan32BitsCanCount) {
  const Gpu gpu;
  const int64_t stride = int64_t{1} << 32;
  unsigned long long far = 0;  // filling it would take long
  ASSERT_EQ(gpu.cuMemAlloc_v2(&far, (2 * stride) + 256), 0);
  const Problem dense(NORMKILN_BF16, 2, 64);
  run_on(gpu, dense.forward_args());
  for (const size_t lead : {0, 2}) {
    const Problem problem(NORMKILN_BF16, 2, 64);
    OnGpu on_gpu(gpu, problem.forward_args(), library_dispatch());
    for (const int64_t row : {0, 1}) {
      ASSERT_EQ(gpu.cuMemcpyHtoD_v2(far + lead + (2 * row * stride), dense.x.data(64 * row), 128), 0);
    }
    const Sizes strides = {stride, 1};
    on_gpu.args.set(0, {std::bit_cast<void *>(far + lead), NORMKILN_BF16, 2, problem.shape.data(), strides.data()});
    expect_ok(on_gpu.args.call(&on_gpu.context));
    on_gpu.download();
    EXPECT_TRUE(problem.same_outputs(dense));
  }
  gpu.cuMemFree_v2(far);
}

TEST(CudaShapes, ARowsBitsDoNotDependOnTheNumberOfRowsOrTheDevice) {
  for (const int64_t width : {96, 1001, 2048, 20000}) {
    const Gpu gpu;
    Problem whole(NORMKILN_BF16, 40, width);
    whole.make_rows_awkward();
    run_both_on(gpu, whole);
    for (int64_t row = 0; row < 9; row++) {
      const Problem alone(NORMKILN_BF16, 1, width);
      std::copy_n(whole.x.data(row * width), 2 * width, alone.x.data());
      std::copy_n(whole.dy.data(row * width), 2 * width, alone.dy.data());
      run_both_on(Gpu(1), alone);
      ASSERT_EQ(bytes_of(alone.y, 0, width), bytes_of(whole.y, row * width, width));
      ASSERT_EQ(bytes_of(alone.dx, 0, width), bytes_of(whole.dx, row * width, width));
    }
  }
}

TEST(CudaShapes, FewRowsGetOneAccessForEachThreadAndTheBitsOfMany) {
  const Gpu gpu;
  for (const normkiln_op op : library_ops()) {
    for (const auto &[dtype, width] : {std::pair{NORMKILN_BF16, 256}, {NORMKILN_F16, 1280}, {NORMKILN_F32, 768}}) {
      Problem many = problem_of({op}, dtype, 65, width);
      many.make_rows_awkward();
      EXPECT_THAT(run_on(gpu, many.arguments(Pass::kForward)), ElementsAre(Not(HasSubstr("_m1to64"))));
      const Problem first = problem_of({op}, dtype, 5, width);
      for (const int i : first.signature(Pass::kForward).inputs) {
        const Array &own = first.tensor(Pass::kForward, i);
        std::copy_n(many.tensor(Pass::kForward, i).data(), own.bytes().size(), own.data());
      }
      EXPECT_THAT(run_on(gpu, first.arguments(Pass::kForward)), ElementsAre(HasSubstr("_m1to64"))) << describe(first);
      EXPECT_GE(stand_in::read_log().launches.at(0).block[0] * kVectorBytes,
                width * size_of(dtype) >> first.signature(Pass::kForward).neighbours.halves);
      for (const int i : first.signature(Pass::kForward).outputs()) {
        const Array &own = first.tensor(Pass::kForward, i);
        EXPECT_EQ(bytes_of(own, 0, own.size()), bytes_of(many.tensor(Pass::kForward, i), 0, own.size()))
            << describe(first);
      }
    }
  }
}

// What the kernels read and write of the elements and the workspace, over what any backward has to.
TEST(CudaShapes, ATiledBackwardMovesUnderTwiceTheBytesThatItMust) {
  const Gpu gpu;
  for (const normkiln_op op : library_ops()) {
    if (!has_pass(op, Pass::kBackward)) continue;
    Problem problem = problem_of({op}, NORMKILN_BF16, 24, op == NORMKILN_LAYER_NORM ? 65536 : 20480, NORMKILN_BF16);
    run(problem, Pass::kForward, library_dispatch(op));
    const OnGpu on_gpu(gpu, problem.arguments(Pass::kBackward), library_dispatch(op));
    std::set<uint64_t> watched = {address_of(on_gpu.context.workspace)};
    const Signature &signature = on_gpu.args.signature();
    for (const int i : signature.elements & signature.used_in[NORMKILN_BF16 - 1])
      watched.insert(address_of(on_gpu.args[i].data));
    watched.erase(0);
    for (const uint64_t address : watched) stand_in::watch_traffic(address);
    on_gpu.launch();
    double moved = 0;
    for (const uint64_t address : watched) {
      const stand_in::Traffic traffic = stand_in::traffic(address);
      moved += static_cast<double>(traffic.bytes_read + traffic.bytes_written);
    }
    const double times = moved / static_cast<double>(problem.bytes_moved(Pass::kBackward));
    EXPECT_THAT(times, AllOf(testing::Ge(0.9), testing::Lt(is_norm(op) ? 2 : 2.5))) << name_of(op);
  }
}

TEST(CudaShapes, ATiledBackwardOfFewRowsStillFillsALargeGpu) {
  Problem problem(NORMKILN_BF16, 30, 20480);
  set_statistics(problem);
  run_on(Gpu(stand_in::add_device({.multiprocessors = 132})), problem.backward_args());
  EXPECT_EQ(stand_in::read_log().launches.at(1).grid[0], 130);
  EXPECT_TRUE(keeps_promises(problem, Pass::kBackward));
}

TEST(CudaShapes, SubnormalsAreNotFlushed) {
  Problem problem(NORMKILN_F32, 1, 64);
  problem.weight.fill(1e-40);
  problem.bias = Array();
  run_on(Gpu(), problem.forward_args());
  EXPECT_THAT(values_of(problem.y), Each(testing::Ne(0)));
  EXPECT_TRUE(keeps_promises(problem, Pass::kForward));
}

}  // namespace
}  // namespace normkiln::tests

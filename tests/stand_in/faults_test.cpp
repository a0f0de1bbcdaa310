// Each mistake that a kernel can make is caught, and its nearest correct neighbour is not.
#include <thread>

#include "tests/stand_in/fixture.h"

namespace stand_in {
namespace {

using Faults = StandIn;

TEST_F(Faults, AnUnknownInstructionIsRefusedAtLoad) {
  for (std::string instruction :
       {"add.f32 %r0, %r1, %r2", "mul.f64 %d0, %d1, %d2", "add.rn.ftz.f32 %r0, %r1, %r2", "rsqrt.approx.f32 %r0, %r1",
        "div.full.f32 %r0, %r1, %r2", "atom.global.add.u32 %r0, [%mine], 1", "ld.local.b32 %r0, [%mine]",
        "ld.b32 %r0, [%mine]", "ld.global.v4.b64 {%d0, %d1, %d2, %d3}, [%mine]", "add.s32 %r0, %r1"}) {
    EXPECT_THAT(load(kernel_with(instruction + ";")),
                says("INVALID_PTX", "line 10", "unknown instruction " + instruction.substr(0, instruction.find(' '))));
  }
}

TEST_F(Faults, OtherBadTextIsRefusedAtLoad) {
  EXPECT_THAT(run(".local .b8 depot[8];"), says("line 10", "unknown directive .local"));
  EXPECT_THAT(run("mov.b32 %r8, 0;"), says("unknown operand %r8"));
  EXPECT_THAT(run("{ .reg .b32 inner; } mov.b32 inner, 0;"), says("unknown operand inner"));
  EXPECT_THAT(run("bra nowhere;"), says("line 10", "unknown label nowhere"));
  EXPECT_THAT(run("twice: twice:"), says("a second label twice"));
  EXPECT_THAT(run("mov.f32 %r0, 1.5;"), says("expected a number"));
  EXPECT_THAT(run("@%p0 bar.sync 0;"), says("a predicated bar.sync"));
  EXPECT_THAT(run("{"), says("ends too early"));
  EXPECT_THAT(load(".version 9.9"), says("UNSUPPORTED_PTX_VERSION"));
  EXPECT_EQ(run(".shared .b8 more[48896];"), "");
  EXPECT_THAT(run(".shared .b8 more[48897];"), says("static shared memory, over 48 KB"));
  std::string start = ".version 7.8 .target sm_80 .address_size 64 .entry k(.param .align 8 .b8 a";
  EXPECT_EQ(load(start + "[4096]) { ret; }"), "");
  EXPECT_THAT(load(start + "[4097]) { ret; }"), says("parameters, over 4 KB"));
}

TEST_F(Faults, AGlobalAccessMustStayInItsAllocation) {
  EXPECT_EQ(run("st.global.b32 [%mine], %t;", 256), "");
  EXPECT_THAT(run("st.global.b32 [%mine], %t;", 257),
              says("ILLEGAL_ADDRESS", "global access out of bounds", "offset 1024 of an allocation of 1024 bytes",
                   "in k at PTX line 10, thread (256, 0, 0) of block (0, 0, 0)"));
  EXPECT_THAT(run("ld.global.b16 %h0, [%buffer+-2];"), says("out of bounds", "offset -2"));
  EXPECT_EQ(run("setp.lt.u32 %p0, %t, 256; @%p0 ld.global.b32 %r0, [%mine];", 288), "");
  EXPECT_EQ(run("prefetch.global.L2 [%buffer+1023];"), "");
  EXPECT_THAT(run("prefetch.global.L2 [%buffer+1024];"), says("out of bounds"));

  EXPECT_OK(cuMemAlloc_v2(arguments.data(), 15));
  EXPECT_EQ(run("ld.global.b16 %h0, [%buffer+12];"), "");
  EXPECT_THAT(run("ld.global.v2.b64 {%d0, %d1}, [%buffer];"), says("out of bounds"));
  EXPECT_OK(cuMemFree_v2(arguments[0]));
  EXPECT_THAT(run("ld.global.b16 %h0, [%buffer];"), says("out of bounds"));
  arguments[0] = reinterpret_cast<uintptr_t>(this);
  EXPECT_THAT(run("ld.global.b16 %h0, [%buffer];"), says("near no allocation"));
}

TEST_F(Faults, SharedAndParamAccessesMustStayInTheirVariables) {
  EXPECT_EQ(run("st.shared.b32 [%my_shared], %t;", 64, 1, 1024), "");
  EXPECT_THAT(run("st.shared.b32 [%my_shared], %t;", 65, 1, 1024), says("shared access out of bounds", "thread (64,"));
  EXPECT_EQ(run("st.shared.b32 [dynamic+96], %t;", 1, 1, 100), "");
  EXPECT_THAT(run("st.shared.b32 [dynamic+96], %t;", 1, 1, 99), says("shared access out of bounds"));
  std::string indexed = "mov.b64 %d0, arguments; mad.wide.u32 %d0, %t, 4, %d0; ld.param.b32 %r0, [%d0];";
  EXPECT_EQ(run(indexed, 4), "");
  EXPECT_THAT(run(indexed, 5), says("param access out of bounds", "thread (4,"));
}

TEST_F(Faults, AnAccessMustBeAlignedToItsWholeSize) {
  for (const char *access : {"ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%buffer+8];", "st.global.b16 [%buffer+1], %h0;",
                             "st.shared.b64 [fixed+4], %d0;", "ld.param.b32 %r0, [arguments+2];",
                             ".shared .align 4 .b8 loose[16]; st.shared.b64 [loose], %d0;"}) {
    EXPECT_THAT(run(access), says("MISALIGNED_ADDRESS", "line 10")) << access;
  }
}

TEST_F(Faults, NeighbouringBytesDoNotRace) {
  const std::string own_byte = "cvt.u64.u32 %d0, %t; add.s64 %d0, %d0, %buffer; st.global.b8 [%d0], %h0;";
  EXPECT_EQ(run(own_byte, 4), "");
  EXPECT_THAT(run(own_byte + "ld.global.b16 %h0, [%buffer];", 2), says("race"));
  EXPECT_THAT(run("st.global.b8 [%buffer+1], %h0;", 2), says("race"));
}

TEST_F(Faults, SharedMemoryMustBeWrittenByTheBlockThatReadsIt) {
  EXPECT_THAT(run("st.shared.b16 [fixed], %h0; ld.shared.b32 %r0, [fixed];"), says("unwritten shared memory"));
  EXPECT_THAT(run("setp.eq.u32 %p0, %b, 0; @%p0 st.shared.b32 [fixed], 1; ld.shared.b32 %r0, [fixed];", 1, 2),
              says("unwritten shared memory", "block (1,"));
}

TEST_F(Faults, ThreadsNeedABarrierBetweenTheirUsesOfSharedMemory) {
  std::string write = "st.shared.b32 [%my_shared], %t;", read = "ld.shared.b32 %r0, [fixed];", bar = "bar.sync 0;";
  EXPECT_EQ(run(write + bar + read + bar + write, 64, 2), "");
  EXPECT_THAT(run(write + read, 2), says("shared-memory race: reads what thread 0 of the block wrote", "thread (1,"));
  EXPECT_THAT(run(write + bar + read + write, 2), says("shared-memory race: writes what other threads read"));
  EXPECT_THAT(run("st.shared.b32 [fixed], %t;", 2),
              says("shared-memory race: writes what thread 0 of the block wrote"));
  // The writer is also the last to read.
  EXPECT_THAT(run(write + bar + read + "setp.eq.u32 %p0, %t, 63; @%p0 st.shared.b32 [fixed], 0;", 64), says("race"));
}

TEST_F(Faults, ThreadsMustNotRaceInGlobalMemory) {
  std::string write = "st.global.b32 [%mine], %t;", read = "ld.global.b32 %r0, [%buffer];";
  EXPECT_EQ(run(write + "bar.sync 0;" + read, 64), "");
  EXPECT_EQ(run(read, 64, 2), "");
  EXPECT_THAT(run(write + read, 64), says("global-memory race: reads what thread 0"));
  EXPECT_THAT(run(write + "bar.sync 0;", 1, 2), says("global-memory race: writes what another block wrote"));
  EXPECT_THAT(run(read + "bar.sync 0; setp.eq.u32 %p0, %b, 1; @%p0 " + write, 1, 2), says("another block read"));
}

TEST_F(Faults, AWideAndANarrowAccessRaceWhereTheyOverlap) {
  std::string wide = "st.global.v2.b64 [%buffer+512], {%d0, %d1};", first = "setp.eq.u32 %p0, %t, 0; @%p0 ";
  EXPECT_EQ(run(first + wide + "@!%p0 ld.global.b16 %h0, [%buffer+528];", 2), "");
  EXPECT_THAT(run(first + wide + "@!%p0 ld.global.b16 %h0, [%buffer+526];", 2), says("race"));
  EXPECT_THAT(run(first + "ld.global.b16 %h0, [%buffer+526]; @!%p0 " + wide, 2), says("race"));
}

TEST_F(Faults, ALaunchMustNotWriteWhatItLoadsThroughTheReadOnlyCache) {
  std::string write = "st.global.b32 [%mine], 1;", read = "ld.global.b32 %r0, [%mine];";
  std::string read_nc = "ld.global.nc.L1::no_allocate.b32 %r0, [%mine];";
  EXPECT_EQ(run(write), "");
  EXPECT_EQ(run(read_nc), "");
  EXPECT_EQ(run(read + write), "");
  EXPECT_THAT(run(write + read_nc), says("a .nc load"));
  EXPECT_THAT(run(read_nc + "bar.sync 0;" + read + write), says("a .nc load"));
}

TEST_F(Faults, AllThreadsMustReachABarrier) {
  EXPECT_THAT(run("setp.eq.u32 %p0, %t, 5; @%p0 ret; bar.sync 0;", 32),
              says("not all threads reach a barrier", "has returned", "line 10, thread (5,"));
  EXPECT_THAT(run("setp.lt.u32 %p0, %t, 32; @%p0 ret; bar.red.or.pred %p1, 0, %p0;", 64),
              says("barrier", "thread (0,"));
  EXPECT_THAT(run("setp.ge.u32 %p0, %t, 32; @%p0 bra other; bar.sync 0; ret;\nother: bar.sync 0;", 64),
              says("barrier", "waits at line 11", "thread (32,"));
  EXPECT_THAT(run("bar.sync 1;"), says("only barrier 0"));
}

TEST_F(Faults, AllLanesMustReachAShuffleOrVote) {
  for (std::string exchange : {"shfl.sync.bfly.b32 %r0, %t, 1, 31, ", "vote.sync.any.pred %p1, %p0, "}) {
    std::string skip = "setp.ge.u32 %p0, %t, 32; @%p0 bra after;", rest = exchange + "-1; after:";
    EXPECT_EQ(run(skip + rest, 64), "");
    EXPECT_THAT(run("setp.eq.u32 %p0, %t, 7; @%p0 bra after;" + rest, 32), says("shuffle or vote", "thread (7,"));
    EXPECT_THAT(run(rest, 48), says("the warp is not whole"));
    EXPECT_THAT(run(exchange + "0xffff;", 32), says("only for the full mask"));
  }
}

TEST_F(Faults, ALaunchMustFitTheDeviceAndTheKernel) {
  ASSERT_EQ(load(kernel_with("")), "");
  EXPECT_EQ(launch({32, 32, 1}), "");
  EXPECT_THAT(launch({32, 33, 1}), says("INVALID_VALUE", "over 1024 threads"));
  EXPECT_THAT(launch({1, 1, 65}), says("a block of (1, 1, 65)"));
  EXPECT_THAT(launch({1, 1, 1}, {0, 1, 1}), says("a grid of (0, 1, 1)"));
  EXPECT_THAT(launch({1, 1, 1}, {1, 65536, 1}), says("a grid of (1, 65536, 1)"));
  ASSERT_EQ(load(kernel_with("", ".maxntid 64, 1, 1 .minnctapersm 2")), "");
  EXPECT_EQ(launch({8, 8, 1}), "");
  EXPECT_THAT(launch({65, 1, 1}), says(".maxntid"));
  ASSERT_EQ(load(kernel_with("", ".reqntid 16, 4")), "");
  EXPECT_EQ(launch({16, 4, 1}), "");
  EXPECT_THAT(launch({64, 1, 1}), says(".reqntid"));
  use_device(3);
  EXPECT_EQ(run("", 1, 1000), "");
  EXPECT_THAT(run("", 1, 1001), says("beyond the device's (1000, 65535, 65535)"));
}

TEST_F(Faults, ALaunchThatOverlapsTheOneInFrontHasToWaitBeforeItReachesMemory) {
  const auto on_sm_90 = [&](const std::string &body) {
    std::string ptx = kernel_with(body);
    EXPECT_EQ(load(ptx.replace(ptx.find("sm_80"), 5, "sm_90")), "");
    return launch();
  };
  overlap.value[0] = 1;
  EXPECT_THAT(run("griddepcontrol.wait;"), says("needs sm_90"));
  EXPECT_EQ(on_sm_90("griddepcontrol.wait; griddepcontrol.launch_dependents; ld.global.b32 %r0, [%mine];"), "");
  EXPECT_THAT(on_sm_90("ld.global.b32 %r0, [%mine]; griddepcontrol.wait;"), says("before that has ended"));
  EXPECT_THAT(on_sm_90("griddepcontrol.wait; ld.global.nc.b32 %r0, [%mine];"), says("before that has ended"));
}

TEST_F(Faults, AGreenContextIsCurrentInOneThreadAndTakesNoOthersFunction) {
  CUstream stream = add_green_stream(0);
  CUcontext green = nullptr;
  ASSERT_EQ(load(kernel_with("")), "");
  EXPECT_THAT(launch({1, 1, 1}, {1, 1, 1}, 0, stream), says("not of the stream's green context"));
  EXPECT_OK(cuStreamGetCtx(stream, &green));
  EXPECT_OK(cuCtxPushCurrent_v2(green));
  std::jthread([&] { EXPECT_THAT(told(cuCtxPushCurrent_v2(green)), says("current in another thread")); }).join();
  EXPECT_OK(cuCtxPopCurrent_v2(&green));
}

TEST_F(Faults, SharedMemoryOver48KBNeedsAnOptInWithinTheDevicesLimit) {
  use_device(1);
  constexpr int fixed = 256, most = (99 << 10) - fixed;
  EXPECT_EQ(run("", 1, 1, (48 << 10) - fixed), "");
  EXPECT_THAT(run("", 1, 1, (48 << 10) - fixed + 1), says("dynamic shared memory", "cuKernelSetAttribute"));
  EXPECT_THAT(told(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most + 1, kernel, 1)),
              says("opt-in limit"));
  EXPECT_OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most, kernel, 1));
  EXPECT_EQ(launch({1, 1, 1}, {1, 1, 1}, most), "");
  EXPECT_THAT(launch({1, 1, 1}, {1, 1, 1}, most + 1), says("dynamic shared memory"));
}

}  // namespace
}  // namespace stand_in

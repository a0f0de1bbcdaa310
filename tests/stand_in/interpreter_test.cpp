// Instructions give the answers that the PTX ISA defines.
#include <cfenv>

#include "tests/stand_in/fixture.h"

namespace stand_in {
namespace {

using testing::ElementsAre;

class Instructions : public StandIn {
 protected:
  struct Case {
    const char *instruction;  // its result is %h0, %r0, %d0 or %p0
    uint64_t answer;
  };

  void check(std::initializer_list<Case> cases) {
    for (auto [instruction, answer] : cases) {
      std::string text = instruction;
      char type = text[text.find('%') + 1];
      const char *widen = type == 'h'   ? "cvt.u64.u16 %d0, %h0;"
                          : type == 'r' ? "cvt.u64.u32 %d0, %r0;"
                          : type == 'p' ? "selp.b64 %d0, 1, 0, %p0;"
                                        : "";
      ASSERT_EQ(run(text + ";" + widen + "st.global.b64 [%buffer], %d0;"), "");
      std::vector<uint32_t> halves = words(2);
      uint64_t result = uint64_t{halves[1]} << 32 | halves[0];
      EXPECT_EQ(result, answer) << instruction << " gave 0x" << std::hex << result;
    }
  }

  // Checks the %r0 that each thread is left with.
  template <typename F>
  void check_threads(const std::string &body, unsigned threads, F answer) {
    ASSERT_EQ(run(body + "st.global.b32 [%mine], %r0;", threads), "");
    std::vector<uint32_t> results = words(threads);
    for (uint32_t t = 0; t < threads; t++) EXPECT_EQ(results[t], answer(t)) << body << " in thread " << t;
  }
};

TEST_F(Instructions, PairsAndBytesRoundOnce) {
  check({{"fma.rn.bf16x2 %r0, 0x3f813f80, 0x3f803f80, 0x3b803b80", 0x3f823f80},  // two ties
         {"fma.rn.bf16x2 %r0, 0x3fc00001, 0x3f833f80, 0x00010001", 0x3fc50002},  // just over a tie; subnormals
         {"fma.rn.f16x2 %r0, 0x7bff8000, 0x3c003c00, 0x7bff8000", 0x7c008000},
         {"fma.rn.f16x2 %r0, 0x7c003c00, 0x3c003c00, 0xfc00bc00", 0x7fff0000},
         {"cvt.rni.s32.f32 %r0, 0f40200000", 2},
         {"cvt.rni.s32.f32 %r0, 0fC0600000", 0xfffffffc},
         {"cvt.rni.s32.f32 %r0, 0f7FC00000", 0},
         {"cvt.rni.s32.f32 %r0, 0f7F800000", 0x7fffffff},
         {"cvt.pack.sat.s8.s32.b32 %r0, 300, -300, 0x12345678", 0x56787f80}});
}

TEST_F(Instructions, IntegersWrapAndKeepTheirSign) {
  check({{"add.s16 %h0, 32767, 1", 0x8000},
         {"sub.s32 %r0, 1, 2", 0xffffffff},
         {"mul.lo.s32 %r0, 65537, 65537", 0x20001},
         {"mul.hi.s32 %r0, -1, 2", 0xffffffff},
         {"mul.hi.u32 %r0, -1, 2", 1},
         {"mul.hi.u64 %d0, -1, -1", ~1ULL},
         {"mul.hi.s64 %d0, -1, -1", 0},
         {"mul.wide.s32 %d0, -1, 2", ~1ULL},
         {"mul.wide.u32 %d0, -1, 2", 0x1fffffffe},
         {"mul.wide.u16 %r0, -1, -1", 0xfffe0001},
         {"mad.lo.s64 %d0, 3, 4, -2", 10},
         {"mad.wide.s32 %d0, -3, 4, 0x100000000", 0xfffffff4},
         {"div.s32 %r0, -7, 2", 0xfffffffd},
         {"div.u32 %r0, -7, 2", 0x7ffffffc},
         {"div.s64 %d0, 0x8000000000000000, -1", 1ULL << 63},
         {"rem.s32 %r0, -7, 2", 0xffffffff},
         {"min.s32 %r0, -1, 1", 0xffffffff},
         {"min.u32 %r0, -1, 1", 1},
         {"max.s64 %d0, -1, 1", 1},
         {"neg.s16 %h0, 1", 0xffff},
         {"abs.s32 %r0, -5", 5},
         {"setp.lt.s32 %p0, -1, 1", 1},
         {"setp.lt.u32 %p0, -1, 1", 0},
         {"setp.ne.b64 %p0, 0x100000000, 0", 1},
         {"cvt.s64.s32 %d0, 0x80000000", 0xffffffff80000000},
         {"cvt.u64.u32 %d0, -1", 0xffffffff},
         {"cvt.s32.s8 %r0, 0x180", 0xffffff80}});
}

TEST_F(Instructions, BitsAreShiftedAndPickedAsDefined) {
  check({{"and.b32 %r0, 12, 10", 8},
         {"or.b32 %r0, 12, 10", 14},
         {"xor.b32 %r0, 12, 10", 6},
         {"not.b16 %h0, 1", 0xfffe},
         {"and.pred %p0, -1, 0", 0},
         {"or.pred %p0, -1, 0", 1},
         {"xor.pred %p0, -1, 1", 0},
         {"not.pred %p0, -1", 0},
         {"shl.b32 %r0, 3, 31", 0x80000000},
         {"shl.b64 %d0, 1, 64", 0},
         {"shr.u32 %r0, -1, 32", 0},
         {"shr.s32 %r0, -8, 1", 0xfffffffc},
         {"shr.s64 %d0, -8, 200", ~0ULL},
         {"shf.l.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40", 0xbcdef012},
         {"shf.r.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40", 0xf0123456},
         {"shf.l.clamp.b32 %r0, 0x12345678, 0x9abcdef0, 40", 0x12345678},
         {"shf.r.clamp.b32 %r0, 0x12345678, 0x9abcdef0, 40", 0x9abcdef0},
         {"bfe.u32 %r0, 0xabcd, 4, 8", 0xbc},
         {"bfe.s32 %r0, 0xabcd, 4, 8", 0xffffffbc},
         {"bfe.s32 %r0, 0x80000000, 28, 8", 0xfffffff8},
         {"bfe.s64 %d0, -1, 4, 0", 0},
         {"bfi.b32 %r0, 0xfab, 0x11111111, 8, 8", 0x1111ab11},
         {"bfi.b32 %r0, 0xff, 1, 32, 8", 1},
         {"prmt.b32 %r0, 0x33221100, 0x77665544, 0x7610U", 0x77661100},
         {"prmt.b32 %r0, 0x7f80, 0, 0x9880U", 0x00ffff80},
         {"mov.b32 %r0, {0x8001, 0x0002}", 0x00028001},
         {"mov.b64 %d0, {-1, 2}", 0x2ffffffff},
         {"mov.b32 {%h0, _}, 0x12345678", 0x5678},
         {"{ .reg .b32 low; mov.b64 {low, %r0}, 0x1234567800000000; } mov.b32 %r1, 0", 0x12345678}});
}

TEST_F(Instructions, FloatsRoundOnceToNearestEvenAndKeepSubnormals) {
  check({{"add.rn.f32 %r0, 0f3F800000, 0f33800000", 0x3f800000},
         {"add.rn.f32 %r0, 0f3F800001, 0f33800000", 0x3f800002},
         {"sub.rn.f32 %r0, 0f00800000, 0f00000001", 0x007fffff},
         {"mul.rn.f32 %r0, 0f00000003, 0f3F000000", 2},
         {"fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000},  // 2^-46, which a rounded product loses
         {"fma.rn.f64 %d0, 0d3FF0000000000001, 0d3FF0000000000001, 0dBFF0000000000002", 0x3970000000000000},
         {"div.rn.f32 %r0, 0f3F800000, 0f40400000", 0x3eaaaaab},
         {"rcp.rn.f64 %d0, 0d4008000000000000", 0x3fd5555555555555},
         {"rcp.rn.f32 %r0, 0f80000000", 0xff800000},
         {"sqrt.rn.f32 %r0, 0f40000000", 0x3fb504f3},
         {"neg.f32 %r0, 0f00000000", 0x80000000},
         {"abs.f64 %d0, 0d8000000000000001", 1}});
}

TEST_F(Instructions, TheCallersRoundingModeIsNeitherUsedNorChanged) {
  std::fesetround(FE_UPWARD);
  check({{"add.rn.f32 %r0, 0f3F800000, 0f33800000", 0x3f800000}});
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

TEST_F(Instructions, NaNsAndZerosFollowTheISA) {
  check({{"sqrt.rn.f32 %r0, 0fBF800000", 0x7fffffff},
         {"sub.rn.f32 %r0, 0f7F800000, 0f7F800000", 0x7fffffff},
         {"min.f32 %r0, 0f7FC00000, 0f3F800000", 0x3f800000},
         {"max.f32 %r0, 0f3F800000, 0f7FC00000", 0x3f800000},
         {"min.NaN.f32 %r0, 0f7FC00000, 0f3F800000", 0x7fffffff},
         {"max.NaN.f32 %r0, 0f3F800000, 0f7FC00000", 0x7fffffff},
         {"min.f32 %r0, 0f80000000, 0f00000000", 0x80000000},
         {"max.f32 %r0, 0f00000000, 0f80000000", 0}});
}

TEST_F(Instructions, ComparisonsAreOrderedUnlessTheySayOtherwise) {
  // Threads 0 to 3 compare 0, 1, 2 and NaN with 1.
  std::string start = "cvt.rn.f32.u32 %r1, %t; setp.eq.u32 %p0, %t, 3; selp.f32 %r1, 0f7FC00000, %r1, %p0; setp.";
  for (std::string row : {"0100 eq", "1010 ne", "1000 lt", "1100 le", "0010 gt", "0110 ge", "1110 num", "0101 equ",
                          "1011 neu", "1001 ltu", "1101 leu", "0011 gtu", "0111 geu", "0001 nan"}) {
    check_threads(start + row.substr(5) + ".f32 %p0, %r1, 0f3F800000; selp.b32 %r0, 1, 0, %p0;", 4,
                  [&](uint32_t t) { return row[t] == '1'; });
  }
}

TEST_F(Instructions, ConversionsRoundTiesToEvenAndSaturate) {
  check({{"cvt.rn.f16.f32 %h0, 0f3F801000", 0x3c00},
         {"cvt.rn.f16.f32 %h0, 0f3F801001", 0x3c01},
         {"cvt.rn.f16.f32 %h0, 0f3F803000", 0x3c02},
         {"cvt.rn.f16.f32 %h0, 0f477FEFFF", 0x7bff},
         {"cvt.rn.f16.f32 %h0, 0f477FF000", 0x7c00},
         {"cvt.rn.f16.f32 %h0, 0fFF800000", 0xfc00},
         {"cvt.rn.f16.f32 %h0, 0fB3000000", 0x8000},
         {"cvt.rn.f16.f32 %h0, 0f33000001", 1},
         {"cvt.rn.f16.f32 %h0, 0f33C00000", 2},
         {"cvt.rn.f16.f32 %h0, 0f387FE000", 0x400},
         {"cvt.rn.f16.f32 %h0, 0fFF800001", 0x7fff},
         {"cvt.rn.bf16.f32 %h0, 0f3F808000", 0x3f80},
         {"cvt.rn.bf16.f32 %h0, 0f3F818000", 0x3f82},
         {"cvt.rn.bf16.f32 %h0, 0f00008001", 1},
         {"cvt.rn.bf16.f32 %h0, 0f7F7FFFFF", 0x7f80},
         {"cvt.rn.bf16.f32 %h0, 0f7F800001", 0x7fff},
         {"cvt.rn.f16x2.f32 %r0, 0f3F800000, 0fC0000000", 0x3c00c000},
         {"cvt.rn.bf16x2.f32 %r0, 0f3F800000, 0fC0000000", 0x3f80c000},
         {"cvt.f32.f16 %r0, 0x8001", 0xb3800000},
         {"cvt.f32.f16 %r0, 0x7bff", 0x477fe000},
         {"cvt.f32.f16 %r0, 0x7c00", 0x7f800000},
         {"cvt.f32.f16 %r0, 0x7c01", 0x7fffffff},
         {"cvt.f32.bf16 %r0, 0x8001", 0x80010000},
         {"setp.lt.f16 %p0, 0xbc00, 0x0001", 1},
         {"setp.lt.f16 %p0, 0xfe00, 0x0001", 0},
         {"copysign.f32 %r0, 0fBF800000, 0f40000000", 0xc0000000},
         {"cvt.f64.f32 %d0, 0f00000001", 0x36a0000000000000},
         {"cvt.rn.f32.f64 %r0, 0d3FF0000030000000", 0x3f800002},
         {"cvt.rn.f32.s32 %r0, -16777217", 0xcb800000},
         {"cvt.rn.f32.u64 %r0, -1", 0x5f800000},
         {"cvt.rzi.s32.f32 %r0, 0fBFF00000", 0xffffffff},
         {"cvt.rzi.s32.f32 %r0, 0f4F000000", 0x7fffffff},
         {"cvt.rzi.u32.f32 %r0, 0fBFF00000", 0},
         {"cvt.rzi.s32.f32 %r0, 0f7FC00000", 0}});
}

TEST_F(Instructions, LoadsAndStoresAreLittleEndianAndExtendByType) {
  arguments[1] = 0x8877665544332211;
  check({{"ld.param.s8 %r0, [arguments+15]", 0xffffff88}, {"ld.param.b16 {%r0}, [arguments+14]", 0x8877}});
  ASSERT_EQ(run("ld.param.v4.b16 {%h0, %h1, %h2, %h3}, [arguments+8];"
                "st.shared.v4.b16 [fixed], {%h3, %h2, %h1, %h0}; ld.shared.v2.b32 {%r0, %r1}, [fixed];"
                "cvta.to.global.u64 %d0, %buffer; st.global.L1::no_allocate.v4.b32 [%d0], {%r0, %r1, 7, %r0};"),
            "");
  EXPECT_THAT(words(5), ElementsAre(0x66558877, 0x22114433, 7, 0x66558877, 0xffffffff));
}

TEST_F(Instructions, ThreadsAreNumberedWithXFirst) {
  // Each thread stores the x and y of its neighbour eight lanes away, and its block's y.
  ASSERT_EQ(load(kernel_with("mad.lo.s32 %r0, %tid.y, 16, %t; shfl.sync.bfly.b32 %r0, %r0, 8, 31, -1;"
                             "mad.lo.s32 %r0, %ctaid.y, 256, %r0; mad.lo.s32 %r1, %ctaid.y, %nctaid.x, %b;"
                             "mad.lo.s32 %r1, %r1, %ntid.y, %tid.y; mad.lo.s32 %r1, %r1, %ntid.x, %t;"
                             "mad.wide.u32 %d0, %r1, 4, %buffer; st.global.b32 [%d0], %r0;")),
            "");
  ASSERT_EQ(launch({8, 4, 1}, {3, 2, 1}), "");
  std::vector<uint32_t> results = words(192);
  for (uint32_t i = 0; i < 192; i++) EXPECT_EQ(results[i], i / 96 * 256 + (i / 8 % 4 ^ 1) * 16 + i % 8) << i;
}

TEST_F(Instructions, ShufflesVotesAndBarriersReachTheRightThreads) {
  check_threads("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", 64, [](uint32_t t) { return t ^ 5; });
  // In segments of 8, a lane may read an earlier segment but not a later one.
  check_threads("shfl.sync.bfly.b32 %r0, %t, 8, 0x181f, -1;", 32, [](uint32_t t) { return t & ~8U; });
  std::string one = "setp.eq.u32 %p0, %t, 40;", result = "selp.b32 %r0, 1, 0, %p0;";
  check_threads(one + "vote.sync.any.pred %p0, %p0, -1;" + result, 96, [](uint32_t t) { return t / 32 == 1; });
  check_threads(one + "bar.red.or.pred %p0, 0, %p0;" + result, 96, [](uint32_t) { return true; });
  check_threads(one + "barrier.red.or.pred %p0, 0, %p0;" + result, 40, [](uint32_t) { return false; });
}

TEST_F(Instructions, LanesPartAndMeetAgainWhateverTheOrderOfTheText) {
  // Thread t sums the odd numbers up to t in a loop, which lies after the shuffle that follows it.
  check_threads(R"(mov.b32 %r0, 0; mov.b32 %r1, %t; bra.uni loop;
      meet: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; barrier.sync 0; bra.uni done;
      next: sub.s32 %r1, %r1, 1;
      loop: .pragma "nounroll"; setp.eq.b32 %p0, %r1, 0; @%p0 bra meet; // a comment
            and.b32 %r2, %r1, 1; setp.eq.b32 %p1, %r2, 1; @!%p1 bra next; /* another */
            add.s32 %r0, %r0, %r1; bra next;
      done:)",
                64, [](uint32_t t) { return (((t ^ 1) + 1) / 2) * (((t ^ 1) + 1) / 2); });
}

}  // namespace
}  // namespace stand_in

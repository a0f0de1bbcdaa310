#include "generators/cuda/ptx_instructions.h"

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler::ptx {

using namespace Halide;
using Internal::Call;

namespace {

// These stay in their order, and where they are.
Expr effect(Type result, const std::string &line, const Values &args) {
  return Call::make(result, line, args, Call::Extern);
}
Expr effect(const std::string &line, const Values &args) { return effect(Handle(), line, args); }

Expr pure(Type result, const std::string &line, const Values &args) {
  return Call::make(result, line, args, Call::PureExtern);
}

std::string operand(int index) { return "$" + std::to_string(index); }

std::string operands(int first, int lanes) {
  if (lanes == 1) return operand(first);
  std::string list = "{" + operand(first);
  for (int lane = 1; lane < lanes; lane++) list += ", " + operand(first + lane);
  return list + "}";
}

// A byte is held in a register of 16 bits.
Expr in_register(const Expr &value) { return value.type().bits() == 8 ? cast<uint16_t>(value) : value; }

std::string suffix(Type type) {
  return (type.is_vector() ? ".v" + std::to_string(type.lanes()) : "") + ".b" + std::to_string(type.bits());
}

}  // namespace

Expr argument(Type type, const Expr &byte_offset) {
  const Expr index = Internal::simplify(cast<uint32_t>(byte_offset) / type.bytes());
  return Internal::Load::make(type, kArguments, index, {}, {}, Internal::const_true(), {});
}

Expr special(const std::string &name) { return pure(UInt(32), "llvm.nvvm.read.ptx.sreg." + name, {}); }

Expr exchange(const Expr &value, const Expr &mask) {
  const auto word = [&](const Expr &own) {
    if (const std::optional<int64_t> known = Internal::as_const_int(mask))
      return effect(own.type(), "shfl.sync.bfly.b32 $0, $1, " + std::to_string(*known) + ", 31, -1;", {own});
    return effect(own.type(), "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", {own, mask});
  };
  if (value.type().bits() == 32) return word(value);
  const Expr bits = reinterpret<uint64_t>(value);
  const Expr low = cast<uint64_t>(word(cast<uint32_t>(bits))), high = cast<uint64_t>(word(cast<uint32_t>(bits >> 32)));
  return reinterpret(value.type(), low | (high << 32));
}

Expr any_in_warp(const Expr &condition) { return effect(Bool(), "vote.sync.any.pred $0, $1, -1;", {condition}); }
Expr barrier() { return effect("bar.sync 0;", {}); }
Expr any_in_block(const Expr &condition) { return effect(Bool(), "bar.red.or.pred $0, 0, $1;", {condition}); }

Expr load(const Expr &when, const Expr &address, const Expr &otherwise, Use use) {
  const Type type = otherwise.type(), held = in_register(otherwise).type();
  const int lanes = type.lanes();
  const std::string line = std::string("ld.global") + (use == Use::kOnce ? ".L1::no_allocate" : "") + suffix(type) +
                           " " + operands(0, lanes);
  if (is_surely(when)) return cast(type, effect(held, line + ", [" + operand(lanes) + "];", {address}));
  return cast(type, effect(held, "@" + operand(lanes) + " " + line + ", [" + operand(lanes + 1) + "];",
                           {when, address, in_register(otherwise)}));
}

Expr store(const Expr &when, const Expr &address, const Expr &value) {
  return effect("@$0 st.global" + suffix(value.type()) + " [$1], " + operands(2, value.type().lanes()) + ";",
                {when, address, in_register(value)});
}

Expr prefetch(const Expr &when, const Expr &address) { return effect("@$0 prefetch.global.L2 [$1];", {when, address}); }

Expr narrow(const Expr &value, normkiln_dtype dtype) {
  if (size_of(dtype) != 2) return compiler::narrow(value, dtype, /*converts_f16=*/true);
  return pure(UInt(16), std::string("cvt.rn.") + name_of(dtype) + ".f32 $0, $1;", {on_the_way_to(dtype, value)});
}

Expr narrow(const Expr &low, const Expr &high, normkiln_dtype dtype) {
  return pure(UInt(32), std::string("cvt.rn.") + name_of(dtype) + "x2.f32 $0, $1, $2;", {high, low});
}

Expr narrow_to_f8(const Expr &low, const Expr &high) {
  return pure(UInt(16), "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", {high, low});
}

Expr wait_for_earlier(bool releases_later) {
  return comment(std::string(kWaitLine) + (releases_later ? " griddepcontrol.launch_dependents;" : ""));
}

Expr disguised(const Expr &word) { return effect(word.type(), "mov.b32 $0, $1;", {word}); }

// sm_80 has no addition of bf16, but a * 1 + b rounds once too.
Expr add_pairs(const Expr &a, const Expr &b, normkiln_dtype dtype) {
  const uint32_t ones = dtype == NORMKILN_F16 ? 0x3c003c00 : 0x3f803f80;
  return pure(UInt(32), std::string("fma.rn.") + name_of(dtype) + "x2 $0, $1, $2, $3;", {a, Expr(ones), b});
}

Expr narrow_to_i8(const Values &values) {
  const auto whole = [&](int i) { return pure(UInt(32), "cvt.rni.s32.f32 $0, $1;", {values[i]}); };
  const std::string pack = "cvt.pack.sat.s8.s32.b32 $0, $1, $2, $3;";
  return pure(UInt(32), pack, {whole(1), whole(0), pure(UInt(32), pack, {whole(3), whole(2), Expr(0U)})});
}

// No block has a depth, but ptxas cannot know. With a constant size it makes four instructions of this one.
Expr element_at(const Expr &address, const Expr &index, int size) {
  return pure(UInt(64), "mad.wide.u32 $0, $1, $2, $3;", {index, special("ntid.z") * size, address});
}

Expr high_product(const Expr &index, const Expr &fraction) {
  return cast<uint32_t>(pure(UInt(64), "mul.hi.u64 $0, $1, $2;", {cast<uint64_t>(index), fraction}));
}

Expr comment(const std::string &line) { return effect(line, {}); }

}  // namespace normkiln::compiler::ptx

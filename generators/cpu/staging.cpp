#include "generators/cpu/staging.h"

namespace normkiln::compiler {

using namespace Halide;
using namespace Halide::Internal;

namespace {

// Between two calls of make_room() come a group, and at the end of a ragged row less than one more.
constexpr int kBurst = 512, kMostOverhang = 2 * kLargestGroup * sizeof(float);

// The buffers of one output. Only the output's own name makes a store stream.
struct Staged {
  explicit Staged(const std::string &output)
      : stage("stage_" + output),
        first_line("first_line_" + output),
        start("start_" + output),
        plain("plain_" + output),
        pointer(Variable::make(Handle(), output)) {}

  // The byte of the output that the stage starts with, which is negative until a line that starts before it has left.
  Expr first_byte() const { return Load::make(Int(64), start, 0, {}, {}, const_true(), {}); }
  Stmt set_first_byte(const Expr &byte) const { return Store::make(start, byte, 0, {}, const_true(), {}); }
  Expr misalignment() const { return cast<int64_t>(reinterpret<uint64_t>(pointer) & (kCacheLine - 1)); }
  Expr is_given() const { return reinterpret<uint64_t>(pointer) != 0; }

  std::string stage, first_line, start, plain;
  Expr pointer;
};

Expr bytes_from(const Expr &first, int count) {
  return count == 1 ? first : Ramp::make(first, make_one(first.type()), count);
}

Expr load_bytes(const std::string &buffer, const Expr &first, int count) {
  return Load::make(UInt(8, count), buffer, bytes_from(first, count), {}, {}, const_true(count), {});
}

Stmt store_bytes(const std::string &buffer, const Expr &first, const Expr &value) {
  const int count = value.type().lanes() * value.type().bytes();
  return Store::make(buffer, Reinterpret::make(UInt(8, count), value), bytes_from(first, count), {}, const_true(count),
                     {});
}

// Writes the output's bytes from `begin` to `end` with normal stores, from a buffer that starts with byte `origin`.
Stmt write_plainly(const Staged &output, const Expr &begin, const Expr &end, const std::string &from,
                   const Expr &origin) {
  const Expr byte = begin + cast<int64_t>(Variable::make(Int(32), "byte"));
  return For::make("byte", 0, cast<int32_t>(end - begin), ForType::Serial, Partition::Never, DeviceAPI::None,
                   store_bytes(output.plain, byte, load_bytes(from, byte - origin, 1)));
}

}  // namespace

Stmt Staging::copy(const std::string &to, const Expr &to_byte, const std::string &from, int from_byte,
                   int bytes) const {
  std::vector<Stmt> stores;
  for (int done = 0; done < bytes; done += vector_bytes_)
    stores.push_back(store_bytes(to, to_byte + done, load_bytes(from, from_byte + done, vector_bytes_)));
  return Block::make(stores);
}

Stmt Staging::store(const std::string &output, const Expr &index, const Expr &value) {
  const Staged staged(output);
  return store_bytes(staged.stage, (cast<int64_t>(index) * value.type().bytes()) - staged.first_byte(), value);
}

Stmt Staging::make_room(const std::string &output, Type element, const Expr &index, int columns) {
  element_bytes_[output] = element.bytes();
  const Staged staged(output);
  const Expr first = staged.first_byte();
  const Stmt burst = Block::make(IfThenElse::make(first < 0, copy(staged.first_line, 0, staged.stage, 0, kCacheLine),
                                                  copy(output, first, staged.stage, 0, kCacheLine)),
                                 copy(output, first + kCacheLine, staged.stage, kCacheLine, kBurst - kCacheLine));
  const Stmt rest = copy(staged.stage, 0, staged.stage, kBurst, 2 * columns * element.bytes());
  return IfThenElse::make(
      (cast<int64_t>(index) * element.bytes()) - first >= kBurst,
      Block::make({IfThenElse::make(staged.is_given(), burst), rest, staged.set_first_byte(first + kBurst)}));
}

Stmt Staging::around(Stmt kernel) const {
  const auto allocate = [&](const std::string &name, Type type, int count) {
    kernel = Allocate::make(name, type, MemoryType::Stack, {count}, const_true(), kernel);
  };
  const auto size = [](const char *name) { return cast<int64_t>(Variable::make(Int(32), name)); };
  for (const auto &[output, element_bytes] : element_bytes_) {
    const Staged staged(output);
    const Expr first = staged.first_byte(), zero = make_zero(Int(64)), origin = zero - staged.misalignment();
    const Stmt ends = Block::make(
        IfThenElse::make(first > 0 && origin < 0,
                         write_plainly(staged, zero, origin + kCacheLine, staged.first_line, origin)),
        write_plainly(staged, max(first, zero), size("rows") * size("width") * element_bytes, staged.stage, first));
    kernel = Block::make({staged.set_first_byte(origin), kernel,
                          IfThenElse::make(staged.is_given(), LetStmt::make(staged.plain, staged.pointer, ends))});
    allocate(staged.stage, UInt(8), kBurst + kMostOverhang);
    allocate(staged.first_line, UInt(8), kCacheLine);
    allocate(staged.start, Int(64), 1);
  }
  return kernel;
}

}  // namespace normkiln::compiler

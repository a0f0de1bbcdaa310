// A kernel, decoded from PTX.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/stand_in/memory.h"

namespace stand_in {

// Every operand is the number of a register: immediates and the addresses of variables have registers of their own.
using Register = uint32_t;

// x, y and z follow each other. Nothing reads `sink`.
enum SpecialRegister : Register { tid = 0, ntid = 3, ctaid = 6, nctaid = 9, sink = 12, first_free_register };

using Compute = void (*)(Lanes &result, const Lanes *registers, const Register *sources);

// From `shuffle` on, a thread waits at the instruction for others.
enum class Kind {
  compute,
  unpack,
  load,
  store,
  prefetch,
  wait_for_earlier,
  release_later,
  branch,
  shuffle,
  vote,
  barrier,
  barrier_or,
  end
};

// What an opcode does.
struct Form {
  Kind kind = Kind::end;
  Compute compute = nullptr;
  Space space = Space::global;
  Access access = Access::read;
  unsigned element_bytes = 0, elements = 0;
  bool is_signed = false;
};

struct Instruction : Form {
  std::array<Register, 5> operands{};  // as written, without braces
  std::optional<Register> guard;
  bool guard_negated = false;
  bool has_label = false;
  int64_t offset = 0;   // of an address
  uint32_t target = 0;  // of a branch
  uint32_t rank = 0;    // in reverse postorder, so that a join comes after the paths to it
  int line = 0;
};

struct Variable {
  uint64_t address = 0, size = 0;
};

constexpr int default_shared_limit = 48 << 10;

struct Kernel {
  std::string name;
  int major = 8;                  // of its target
  std::vector<Instruction> code;  // the last is Kind::end, to which `ret` branches
  Register registers = first_free_register;
  Register lasting_registers = 0;  // come first; each of the others is written before it is read
  std::vector<std::pair<Register, uint64_t>> constants;
  std::vector<Variable> parameters, shared;
  uint64_t static_shared_bytes = 0;
  uint64_t dynamic_shared_address = 0;
  std::optional<Dim3> maxntid, reqntid;
};

// `spelling` is an opcode and the shape of its operands, such as "ld.global.v2.b32 {rr}[r]". Null if it is unknown.
const Form *find_form(const std::string &spelling);

std::vector<Kernel> parse_ptx(std::string_view text);

// Lets values with short lives take turns in few registers. One that may be read unwritten keeps its own.
void share_registers(Kernel &kernel);

using Arguments = std::vector<std::vector<uint8_t>>;

// Returns the number of instructions that its warps ran. One launch at a time, in the whole process.
uint64_t interpret(const Kernel &kernel, const Launch &launch, const Arguments &arguments, AddressSpace &global);

}  // namespace stand_in

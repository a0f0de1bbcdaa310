// LLVM gives each value a register of its own, and a block's would not fit the host's caches.
#include <algorithm>

#include "tests/stand_in/kernel.h"

namespace stand_in {
namespace {

unsigned results_of(const Instruction &instruction) {
  if (instruction.guard) return 0;  // it may leave them as they were
  return instruction.kind == Kind::compute ? 1 : instruction.kind == Kind::load ? instruction.elements : 0;
}

// Visits the sources before the results.
void for_each_register(Instruction &instruction, const auto &visit) {
  if (instruction.guard) visit(*instruction.guard, false);
  for (size_t i = instruction.operands.size(); i-- > 0;) visit(instruction.operands[i], i < results_of(instruction));
}

}  // namespace

void share_registers(Kernel &kernel) {
  struct Life {
    size_t first = SIZE_MAX, last = 0;
    bool is_short = false;  // it is written first, and ends before the next branch or label
    Register number = 0;
  };
  std::vector<Life> lives(kernel.registers);
  for (size_t pc = 0, start = 0; pc < kernel.code.size(); pc++) {
    if (kernel.code[pc].has_label || (pc > 0 && kernel.code[pc - 1].kind == Kind::branch)) start = pc;
    for_each_register(kernel.code[pc], [&](Register r, bool is_result) {
      Life &life = lives[r];
      if (life.first == SIZE_MAX) life = {pc, pc, is_result && r >= first_free_register};
      life.last = pc;
      life.is_short &= life.first >= start;
    });
  }
  kernel.registers = 0;
  for (Life &life : lives) {
    if (!life.is_short) life.number = kernel.registers++;
  }
  kernel.lasting_registers = kernel.registers;
  for (auto &constant : kernel.constants) constant.first = lives[constant.first].number;
  std::vector<Register> unused;
  for (size_t pc = 0; pc < kernel.code.size(); pc++) {
    std::vector<Register> ending;
    for_each_register(kernel.code[pc], [&](Register &r, bool) {
      Life &life = lives[r];
      if (life.is_short && life.number == 0) {
        if (unused.empty()) unused.push_back(kernel.registers++);
        life.number = unused.back();
        unused.pop_back();
      }
      if (life.is_short && life.last == pc && std::ranges::count(ending, life.number) == 0)
        ending.push_back(life.number);
      r = life.number;
    });
    unused.insert(unused.end(), ending.begin(), ending.end());
  }
}

}  // namespace stand_in

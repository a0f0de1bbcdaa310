// Runs the blocks of a launch one after another, and the warps of a block in turn from one barrier to the next.
#include <algorithm>
#include <bit>
#include <cfenv>

#include "tests/stand_in/fault.h"
#include "tests/stand_in/kernel.h"

namespace stand_in {
namespace {

// Lanes of a warp that are at the same instruction.
struct Group {
  uint32_t pc;
  Mask lanes;
};

struct Warp {
  Lanes *registers;
  unsigned first_thread;
  Mask lanes;
  std::vector<Group> groups;
  Mask has_waited = 0;  // for the launch in front
};

// Each lane's bit, with which the host's compiler vectorises the loops over a mask.
constexpr Lanes lane_bits = [] {
  Lanes bits{};
  for (int lane = 0; lane < warp_size; lane++) bits[lane] = uint64_t{1} << lane;
  return bits;
}();

[[gnu::always_inline]] inline Mask lanes_where(const Lanes &values, const auto &holds) {
  uint64_t mask = 0;
  for (int lane = 0; lane < warp_size; lane++) mask |= lane_bits[lane] & -static_cast<uint64_t>(holds(values[lane]));
  return mask;
}

Mask true_lanes(const Lanes &predicate) {
  return lanes_where(predicate, [](uint64_t value) { return value != 0; });
}

[[gnu::always_inline]] inline void assign(Lanes &to, Mask lanes, const auto &value) {
#pragma omp simd
  for (int lane = 0; lane < warp_size; lane++) {
    const uint64_t kept = -static_cast<uint64_t>((lane_bits[lane] & lanes) == 0);
    to[lane] = (to[lane] & kept) | (value(lane) & ~kept);
  }
}

[[noreturn]] void fail_misaligned(uint64_t address, unsigned bytes) {
  fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access: ", bytes, " bytes at 0x", std::hex, address);
}

// A GPU's arithmetic does not depend on the caller's rounding mode or on its flushing of subnormals.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

// These outlast a launch: global memory remembers epochs, and fresh pages for the registers would be slow.
Epochs epochs;
std::vector<Lanes> register_file;

class Interpreter {
 public:
  Interpreter(const Kernel &kernel, const Launch &launch, const Arguments &arguments, AddressSpace &global)
      : kernel_(kernel), code_(kernel.code), launch_(launch), global_(global) {
    for (size_t i = 0; i < arguments.size(); i++) {
      auto [address, size] = kernel.parameters[i];
      param_.add(address, size).write(address, arguments[i].data(), size);
    }
    for (auto [address, size] : kernel.shared) shared_.add(address, size);
    if (kernel.dynamic_shared_address != 0) shared_.add(kernel.dynamic_shared_address, launch.shared_bytes);
    make_warps();
  }

  uint64_t run() {
    epochs.launch_start = epochs.now + 1;
    try {
      for (block_[2] = 0; block_[2] < launch_.grid[2]; block_[2]++) {
        for (block_[1] = 0; block_[1] < launch_.grid[1]; block_[1]++) {
          for (block_[0] = 0; block_[0] < launch_.grid[0]; block_[0]++) run_block();
        }
      }
    } catch (const Fault &fault) {
      fail(fault.code, fault.what(), "; in ", kernel_.name, " at PTX line ", line_, ", thread ", coordinates(thread_),
           " of block ", block_);
    }
    return instructions_;
  }

 private:
  Dim3 coordinates(unsigned thread) const {
    const Dim3 &size = launch_.block;
    return {thread % size[0], thread / size[0] % size[1], thread / size[0] / size[1]};
  }

  void make_warps() {
    unsigned threads = launch_.block[0] * launch_.block[1] * launch_.block[2];
    const size_t needed = size_t{kernel_.registers} * ((threads + warp_size - 1) / warp_size);
    if (register_file.size() < needed) register_file.resize(needed);
    for (unsigned first = 0; first < threads; first += warp_size) {
      Lanes *registers = &register_file[warps_.size() * kernel_.registers];
      warps_.push_back({registers, first, all_lanes >> (warp_size - std::min<int>(threads - first, warp_size)), {}});
      std::memset(registers, 0xff, kernel_.lasting_registers * sizeof(Lanes));  // NaN in every format
      for (auto [number, value] : kernel_.constants) registers[number].fill(value);
      for (int lane = 0; lane < warp_size; lane++) {
        const Dim3 own = coordinates(first + lane);
        for (int axis = 0; axis < 3; axis++) registers[tid + axis][lane] = own[axis];
      }
      for (int axis = 0; axis < 3; axis++) {
        registers[ntid + axis].fill(launch_.block[axis]);
        registers[nctaid + axis].fill(launch_.grid[axis]);
      }
    }
  }

  void run_block() {
    epochs.block_start = ++epochs.now;
    for (Warp &warp : warps_) {
      for (int axis = 0; axis < 3; axis++) warp.registers[ctaid + axis].fill(block_[axis]);
      warp.groups.assign(1, {0, warp.lanes});
      warp.has_waited = launch_.overlaps ? 0 : all_lanes;
    }
    while (true) {
      uint32_t first_stop = UINT32_MAX;
      for (Warp &warp : warps_) first_stop = std::min(first_stop, run_warp(warp));
      if (code_[first_stop].kind == Kind::end) return;
      pass_barrier(first_stop);
    }
  }

  // Runs until the whole warp is at one barrier or at the end, and returns where.
  uint32_t run_warp(Warp &warp) {
    std::vector<Group> &groups = warp.groups;
    auto waits = [&](const Group &group) { return code_[group.pc].kind >= Kind::shuffle; };
    while (true) {
      // The group that is furthest behind goes first, so that it catches up with the others.
      auto next = std::ranges::min_element(
          groups, {}, [&](const Group &group) { return waits(group) ? UINT32_MAX : code_[group.pc].rank; });
      if (!waits(*next)) {
        Group group = *next;
        groups.erase(next);
        run_group(warp, group);
        continue;
      }
      uint32_t pc = std::ranges::min(groups, {}, &Group::pc).pc;
      require_all_at(warp, pc);
      if (code_[pc].kind >= Kind::barrier) return pc;
      exchange(warp, code_[pc]);
      groups[0].pc++;
    }
  }

  static void join(Warp &warp, Group group) {
    if (group.lanes == 0) return;
    auto same = std::ranges::find(warp.groups, group.pc, &Group::pc);
    if (same == warp.groups.end())
      warp.groups.push_back(group);
    else
      same->lanes |= group.lanes;
  }

  // Runs to the next place where lanes may part, meet or wait.
  void run_group(Warp &warp, Group group) {
    const Instruction *const first = &code_[group.pc], *next = first;
    do {
      const Instruction &instruction = *next++;
      Mask lanes = group.lanes;
      if (instruction.guard) {
        lanes &= true_lanes(warp.registers[*instruction.guard]) ^ (instruction.guard_negated ? all_lanes : 0);
      }
      if (instruction.kind == Kind::compute && lanes == all_lanes) {
        instruction.compute(warp.registers[instruction.operands[0]], warp.registers, &instruction.operands[1]);
      } else if (instruction.kind == Kind::branch) {
        join(warp, {instruction.target, lanes});
        group.lanes &= ~lanes;
        break;
      } else {
        execute(warp, instruction, lanes);
      }
    } while (!next->has_label && next->kind < Kind::shuffle);
    instructions_ += next - first;
    group.pc += next - first;
    join(warp, group);
  }

  void execute(Warp &warp, const Instruction &instruction, Mask lanes) {
    Lanes *registers = warp.registers;
    const auto &operands = instruction.operands;
    if (instruction.kind == Kind::compute) {
      Lanes partial;
      instruction.compute(partial, registers, &operands[1]);
      assign(registers[operands[0]], lanes, [&](int lane) { return partial[lane]; });
    } else if (instruction.kind == Kind::unpack) {
      const Lanes whole = registers[operands[2]];
      const uint64_t bits = 8 * instruction.element_bytes;
      assign(registers[operands[0]], lanes, [&](int lane) { return whole[lane]; });
      assign(registers[operands[1]], lanes, [&](int lane) { return whole[lane] >> bits; });
    } else if (instruction.kind == Kind::wait_for_earlier) {
      warp.has_waited |= lanes;
    } else if (instruction.kind != Kind::release_later) {
      line_ = instruction.line;
      if (instruction.space == Space::global &&
          ((lanes & ~warp.has_waited) != 0 || (launch_.overlaps && instruction.access == Access::read_nc)))
        fail(CUDA_ERROR_LAUNCH_FAILED,
             "a launch that overlaps the one in front may reach memory before that has ended");
      access(warp, instruction, lanes);
    }
  }

  // The lanes go in order, as many at a time as lie rightly in one allocation.
  [[gnu::noinline]] void access(Warp &warp, const Instruction &instruction, Mask lanes) {
    const unsigned bytes = std::max(instruction.elements * instruction.element_bytes, 1U);
    const Lanes &bases =
        warp.registers[instruction.operands[instruction.kind == Kind::store ? 0 : instruction.elements]];
    // A shared address may come from a 32-bit register.
    const uint64_t valid = instruction.space == Space::shared ? UINT32_MAX : UINT64_MAX, offset = instruction.offset;
    Lanes addresses;
#pragma omp simd
    for (int lane = 0; lane < warp_size; lane++) addresses[lane] = (bases[lane] + offset) & valid;
    AddressSpace &space = instruction.space == Space::global   ? global_
                          : instruction.space == Space::shared ? shared_
                                                               : param_;
    while (lanes != 0) {
      const uint64_t first = addresses[std::countr_zero(lanes)];
      thread_ = warp.first_thread + std::countr_zero(lanes);
      Allocation &allocation = space.at(first, bytes, CUDA_ERROR_ILLEGAL_ADDRESS);
      if ((first & (bytes - 1)) != 0) fail_misaligned(first, bytes);
      if (instruction.kind == Kind::load && !allocation.traffic() &&
          (lanes & lanes_where(addresses, [&](uint64_t address) { return address != first; })) == 0)
        return broadcast(warp, instruction, allocation, {addresses, lanes, bytes, warp.first_thread});
      const uint64_t start = allocation.address(), last = allocation.size() - bytes, odd = bytes - 1;
      const Mask others = lanes & (lanes_where(addresses, [&](uint64_t address) { return address - start > last; }) |
                                   lanes_where(addresses, [&](uint64_t address) { return (address & odd) != 0; }));
      const Accesses accesses = {addresses, lanes & ((others & -others) - 1), bytes, warp.first_thread};
      lanes &= ~accesses.lanes;
      if (instruction.kind != Kind::prefetch) move(warp, instruction, allocation, accesses);
    }
  }

  // A load from one address. Once two threads have read it, a third changes nothing in its history.
  void broadcast(Warp &warp, const Instruction &instruction, Allocation &allocation, Accesses accesses) {
    const Mask lanes = accesses.lanes, after_first = lanes & (lanes - 1);
    accesses.lanes = lanes & ~(after_first & (after_first - 1));
    move(warp, instruction, allocation, accesses);
    for (unsigned i = 0; i < instruction.elements; i++) {
      Lanes &values = warp.registers[instruction.operands[i]];
      assign(values, lanes, [value = values[std::countr_zero(lanes)]](int) { return value; });
    }
  }

  void move(Warp &warp, const Instruction &instruction, Allocation &allocation, const Accesses &accesses) {
    if (instruction.space != Space::param) allocation.record(accesses, instruction.access, epochs, thread_);
    if (instruction.element_bytes == 8) return move_as<uint64_t>(warp, instruction, allocation, accesses);
    if (instruction.element_bytes == 4) return move_as<uint32_t>(warp, instruction, allocation, accesses);
    if (instruction.element_bytes == 2) return move_as<uint16_t>(warp, instruction, allocation, accesses);
    move_as<uint8_t>(warp, instruction, allocation, accesses);
  }

  template <typename Element>
  static void move_as(Warp &warp, const Instruction &instruction, Allocation &allocation, const Accesses &accesses) {
    const bool stores = instruction.kind == Kind::store;
    for (unsigned i = 0; i < instruction.elements; i++) {
      Lanes &values = warp.registers[instruction.operands[stores ? i + 1 : i]];
      if (stores)
        allocation.store<Element>(accesses, i * sizeof(Element), values);
      else if (instruction.is_signed)
        allocation.load<std::make_signed_t<Element>>(accesses, i * sizeof(Element), values);
      else
        allocation.load<Element>(accesses, i * sizeof(Element), values);
    }
  }

  void require_all_at(const Warp &warp, uint32_t pc) {
    line_ = code_[pc].line;
    thread_ = warp.first_thread;
    for (const Group &group : warp.groups) {
      if (group.pc == pc) continue;
      thread_ += std::countr_zero(group.lanes);
      const Instruction &other = code_[group.pc];
      fail(CUDA_ERROR_LAUNCH_FAILED, "not all threads reach a ",
           code_[pc].kind >= Kind::barrier ? "barrier" : "shuffle or vote", ": this one ",
           other.kind == Kind::end ? "has returned" : "waits at line " + std::to_string(other.line));
    }
  }

  static bool is_everywhere(const Lanes &values, uint32_t expected) {
    return lanes_where(values, [&](uint64_t value) { return (value & UINT32_MAX) == expected; }) == all_lanes;
  }

  void exchange(Warp &warp, const Instruction &instruction) {
    auto operand = [&](int i) -> Lanes & { return warp.registers[instruction.operands[i]]; };
    bool vote = instruction.kind == Kind::vote;
    if (!is_everywhere(operand(vote ? 2 : 4), all_lanes)) {
      fail(CUDA_ERROR_NOT_SUPPORTED, "the stand-in has shuffles and votes only for the full mask");
    }
    if (warp.lanes != all_lanes) {
      fail(CUDA_ERROR_LAUNCH_FAILED, "not all threads reach a shuffle or vote: the warp is not whole");
    }
    instructions_++;
    if (vote) {
      operand(0).fill(true_lanes(operand(1)) != 0);
      return;
    }
    Lanes sent = operand(1);
    for (uint64_t lane = 0; lane < warp_size; lane++) {
      uint64_t partner = lane ^ (operand(2)[lane] & 31), clamp = operand(3)[lane] & 31;
      uint64_t segment = operand(3)[lane] >> 8 & 31, last = (lane & segment) | (clamp & ~segment);
      operand(0)[lane] = sent[partner <= last ? partner : lane];
    }
  }

  void pass_barrier(uint32_t pc) {
    const auto &operands = code_[pc].operands;
    bool reduces = code_[pc].kind == Kind::barrier_or, any = false;
    for (const Warp &warp : warps_) {
      require_all_at(warp, pc);
      if (!is_everywhere(warp.registers[operands[reduces ? 1 : 0]], 0)) {
        fail(CUDA_ERROR_NOT_SUPPORTED, "the stand-in has only barrier 0");
      }
      any = any || (reduces && (true_lanes(warp.registers[operands[2]]) & warp.lanes) != 0);
    }
    for (Warp &warp : warps_) {
      if (reduces) warp.registers[operands[0]].fill(any);
      warp.groups[0].pc++;
    }
    instructions_ += warps_.size();
    epochs.now++;
  }

  const Kernel &kernel_;
  const std::vector<Instruction> &code_;
  const Launch &launch_;
  AddressSpace &global_;
  AddressSpace shared_{Space::shared}, param_{Space::param};
  std::vector<Warp> warps_;
  uint64_t instructions_ = 0;

  // Where a fault would be.
  Dim3 block_{};
  unsigned thread_ = 0;
  int line_ = 0;
};

}  // namespace

uint64_t interpret(const Kernel &kernel, const Launch &launch, const Arguments &arguments, AddressSpace &global) {
  DefaultFloatEnvironment environment;
  return Interpreter(kernel, launch, arguments, global).run();
}

}  // namespace stand_in

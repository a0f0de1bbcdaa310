#include "generators/ir/translator.h"

#include <llvm/Analysis/VectorUtils.h>

#include <ranges>

namespace normkiln::compiler {

using namespace Halide::Internal;
using llvm::CmpInst;
using llvm::Instruction;
using llvm::Value;

namespace {

template <typename Node>
[[noreturn]] void refuse(const Node &node) {
  throw std::logic_error((std::ostringstream() << "no translation to LLVM for " << node).str());
}

}  // namespace

Translator::Translator(llvm::Function &function, const std::string &argument, std::span<const Routine> routines,
                       int vector_bytes)
    : function_(function), builder_(block()), routines_(routines), vector_bytes_(vector_bytes) {
  names_[argument] = function.getArg(0);
}

llvm::BasicBlock *Translator::block() { return llvm::BasicBlock::Create(function_.getContext(), "", &function_); }

llvm::Type *Translator::type_of(Halide::Type type) {
  llvm::Type *one = type.is_handle()    ? builder_.getPtrTy()
                    : !type.is_float()  ? builder_.getIntNTy(type.bits())
                    : type.bits() == 16 ? builder_.getHalfTy()
                    : type.bits() == 32 ? builder_.getFloatTy()
                                        : builder_.getDoubleTy();
  return type.lanes() * lanes_ == 1 ? one : llvm::FixedVectorType::get(one, type.lanes() * lanes_);
}

// ---- Statements ----

// A chain of lets is too long to follow by recursion.
void Translator::emit(Stmt s) {
  std::vector<std::pair<std::string, Value *>> hidden;
  const auto bind = [&](const std::string &name, Value *to) {
    hidden.emplace_back(name, std::exchange(names_[name], to));
  };
  while (s.defined()) {
    if (const auto *let = s.as<LetStmt>()) {
      bind(let->name, value(let->value));
      s = Stmt(let->body);
    } else if (const auto *pair = s.as<Block>()) {
      emit(pair->first);
      s = Stmt(pair->rest);
    } else if (const auto *allocate = s.as<Allocate>()) {
      bind(allocate->name, memory(*allocate));
      s = Stmt(allocate->body);
    } else if (const auto *stage = s.as<ProducerConsumer>()) {
      s = Stmt(stage->body);
    } else {
      emit_simple(std::exchange(s, {}));
    }
  }
  for (const auto &[name, outer] : hidden | std::views::reverse) names_[name] = outer;
}

void Translator::emit_simple(const Stmt &s) {
  if (const auto *store = s.as<Store>()) {
    access(store->name, store->value.type(), store->index, store->predicate, value(store->value));
  } else if (const auto *evaluate = s.as<Evaluate>()) {
    value(evaluate->value);
  } else if (const auto *branch = s.as<IfThenElse>()) {
    llvm::BasicBlock *after = block();
    builder_.SetInsertPoint(emit_if(value(branch->condition), branch->then_case, after));
    emit(branch->else_case);
    builder_.CreateBr(after);
    builder_.SetInsertPoint(after);
  } else if (const auto *loop = s.as<For>()) {
    emit_loop(*loop);
  } else {
    refuse(s);
  }
}

// Gives the block for a false condition. The body goes on to `next`.
llvm::BasicBlock *Translator::emit_if(Value *condition, const Stmt &body, llvm::BasicBlock *next) {
  llvm::BasicBlock *inside = block(), *after = block();
  builder_.CreateCondBr(condition, inside, after);
  builder_.SetInsertPoint(inside);
  emit(body);
  builder_.CreateBr(next);
  return after;
}

void Translator::emit_loop(const For &loop) {
  Value *first = value(loop.min), *end = value(is_const_zero(loop.min) ? loop.extent : loop.min + loop.extent);
  llvm::BasicBlock *before = builder_.GetInsertBlock(), *head = block(), *latch = block();
  builder_.CreateBr(head);
  builder_.SetInsertPoint(head);
  llvm::PHINode *index = builder_.CreatePHI(first->getType(), 2);
  names_[loop.name] = index;
  llvm::BasicBlock *after = emit_if(builder_.CreateICmpSLT(index, end), loop.body, latch);
  builder_.SetInsertPoint(latch);
  index->addIncoming(first, before);
  index->addIncoming(builder_.CreateNSWAdd(index, builder_.getInt32(1)), latch);
  builder_.CreateBr(head);
  builder_.SetInsertPoint(after);
}

// ---- Memory ----

// A signed index is computed in 64 bits from its leaves on, so that a loop can step a pointer.
Value *Translator::offset(const Expr &index) {
  if (index.type() != Halide::Int(32)) return value(index);
  const auto both = [&](const auto *node, Instruction::BinaryOps operation) {
    Value *a = offset(node->a), *b = offset(node->b);
    return builder_.CreateBinOp(operation, a, b);
  };
  if (const auto *add = index.as<Add>()) return both(add, Instruction::Add);
  if (const auto *subtract = index.as<Sub>()) return both(subtract, Instruction::Sub);
  if (const auto *multiply = index.as<Mul>()) return both(multiply, Instruction::Mul);
  return builder_.CreateSExt(value(index), builder_.getInt64Ty());
}

// Loads, unless it is given what to store.
Value *Translator::access(const std::string &buffer, Halide::Type type, const Expr &index, const Expr &predicate,
                          Value *stored) {
  const auto *ramp = index.as<Ramp>();
  const bool is_masked = !is_const_one(predicate);
  if (type.is_vector() && (ramp == nullptr || !is_const_one(ramp->stride))) {
    if (is_masked) refuse(index);
    Arguments lanes;
    for (int i = 0; i < type.lanes(); i++) {
      lanes.push_back(access(buffer, type.element_of(), extract_lane(index, i), const_true(),
                             stored != nullptr ? builder_.CreateExtractElement(stored, i) : nullptr));
    }
    return stored != nullptr ? nullptr : vector_of(lanes);
  }
  Value *address = builder_.CreateInBoundsGEP(type_of(type.element_of()), names_.at(buffer),
                                              offset(ramp != nullptr ? ramp->base : index));
  const llvm::Align alignment(type.bytes());
  Instruction *result = nullptr;
  if (is_masked) {
    result = stored != nullptr ? builder_.CreateMaskedStore(stored, address, alignment, value(predicate))
                               : builder_.CreateMaskedLoad(type_of(type), address, alignment, value(predicate));
  } else if (stored != nullptr) {
    result = builder_.CreateAlignedStore(stored, address, alignment);
  } else {
    result = builder_.CreateAlignedLoad(type_of(type), address, alignment);
  }
  describe_access(*result, buffer);
  return result;
}

// ---- Values ----

Translator::Arguments Translator::values(const Values &exprs) {
  Arguments result;
  for (const Expr &e : exprs) result.push_back(value(e));
  return result;
}

Value *Translator::vector_of(const Arguments &lanes) {
  Value *vector = llvm::PoisonValue::get(llvm::FixedVectorType::get(lanes[0]->getType(), lanes.size()));
  for (size_t i = 0; i < lanes.size(); i++) vector = builder_.CreateInsertElement(vector, lanes[i], i);
  return vector;
}

Value *Translator::shuffle(const Shuffle &op) {
  const Halide::Type first = op.vectors[0].type();
  const bool alike = std::ranges::all_of(op.vectors, [&](const Expr &e) { return e.type() == first; });
  const Arguments parts = values(op.vectors);
  if (alike && first.is_vector() && op.type.is_vector()) {
    if (parts.size() == 2) return builder_.CreateShuffleVector(parts[0], parts[1], op.indices);
    return builder_.CreateShuffleVector(parts.size() == 1 ? parts[0] : concatenateVectors(builder_, parts), op.indices);
  }
  Arguments lanes;
  for (int index : op.indices) {
    size_t part = 0;
    while (index >= op.vectors[part].type().lanes()) index -= op.vectors[part++].type().lanes();
    lanes.push_back(op.vectors[part].type().is_scalar() ? parts[part]
                                                        : builder_.CreateExtractElement(parts[part], index));
  }
  return lanes.size() == 1 ? lanes[0] : vector_of(lanes);
}

Value *Translator::value(const Expr &e) {
  if (const auto *number = e.as<FloatImm>()) return llvm::ConstantFP::get(type_of(e.type()), number->value);
  if (const auto *number = e.as<IntImm>()) return llvm::ConstantInt::getSigned(type_of(e.type()), number->value);
  if (const auto *number = e.as<UIntImm>()) return llvm::ConstantInt::get(type_of(e.type()), number->value);
  if (const auto *variable = e.as<Variable>()) {
    if (names_[variable->name] == nullptr) refuse(e);
    return names_[variable->name];
  }
  if (const auto *let = e.as<Let>()) {
    Value *bound = value(let->value), *outer = std::exchange(names_[let->name], bound), *result = value(let->body);
    names_[let->name] = outer;
    return result;
  }
  if (const auto *load = e.as<Load>()) return access(load->name, e.type(), load->index, load->predicate);
  if (const auto *bits = e.as<Reinterpret>())
    return builder_.CreateBitOrPointerCast(value(bits->value), type_of(e.type()));
  if (const auto *cast = e.as<Cast>()) {
    Value *source = value(cast->value);
    llvm::Type *to = type_of(e.type());
    const auto how = llvm::CastInst::getCastOpcode(source, cast->value.type().is_int(), to, e.type().is_int());
    return builder_.CreateCast(how, source, to);
  }
  if (const auto *choice = e.as<Select>()) {
    const Arguments v = values({choice->condition, choice->true_value, choice->false_value});
    return builder_.CreateSelect(v[0], v[1], v[2]);
  }
  if (const auto *same = e.as<Broadcast>()) {
    if (same->value.type().is_vector()) return value(Shuffle::make_broadcast(same->value, same->lanes));
    return builder_.CreateVectorSplat(same->lanes, value(same->value));
  }
  if (const auto *ramp = e.as<Ramp>(); ramp != nullptr && ramp->base.type().is_scalar() && !e.type().is_float()) {
    const auto splat = [&](const Expr &scalar) { return builder_.CreateVectorSplat(ramp->lanes, value(scalar)); };
    Value *base = splat(ramp->base);
    return builder_.CreateAdd(base,
                              builder_.CreateMul(splat(ramp->stride), builder_.CreateStepVector(base->getType())));
  }
  if (const auto *moved = e.as<Shuffle>()) return shuffle(*moved);
  if (const auto *called = e.as<Call>()) return call(*called);
  return operation(e);
}

template <typename Node, typename Kind>
Value *Translator::binary(const Expr &e, Kind on_floats, Kind on_signed, Kind on_unsigned) {
  const Halide::Type type = e.as<Node>()->a.type();
  const Kind kind = type.is_float() ? on_floats : type.is_int() ? on_signed : on_unsigned;
  const Arguments v = values({e.as<Node>()->a, e.as<Node>()->b});
  if constexpr (std::is_same_v<Kind, CmpInst::Predicate>) {
    Value *holds = builder_.CreateCmp(kind, v[0], v[1]);
    return std::is_same_v<Node, Min> || std::is_same_v<Node, Max> ? builder_.CreateSelect(holds, v[0], v[1]) : holds;
  } else {
    Value *result = builder_.CreateBinOp(kind, v[0], v[1]);
    // As in Halide, signed integers of 32 bits and more do not overflow.
    if (auto *made = llvm::dyn_cast<Instruction>(result); made != nullptr && type.is_int() && type.bits() >= 32)
      made->setHasNoSignedWrap();
    return result;
  }
}

Value *Translator::operation(const Expr &e) {
  using I = Instruction;
  using C = CmpInst;
  if (e.as<Add>()) return binary<Add>(e, I::FAdd, I::Add, I::Add);
  if (e.as<Sub>()) return binary<Sub>(e, I::FSub, I::Sub, I::Sub);
  if (e.as<Mul>()) return binary<Mul>(e, I::FMul, I::Mul, I::Mul);
  // Halide's signed division rounds down.
  if (const auto *d = e.as<Div>())
    return e.type().is_int() ? value(lower_int_uint_div(d->a, d->b)) : binary<Div>(e, I::FDiv, I::UDiv, I::UDiv);
  if (const auto *m = e.as<Mod>(); m != nullptr && !e.type().is_float()) return value(lower_int_uint_mod(m->a, m->b));
  if (e.as<And>()) return binary<And>(e, I::And, I::And, I::And);
  if (e.as<Or>()) return binary<Or>(e, I::Or, I::Or, I::Or);
  if (const auto *negation = e.as<Not>()) return builder_.CreateNot(value(negation->a));
  if (e.as<Min>()) return binary<Min>(e, C::FCMP_OLT, C::ICMP_SLT, C::ICMP_ULT);
  if (e.as<Max>()) return binary<Max>(e, C::FCMP_OGT, C::ICMP_SGT, C::ICMP_UGT);
  if (e.as<EQ>()) return binary<EQ>(e, C::FCMP_OEQ, C::ICMP_EQ, C::ICMP_EQ);
  if (e.as<NE>()) return binary<NE>(e, C::FCMP_UNE, C::ICMP_NE, C::ICMP_NE);
  if (e.as<LT>()) return binary<LT>(e, C::FCMP_OLT, C::ICMP_SLT, C::ICMP_ULT);
  if (e.as<LE>()) return binary<LE>(e, C::FCMP_OLE, C::ICMP_SLE, C::ICMP_ULE);
  if (e.as<GT>()) return binary<GT>(e, C::FCMP_OGT, C::ICMP_SGT, C::ICMP_UGT);
  if (e.as<GE>()) return binary<GE>(e, C::FCMP_OGE, C::ICMP_SGE, C::ICMP_UGE);
  refuse(e);
}

Value *Translator::call(const Call &op) {
  if (Value *own = own_call(op)) return own;
  if (op.name.starts_with(kRoutineCall)) return call_routine(op);
  if (op.is_strict_float_intrinsic()) return value(unstrictify_float(&op));
  const bool is_signed = op.type.is_int();
  if (op.is_intrinsic({Call::shift_left, Call::shift_right}) && op.args[1].type().is_int() &&
      !is_positive_const(op.args[1]) && !is_const_zero(op.args[1])) {
    const auto lower = op.is_intrinsic(Call::shift_left) ? lower_signed_shift_left : lower_signed_shift_right;
    return value(lower(op.args[0], op.args[1]));
  }
  for (const auto &[known, operation] :
       {std::pair{Call::bitwise_and, Instruction::And},
        {Call::bitwise_or, Instruction::Or},
        {Call::bitwise_xor, Instruction::Xor},
        {Call::shift_left, Instruction::Shl},
        {Call::shift_right, is_signed ? Instruction::AShr : Instruction::LShr},
        {Call::div_round_to_zero, is_signed ? Instruction::SDiv : Instruction::UDiv},
        {Call::mod_round_to_zero, is_signed ? Instruction::SRem : Instruction::URem}}) {
    if (!op.is_intrinsic(known)) continue;
    const Arguments v = values(op.args);
    return builder_.CreateBinOp(operation, v[0], v[1]);
  }
  const auto intrinsic = [&](llvm::Intrinsic::ID id, Value *last = nullptr) {
    Arguments v = values(op.args);
    if (last != nullptr) v.push_back(last);
    return builder_.CreateIntrinsic(id, {v[0]->getType()}, v);
  };
  if (op.name == kFusedCall) return intrinsic(llvm::Intrinsic::fma);
  if (op.name.starts_with("sqrt_f")) return intrinsic(llvm::Intrinsic::sqrt);
  if (op.is_intrinsic(Call::bitwise_not)) return builder_.CreateNot(value(op.args[0]));
  if (op.is_intrinsic(Call::count_trailing_zeros)) return intrinsic(llvm::Intrinsic::cttz, builder_.getFalse());
  if (op.is_intrinsic(Call::saturating_add) && !is_signed) return intrinsic(llvm::Intrinsic::uadd_sat);
  if (op.is_intrinsic(Call::saturating_sub) && !is_signed) return intrinsic(llvm::Intrinsic::usub_sat);
  const Expr lowered = lower_intrinsic(&op);
  if (!lowered.defined()) refuse(Expr(&op));
  return value(lowered);
}

}  // namespace normkiln::compiler

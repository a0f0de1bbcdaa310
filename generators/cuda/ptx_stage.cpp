#include "generators/cuda/ptx_stage.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>

#include "generators/cuda/ptx_instructions.h"
#include "generators/ir/machine_code.h"

namespace normkiln::compiler {
namespace {

using namespace Halide::Internal;
using llvm::CmpInst;
using llvm::Instruction;
using llvm::Value;

constexpr unsigned kSharedAddressSpace = 3;

// Knows the nodes that the formulas and ThreadProgram make, and refuses the others.
class Translator {
 public:
  explicit Translator(llvm::Function &function) : function_(function), builder_(block()) {
    names_[ptx::kArguments] = function.getArg(0);
  }

  void translate(const Stmt &thread) {
    emit(thread);
    builder_.CreateRetVoid();
  }

 private:
  template <typename Node>
  [[noreturn]] static void refuse(const Node &node) {
    throw std::logic_error((std::ostringstream() << "no translation to PTX for " << node).str());
  }

  llvm::BasicBlock *block() { return llvm::BasicBlock::Create(function_.getContext(), "", &function_); }

  llvm::Type *type_of(Halide::Type type) {
    if (type.is_vector()) return llvm::FixedVectorType::get(type_of(type.element_of()), type.lanes());
    if (!type.is_float()) return builder_.getIntNTy(type.bits());
    return type.bits() == 16   ? builder_.getHalfTy()
           : type.bits() == 32 ? builder_.getFloatTy()
                               : builder_.getDoubleTy();
  }

  void emit(Stmt s) {
    while (s.defined()) {
      if (const auto *let = s.as<LetStmt>()) {
        names_[let->name] = value(let->value);
        s = Stmt(let->body);
      } else if (const auto *pair = s.as<Block>()) {
        emit(pair->first);
        s = Stmt(pair->rest);
      } else if (const auto *allocate = s.as<Allocate>()) {
        names_[allocate->name] = memory(*allocate);
        s = Stmt(allocate->body);
      } else {
        return emit_simple(s);
      }
    }
  }

  void emit_simple(const Stmt &s) {
    if (const auto *store = s.as<Store>()) {
      Value *stored = value(store->value);
      builder_.CreateAlignedStore(stored, address(store->name, store->value.type(), store->index),
                                  llvm::Align(store->value.type().bytes()));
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
  llvm::BasicBlock *emit_if(Value *condition, const Stmt &body, llvm::BasicBlock *next) {
    llvm::BasicBlock *inside = block(), *after = block();
    builder_.CreateCondBr(condition, inside, after);
    builder_.SetInsertPoint(inside);
    emit(body);
    builder_.CreateBr(next);
    return after;
  }

  void emit_loop(const For &loop) {
    Value *count = value(loop.extent);
    llvm::BasicBlock *before = builder_.GetInsertBlock(), *head = block();
    builder_.CreateBr(head);
    builder_.SetInsertPoint(head);
    llvm::PHINode *index = builder_.CreatePHI(count->getType(), 2);
    names_[loop.name] = index;
    Value *next = builder_.CreateNSWAdd(index, builder_.getInt32(1));
    llvm::BasicBlock *after = emit_if(builder_.CreateICmpSLT(index, count), loop.body, head);
    index->addIncoming(builder_.getInt32(0), before);
    index->addIncoming(next, builder_.GetInsertBlock());
    builder_.SetInsertPoint(after);
  }

  Value *memory(const Allocate &allocate) {
    if (allocate.memory_type == Halide::MemoryType::Register) return builder_.CreateAlloca(type_of(allocate.type));
    const int count = allocate.constant_allocation_size();
    auto *type = llvm::ArrayType::get(type_of(allocate.type), count);
    auto *array =
        new llvm::GlobalVariable(*function_.getParent(), type, false,
                                 count == 0 ? llvm::GlobalValue::ExternalLinkage : llvm::GlobalValue::InternalLinkage,
                                 count == 0 ? nullptr : llvm::UndefValue::get(type), allocate.name, nullptr,
                                 llvm::GlobalValue::NotThreadLocal, kSharedAddressSpace);
    array->setAlignment(llvm::Align(16));
    return array;
  }

  Value *address(const std::string &name, Halide::Type type, const Expr &index) {
    return builder_.CreateInBoundsGEP(type_of(type), names_.at(name), value(index));
  }

  template <typename Node>
  Value *binary(const Expr &e, Instruction::BinaryOps on_floats, Instruction::BinaryOps on_integers) {
    Value *a = value(e.as<Node>()->a), *b = value(e.as<Node>()->b);
    return builder_.CreateBinOp(e.type().is_float() ? on_floats : on_integers, a, b);
  }

  template <typename Node>
  Value *compare(const Expr &e, CmpInst::Predicate on_floats, CmpInst::Predicate on_integers) {
    const Halide::Type type = e.as<Node>()->a.type();
    if (type.is_int()) refuse(e);
    Value *a = value(e.as<Node>()->a), *b = value(e.as<Node>()->b);
    return builder_.CreateCmp(type.is_float() ? on_floats : on_integers, a, b);
  }

  template <typename Node>
  Value *extreme(const Expr &e, llvm::Intrinsic::ID intrinsic) {
    if (!e.type().is_uint()) refuse(e);
    Value *a = value(e.as<Node>()->a), *b = value(e.as<Node>()->b);
    return builder_.CreateBinaryIntrinsic(intrinsic, a, b);
  }

  Value *convert(const Expr &e) {
    const Expr &from = e.as<Cast>()->value;
    Value *source = value(from);
    const bool is_signed = from.type().is_int();
    llvm::Type *to = type_of(e.type());
    return builder_.CreateCast(llvm::CastInst::getCastOpcode(source, is_signed, to, e.type().is_int()), source, to);
  }

  std::vector<Value *> values(const Values &exprs) {
    std::vector<Value *> result;
    result.reserve(exprs.size());
    for (const Expr &e : exprs) result.push_back(value(e));
    return result;
  }

  Value *vector_of(const std::vector<Value *> &lanes) {
    Value *vector = llvm::PoisonValue::get(llvm::FixedVectorType::get(lanes[0]->getType(), lanes.size()));
    for (size_t i = 0; i < lanes.size(); i++) vector = builder_.CreateInsertElement(vector, lanes[i], i);
    return vector;
  }

  Value *value(const Expr &e) {
    if (const auto *number = e.as<FloatImm>()) return llvm::ConstantFP::get(type_of(e.type()), number->value);
    if (const auto *number = e.as<IntImm>()) return llvm::ConstantInt::getSigned(type_of(e.type()), number->value);
    if (const auto *number = e.as<UIntImm>()) return llvm::ConstantInt::get(type_of(e.type()), number->value);
    if (const auto *variable = e.as<Variable>()) return names_.at(variable->name);
    if (const auto *let = e.as<Let>()) {
      Value *bound = value(let->value), *outer = std::exchange(names_[let->name], bound), *result = value(let->body);
      names_[let->name] = outer;
      return result;
    }
    if (const auto *load = e.as<Load>()) {
      return builder_.CreateAlignedLoad(type_of(e.type()), address(load->name, e.type(), load->index),
                                        llvm::Align(e.type().bytes()));
    }
    if (const auto *bits = e.as<Reinterpret>()) return builder_.CreateBitCast(value(bits->value), type_of(e.type()));
    if (const auto *negation = e.as<Not>()) return builder_.CreateNot(value(negation->a));
    if (const auto *choice = e.as<Select>()) {
      const std::vector<Value *> v = values({choice->condition, choice->true_value, choice->false_value});
      return builder_.CreateSelect(v[0], v[1], v[2]);
    }
    if (const auto *shuffle = e.as<Shuffle>()) {
      if (shuffle->is_concat()) return vector_of(values(shuffle->vectors));
      if (shuffle->is_extract_element())
        return builder_.CreateExtractElement(value(shuffle->vectors[0]), shuffle->indices[0]);
    }
    if (const auto *called = e.as<Call>()) return call(*called);
    return operation(e);
  }

  Value *operation(const Expr &e) {
    if (e.as<Cast>()) return convert(e);
    if (e.as<Add>()) return binary<Add>(e, Instruction::FAdd, Instruction::Add);
    if (e.as<Sub>()) return binary<Sub>(e, Instruction::FSub, Instruction::Sub);
    if (e.as<Mul>()) return binary<Mul>(e, Instruction::FMul, Instruction::Mul);
    if (e.as<Div>() && !e.type().is_int()) return binary<Div>(e, Instruction::FDiv, Instruction::UDiv);
    if (e.as<Min>()) return extreme<Min>(e, llvm::Intrinsic::umin);
    if (e.as<Max>()) return extreme<Max>(e, llvm::Intrinsic::umax);
    if (e.as<And>()) return binary<And>(e, Instruction::And, Instruction::And);
    if (e.as<Or>()) return binary<Or>(e, Instruction::Or, Instruction::Or);
    if (e.as<EQ>()) return compare<EQ>(e, CmpInst::FCMP_OEQ, CmpInst::ICMP_EQ);
    if (e.as<NE>()) return compare<NE>(e, CmpInst::FCMP_UNE, CmpInst::ICMP_NE);
    if (e.as<LT>()) return compare<LT>(e, CmpInst::FCMP_OLT, CmpInst::ICMP_ULT);
    if (e.as<GT>()) return compare<GT>(e, CmpInst::FCMP_OGT, CmpInst::ICMP_UGT);
    refuse(e);
  }

  Value *call(const Call &op) {
    const std::vector<Value *> args = values(op.args);
    if (op.is_intrinsic(Call::bitwise_and)) return builder_.CreateAnd(args[0], args[1]);
    if (op.is_intrinsic(Call::bitwise_or)) return builder_.CreateOr(args[0], args[1]);
    if (op.is_intrinsic(Call::bitwise_xor)) return builder_.CreateXor(args[0], args[1]);
    if (op.is_intrinsic(Call::shift_left)) return builder_.CreateShl(args[0], args[1]);
    if (op.is_intrinsic(Call::shift_right) && op.type.is_uint()) return builder_.CreateLShr(args[0], args[1]);
    if (op.name == kFusedCall) return builder_.CreateIntrinsic(llvm::Intrinsic::fma, {args[0]->getType()}, args);
    if (op.name.starts_with("sqrt_f")) return builder_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, args[0]);
    if (op.name.starts_with("llvm.")) {
      return builder_.CreateCall(function_.getParent()->getOrInsertFunction(op.name, type_of(op.type)));
    }
    if (!op.name.ends_with(";")) refuse(Expr(&op));
    return line_of_ptx(op, args);
  }

  static std::string register_class(Halide::Type type) {
    if (type.is_float()) return type.bits() == 32 ? "f" : "d";
    return type.is_bool() ? "b" : type.bits() == 16 ? "h" : type.bits() == 32 ? "r" : "l";
  }

  Value *line_of_ptx(const Call &op, const std::vector<Value *> &args) {
    const int results = op.type.is_handle() ? 0 : op.type.lanes();
    const bool has_effect = op.call_type == Call::Extern, keeps_last = results > 0 && op.name.starts_with("@");
    std::vector<std::string> constraints(results, "=" + register_class(op.type));
    std::vector<Value *> operands;
    std::vector<llvm::Type *> types;
    for (size_t i = 0; i < args.size(); i++) {
      const Halide::Type type = op.args[i].type();
      for (int lane = 0; lane < type.lanes(); lane++) {
        operands.push_back(type.is_vector() ? builder_.CreateExtractElement(args[i], lane) : args[i]);
        types.push_back(operands.back()->getType());
        constraints.push_back(keeps_last && i + 1 == args.size() ? std::to_string(lane) : register_class(type));
      }
    }
    if (has_effect) constraints.emplace_back("~{memory}");

    llvm::Type *result = results == 0 ? builder_.getVoidTy() : type_of(op.type.element_of());
    if (results > 1) result = llvm::StructType::get(function_.getContext(), std::vector(results, result));
    llvm::CallInst *line = builder_.CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(result, types, false),
                                                                    op.name, llvm::join(constraints, ","), has_effect),
                                               operands);
    line->setDoesNotThrow();
    has_effect ? line->setConvergent() : line->setDoesNotAccessMemory();
    if (results <= 1) return line;
    std::vector<Value *> lanes(results);
    for (int lane = 0; lane < results; lane++) lanes[lane] = builder_.CreateExtractValue(line, lane);
    return vector_of(lanes);
  }

  llvm::Function &function_;
  llvm::IRBuilder<> builder_;
  std::map<std::string, Value *> names_;
};

}  // namespace

void write_ptx(const Stmt &thread, const PtxEntry &entry, const std::string &path) {
  llvm::LLVMContext context;
  llvm::Module module(entry.symbol, context);
  auto *type = llvm::FunctionType::get(llvm::Type::getVoidTy(context), {llvm::PointerType::get(context, 0)}, false);
  auto *function = llvm::Function::Create(type, llvm::GlobalValue::ExternalLinkage, entry.symbol, module);
  function->setCallingConv(llvm::CallingConv::PTX_Kernel);
  function->setConvergent();
  function->addFnAttr("nvvm.maxntid", std::to_string(entry.most_threads));
  function->addFnAttr("nvvm.minctasm", std::to_string(entry.blocks_at_once));
  llvm::Type *arguments = llvm::ArrayType::get(llvm::Type::getInt64Ty(context), entry.argument_bytes / 8);
  function->addParamAttr(0, llvm::Attribute::getWithByValType(context, arguments));
  function->addParamAttr(0, llvm::Attribute::getWithAlignment(context, llvm::Align(8)));
  Translator(*function).translate(thread);
  write_machine_code(module, Target::kCuda, llvm::CodeGenFileType::AssemblyFile, path);
}

}  // namespace normkiln::compiler

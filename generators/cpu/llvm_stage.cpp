#include "generators/cpu/llvm_stage.h"

#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include "generators/cpu/native_bf16.h"
#include "generators/cpu/shuffles.h"
#include "generators/ir/machine_code.h"
#include "generators/ir/translator.h"

namespace normkiln::compiler {
namespace {

using llvm::Function;
using llvm::Instruction;
using llvm::Value;

// a * b + c for a CPU without the instruction. It is called, since inlining it makes long formulas take minutes to
// compile. The product is exact in f64. Knuth's two-sum gives what adding loses, and rounding the sum to odd keeps a
// trace of that, so the rounding to f32 is that of the exact result.
Function *fused_in_f64(llvm::Module &module, llvm::Type *type) {
  const std::string name = "fused_" + std::to_string(type->getPrimitiveSizeInBits().getFixedValue());
  if (Function *known = module.getFunction(name)) return known;
  Function *function = Function::Create(llvm::FunctionType::get(type, {type, type, type}, false),
                                        llvm::GlobalValue::PrivateLinkage, name, module);
  function->addFnAttr(llvm::Attribute::NoInline);
  llvm::IRBuilder<> b(llvm::BasicBlock::Create(module.getContext(), "", function));
  llvm::Type *wide = type->getWithNewType(b.getDoubleTy()), *words = type->getWithNewType(b.getInt64Ty());
  std::array<Value *, 3> v = {function->getArg(0), function->getArg(1), function->getArg(2)};
  for (Value *&each : v) each = b.CreateFPExt(each, wide);
  Value *product = b.CreateFMul(v[0], v[1]), *sum = b.CreateFAdd(product, v[2]), *added = b.CreateFSub(sum, product);
  Value *of_product = b.CreateFSub(product, b.CreateFSub(sum, added));
  Value *lost = b.CreateFAdd(of_product, b.CreateFSub(v[2], added));
  // Both factors come from f32, so their product cannot underflow. It is NaN if the sum is not finite.
  Value *direction = b.CreateFMul(lost, sum), *zero = llvm::ConstantFP::getZero(wide);
  Value *went_out = b.CreateFCmpOLT(direction, zero), *went_in = b.CreateFCmpOGT(direction, zero);
  Value *toward_zero = b.CreateAdd(b.CreateBitCast(sum, words), b.CreateSExt(went_out, words));
  Value *odd = b.CreateOr(toward_zero, b.CreateZExt(b.CreateOr(went_out, went_in), words));
  b.CreateRet(b.CreateFPTrunc(b.CreateBitCast(odd, wide), type));
  return function;
}

class CpuTranslator : public Translator {
 public:
  CpuTranslator(Function &function, const Finishing &finishing)
      : Translator(function, kArgumentsName, finishing.routines, row_of(finishing.target).vector_bytes),
        finishing_(finishing) {}

 private:
  Value *memory(const Halide::Internal::Allocate &allocate) override {
    const int count = allocate.constant_allocation_size();
    if (count == 0) throw std::logic_error(allocate.name + " has no fixed size");
    llvm::IRBuilder<> entry(&function_.getEntryBlock(), function_.getEntryBlock().begin());
    llvm::AllocaInst *array =
        entry.CreateAlloca(llvm::ArrayType::get(type_of(allocate.type), count + allocate.padding));
    // A stage takes misaligned stores, and one that crosses a page would triple the kernel's time.
    array->setAlignment(llvm::Align(allocate.type.bits() == 8
                                        ? std::bit_ceil<unsigned>(std::clamp(count, kCacheLine, 1024))
                                        : row_of(finishing_.target).vector_bytes));
    return array;
  }

  Value *own_call(const Halide::Internal::Call &op) override {
    if (op.name == kFusedCall && op.type.bits() == 32 && !row_of(finishing_.target).has_fma)
      return builder_.CreateCall(fused_in_f64(*function_.getParent(), type_of(op.type)), values(op.args));
    if (op.name == kRoundedCall) {
      const Arguments v = values(op.args);
      return finishing_.may_round_natively ? either_rounding(builder_, v[0], v[1], v[2]) : v[2];
    }
    if (!op.is_intrinsic(Halide::Internal::Call::prefetch)) return nullptr;
    Value *base = value(op.args[0]), *address = builder_.CreateGEP(type_of(op.type), base, value(op.args[1]));
    Value *level = builder_.getInt32(finishing_.prefetch == Prefetch::kL2 ? 2 : 3);
    return builder_.CreateIntrinsic(llvm::Intrinsic::prefetch, {address->getType()},
                                    {address, /*write=*/builder_.getInt32(0), level, /*data=*/builder_.getInt32(1)});
  }

  // Each buffer is a type of its own, so that the optimiser knows them to lie apart.
  void describe_access(Instruction &access, const std::string &buffer) override {
    llvm::MDBuilder metadata(access.getContext());
    llvm::MDNode *type = metadata.createTBAAScalarTypeNode(buffer, metadata.createTBAARoot("buffers"));
    access.setMetadata(llvm::LLVMContext::MD_tbaa, metadata.createTBAAStructTagNode(type, type, 0));
  }

  const Finishing &finishing_;
};

llvm::StringRef buffer_of(const Instruction &access) {
  const llvm::MDNode *tag = access.getMetadata(llvm::LLVMContext::MD_tbaa);
  if (tag == nullptr) return "";
  const auto *type = llvm::cast<llvm::MDNode>(tag->getOperand(1));
  return llvm::cast<llvm::MDString>(type->getOperand(0))->getString();
}

bool is_output(const Instruction &access) { return buffer_of(access).starts_with(kOutputBuffer); }

// Knowing that buffers never overlap would let the back end move a load below the store that overwrites it.
void allow_output_in_place(Function &function) {
  for (Instruction &access : llvm::instructions(function)) {
    if (is_output(access)) access.setMetadata(llvm::LLVMContext::MD_tbaa, nullptr);
  }
}

// A load waits for any earlier store that is a multiple of 4096 bytes away, as the same column of the next row often
// is. So the rows that share a loop all load before any of them stores. Each then stores `least_bytes` or more in one
// go.
void store_rows_together(Function &function, size_t rows, size_t least_bytes) {
  for (llvm::BasicBlock &block : function) {
    std::vector<llvm::StoreInst *> stores;  // each piece of a group, for row after row
    for (Instruction &instruction : block) {
      auto *store = llvm::dyn_cast<llvm::StoreInst>(&instruction);
      if (store != nullptr && buffer_of(*store) == kOutputBuffer) stores.push_back(store);
    }
    if (stores.empty()) continue;
    const size_t bytes = function.getDataLayout().getTypeStoreSize(stores[0]->getValueOperand()->getType());
    const size_t pieces = std::max<size_t>(least_bytes / bytes, 1), batch = rows * pieces;
    for (size_t first = 0; first + batch <= stores.size(); first += batch) {
      const auto last = stores[first + batch - 1]->getIterator();
      for (size_t i = 0; i + 1 < batch; i++) stores[first + (i % pieces * rows) + (i / pieces)]->moveBefore(last);
    }
  }
}

// Its block is aligned to its own size, and volatile keeps the blocks in order.
void stream(llvm::StoreInst &store) {
  llvm::IRBuilder<> builder(&store);
  Value *block = store.getValueOperand();
  const unsigned bytes = store.getDataLayout().getTypeStoreSize(block->getType());
  // On x86, LLVM would fold the store into a conversion to f16, which cannot stream. Empty assembly keeps them apart.
  if (block->getType()->getScalarSizeInBits() == 16 && bytes >= 16 && store.getModule()->getTargetTriple().isX86()) {
    block = builder.CreateBitCast(block, llvm::FixedVectorType::get(builder.getFloatTy(), bytes / 4));
    auto *same = llvm::FunctionType::get(block->getType(), {block->getType()}, /*isVarArg=*/false);
    store.setOperand(0, builder.CreateCall(llvm::InlineAsm::get(same, "", "=x,0", /*hasSideEffects=*/false), {block}));
  }
  store.setAlignment(llvm::Align(bytes));
  store.setVolatile(true);
  store.setMetadata(llvm::LLVMContext::MD_nontemporal,
                    llvm::MDNode::get(store.getContext(), llvm::ConstantAsMetadata::get(builder.getInt32(1))));
}

// Streaming stores go around the cache. They are weakly ordered on x86, so the kernel ends with a fence.
void stream_output(Function &function) {
  for (Instruction &instruction : llvm::make_early_inc_range(llvm::instructions(function))) {
    if (auto *store = llvm::dyn_cast<llvm::StoreInst>(&instruction); store != nullptr && is_output(*store)) {
      stream(*store);
    } else if (llvm::isa<llvm::ReturnInst>(instruction) && function.getParent()->getTargetTriple().isX86()) {
      llvm::IRBuilder<>(&instruction).CreateIntrinsic(llvm::Intrinsic::x86_sse_sfence, {});
    }
  }
}

void set_target(Function &function, const TargetRow &target) {
  function.addFnAttr("target-cpu", target.llvm_cpu);
  function.addFnAttr("tune-cpu", target.llvm_tune);
  // Gathers are slow on many x86 CPUs, and qemu 7 runs some of them wrongly.
  const bool may_gather = target.architecture == Architecture::kX86 && target.vector_bytes > 16;
  function.addFnAttr("target-features", target.llvm_features + std::string(may_gather ? ",+prefer-no-gather" : ""));
  function.addFnAttr("prefer-vector-width", std::to_string(8 * target.vector_bytes));
  function.setVisibility(llvm::GlobalValue::HiddenVisibility);
  function.setAlignment(llvm::Align(64));
  function.setDoesNotThrow();
}

}  // namespace

void finish(const Halide::Internal::Stmt &body, const Finishing &finishing, const std::string &object_path,
            const std::string &assembly_path) {
  llvm::LLVMContext context;
  llvm::Module module(finishing.symbol, context);
  auto *type = llvm::FunctionType::get(llvm::Type::getInt32Ty(context), {llvm::PointerType::get(context, 0)}, false);
  Function &function = *Function::Create(type, llvm::GlobalValue::ExternalLinkage, finishing.symbol, module);
  set_target(function, row_of(finishing.target));
  CpuTranslator translator(function, finishing);
  llvm::IRBuilder<> &end = translator.translate(body);
  end.CreateRet(end.getInt32(finishing.result));
  optimise(module, finishing.target, "default<O3>");

  if (finishing.rows_together > 1)
    store_rows_together(function, finishing.rows_together, finishing.streaming_alignment);
  choose_roundings(function);
  if (finishing.streaming_alignment != 0) stream_output(function);
  allow_output_in_place(function);

  if (!assembly_path.empty()) {
    write_machine_code(*llvm::CloneModule(module), finishing.target, llvm::CodeGenFileType::AssemblyFile,
                       assembly_path);
  }
  write_machine_code(module, finishing.target, llvm::CodeGenFileType::ObjectFile, object_path);
}

}  // namespace normkiln::compiler

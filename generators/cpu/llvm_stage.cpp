#include "generators/cpu/llvm_stage.h"

#include <llvm/ADT/PostOrderIterator.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/IR/CFG.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/PatternMatch.h>
#include <llvm/Transforms/Utils/Cloning.h>
#include <llvm/Transforms/Utils/Local.h>

#include "generators/algorithm/rows.h"
#include "generators/ir/files.h"
#include "generators/ir/machine_code.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {
namespace {

using llvm::Function;
using llvm::Instruction;
using llvm::Value;

// LLVM keeps the tag only in the lanes that are used, so it is not always a whole broadcast.
bool is_fuse_tag(const Value *value) {
  if (const auto *call = llvm::dyn_cast<llvm::CallInst>(value)) return call->getCalledOperand()->getName() == kFuseTag;
  if (!llvm::isa<llvm::InsertElementInst, llvm::ExtractElementInst, llvm::ShuffleVectorInst>(value)) return false;
  const auto *move = llvm::cast<Instruction>(value);
  return llvm::any_of(move->operand_values(), is_fuse_tag);
}

bool match_tagged_product(Value *value, Value *&a, Value *&b) {
  using namespace llvm::PatternMatch;
  Value *left = nullptr, *right = nullptr;
  if (!match(value, m_FMul(m_Value(left), m_Value(right)))) return false;
  if (is_fuse_tag(left)) std::swap(left, right);
  return is_fuse_tag(right) && match(left, m_FMul(m_Value(a), m_Value(b)));
}

void remove_addend_tags(Function &function) {
  Function *tag = function.getParent()->getFunction(kAddendTag);
  while (tag != nullptr && !tag->use_empty()) {
    auto *call = llvm::cast<Instruction>(tag->user_back());
    call->replaceAllUsesWith(llvm::ConstantFP::get(call->getType(), 1));
    call->eraseFromParent();
  }
  for (llvm::BasicBlock *block : llvm::ReversePostOrderTraversal(&function)) llvm::SimplifyInstructionsInBlock(block);
}

// A tag that is left over is an error, so an optimisation that hides a product cannot change the bits unnoticed.
void fuse_tagged_products(Function &function) {
  llvm::SmallVector<llvm::WeakTrackingVH> replaced;
  for (Instruction &add : llvm::instructions(function)) {
    if (add.getOpcode() != Instruction::FAdd) continue;
    for (const int side : {0, 1}) {
      Value *a = nullptr, *b = nullptr;
      if (!match_tagged_product(add.getOperand(side), a, b)) continue;
      llvm::IRBuilder<> builder(&add);
      add.replaceAllUsesWith(
          builder.CreateIntrinsic(llvm::Intrinsic::fma, {add.getType()}, {a, b, add.getOperand(1 - side)}));
      replaced.emplace_back(&add);
      break;
    }
  }
  llvm::RecursivelyDeleteTriviallyDeadInstructions(replaced);
  Function *tag = function.getParent()->getFunction(kFuseTag);
  if (tag == nullptr) return;
  for (llvm::User *call : llvm::make_early_inc_range(tag->users())) {
    if (!call->use_empty()) throw std::runtime_error("LLVM hid a product that has to be fused");
    llvm::cast<Instruction>(call)->eraseFromParent();
  }
}

// Halide names the buffer of each access in its alias metadata.
llvm::StringRef buffer_of(const Instruction &access) {
  const llvm::MDNode *tag = access.getMetadata(llvm::LLVMContext::MD_tbaa);
  if (tag == nullptr) return "";
  const auto *type = llvm::cast<llvm::MDNode>(tag->getOperand(1));
  return llvm::cast<llvm::MDString>(type->getOperand(0))->getString().split('.').first;
}

bool is_output(const Instruction &access) { return buffer_of(access).starts_with(kOutputBuffer); }

// Halide promises LLVM that buffers never overlap, which would let it move a load below the store that overwrites it.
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

// Halide's prefetch asks for data that is used once, which evicts a row before its second pass.
void keep_prefetches_in_cache(Function &function, Prefetch level) {
  for (Instruction &instruction : llvm::instructions(function)) {
    auto *call = llvm::dyn_cast<llvm::IntrinsicInst>(&instruction);
    if (call == nullptr || call->getIntrinsicID() != llvm::Intrinsic::prefetch) continue;
    call->setArgOperand(2, llvm::IRBuilder<>(call).getInt32(level == Prefetch::kL2 ? 2 : 3));
  }
}

void set_target(Function &function, const TargetRow &target) {
  function.addFnAttr("target-cpu", target.llvm_cpu);
  function.addFnAttr("tune-cpu", target.llvm_tune);
  function.addFnAttr("target-features", target.llvm_features);
  function.addFnAttr("prefer-vector-width", std::to_string(8 * target.vector_bytes));
  function.setVisibility(llvm::GlobalValue::HiddenVisibility);
  function.setAlignment(llvm::Align(64));
}

}  // namespace

void finish(const std::string &bitcode_path, const Finishing &finishing, const std::string &object_path,
            const std::string &assembly_path) {
  llvm::LLVMContext context;
  const auto bitcode = read_file(bitcode_path);
  const std::unique_ptr<llvm::Module> module = value_or_throw(llvm::parseBitcodeFile(*bitcode, context));
  Function &function = *module->getFunction(finishing.symbol);

  fuse_tagged_products(function);
  remove_addend_tags(function);
  if (finishing.rows_together > 1)
    store_rows_together(function, finishing.rows_together, finishing.streaming_alignment);
  if (finishing.streaming_alignment != 0) stream_output(function);
  allow_output_in_place(function);
  keep_prefetches_in_cache(function, finishing.prefetch);
  set_target(function, row_of(finishing.target));
  if (llvm::NamedMDNode *compilers = module->getNamedMetadata("llvm.ident")) compilers->eraseFromParent();  // 600 bytes

  if (!assembly_path.empty()) {
    write_machine_code(*llvm::CloneModule(*module), finishing.target, llvm::CodeGenFileType::AssemblyFile,
                       assembly_path);
  }
  write_machine_code(*module, finishing.target, llvm::CodeGenFileType::ObjectFile, object_path);
}

}  // namespace normkiln::compiler

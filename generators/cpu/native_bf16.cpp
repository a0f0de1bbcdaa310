#include "generators/cpu/native_bf16.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>

#include "runtime/abi/kernel.h"

namespace normkiln::compiler {
namespace {

constexpr const char *kEitherRounding = "either_rounding";

using Roundings = std::vector<llvm::CallInst *>;

// Moves what only `rare` needs out of the block before it.
void sink_into(llvm::BasicBlock &rare, llvm::BasicBlock &before) {
  for (llvm::Instruction &instruction : llvm::make_early_inc_range(llvm::reverse(before))) {
    const auto is_rare = [&](llvm::User *user) { return llvm::cast<llvm::Instruction>(user)->getParent() == &rare; };
    if (!instruction.mayReadOrWriteMemory() && !instruction.isTerminator() && !llvm::isa<llvm::PHINode>(instruction) &&
        llvm::all_of(instruction.users(), is_rare))
      instruction.moveBefore(rare, rare.begin());
  }
}

// The instruction turns subnormals into zeros, so a zero among its results sends all of them the plain way.
void branch(const Roundings &roundings, llvm::Instruction &first_use, llvm::Value *has_instruction) {
  llvm::BasicBlock *before = first_use.getParent(), *after = before->splitBasicBlock(&first_use);
  const auto block = [&] { return llvm::BasicBlock::Create(after->getContext(), "", after->getParent(), after); };
  llvm::BasicBlock *native = block(), *plain = block();
  llvm::MDNode *likely = llvm::MDBuilder(after->getContext()).createLikelyBranchWeights();
  before->getTerminator()->eraseFromParent();
  llvm::IRBuilder<>(before).CreateCondBr(has_instruction, native, plain);
  const auto end_of_plain = llvm::IRBuilder<>(plain).CreateBr(after)->getIterator();

  llvm::IRBuilder<> b(native);
  llvm::Type *bits = roundings[0]->getType(), *half = roundings[0]->getArgOperand(0)->getType();
  // LLVM is not told of the extension, since it would then use it anywhere.
  auto *convert = llvm::InlineAsm::get(llvm::FunctionType::get(bits, {half, half}, /*isVarArg=*/false),
                                       "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", /*hasSideEffects=*/true);
  llvm::Value *is_exact = nullptr;
  for (llvm::CallInst *rounding : roundings) {
    llvm::Value *halves = b.CreateCall(convert, {rounding->getArgOperand(0), rounding->getArgOperand(1)});
    llvm::Value *is_nonzero = b.CreateIsNotNull(b.CreateAnd(halves, 0x7fff));
    is_exact = is_exact == nullptr ? is_nonzero : b.CreateAnd(is_exact, is_nonzero);
    llvm::PHINode *result = llvm::IRBuilder<>(after, after->begin()).CreatePHI(bits, 2);
    rounding->replaceAllUsesWith(result);
    rounding->moveBefore(end_of_plain);
    result->addIncoming(b.CreateShuffleVector(halves, llvm::createInterleaveMask(16, 2)), native);
    result->addIncoming(rounding, plain);
  }
  b.CreateCondBr(b.CreateAndReduce(is_exact), after, plain, likely);
  sink_into(*plain, *before);
  for (llvm::CallInst *rounding : roundings) {
    rounding->replaceAllUsesWith(rounding->getArgOperand(2));
    rounding->eraseFromParent();
  }
}

}  // namespace

llvm::Value *either_rounding(llvm::IRBuilder<> &builder, llvm::Value *even, llvm::Value *odd, llvm::Value *plain) {
  llvm::CallInst *call =
      builder.CreateCall(builder.GetInsertBlock()->getModule()->getOrInsertFunction(
                             kEitherRounding, plain->getType(), even->getType(), odd->getType(), plain->getType()),
                         {even, odd, plain});
  call->setDoesNotAccessMemory();
  call->setDoesNotThrow();
  call->addFnAttr(llvm::Attribute::WillReturn);
  return call;
}

void choose_roundings(llvm::Function &function) {
  const llvm::Function *marker = function.getParent()->getFunction(kEitherRounding);
  if (marker == nullptr) return;
  // Those that come before the first use of any of them share a branch.
  std::vector<std::pair<Roundings, llvm::Instruction *>> batches;
  for (llvm::BasicBlock &block : function) {
    Roundings pending;
    for (llvm::Instruction &instruction : block) {
      const auto is_pending = [&](llvm::Value *operand) { return llvm::is_contained(pending, operand); };
      if (!pending.empty() && (instruction.isTerminator() || llvm::any_of(instruction.operands(), is_pending)))
        batches.emplace_back(std::exchange(pending, {}), &instruction);
      auto *call = llvm::dyn_cast<llvm::CallInst>(&instruction);
      if (call != nullptr && call->getCalledFunction() == marker) pending.push_back(call);
    }
  }
  llvm::IRBuilder<> entry(&function.getEntryBlock(), function.getEntryBlock().getFirstNonPHIOrDbgOrAlloca());
  llvm::Value *place =
      entry.CreateConstGEP1_64(entry.getInt8Ty(), function.getArg(0), offsetof(internal::KernelArguments, rounds_bf16));
  llvm::Value *has_instruction = entry.CreateIsNotNull(entry.CreateLoad(entry.getInt32Ty(), place));
  // From the end, so that a block that is split keeps the batches that are still to come.
  for (const auto &[roundings, first_use] : llvm::reverse(batches)) branch(roundings, *first_use, has_instruction);
}

}  // namespace normkiln::compiler

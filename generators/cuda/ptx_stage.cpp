#include "generators/cuda/ptx_stage.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/IR/InlineAsm.h>

#include "generators/cuda/ptx_instructions.h"
#include "generators/ir/files.h"
#include "generators/ir/machine_code.h"
#include "generators/ir/translator.h"

namespace normkiln::compiler {
namespace {

using namespace Halide::Internal;
using llvm::Value;

constexpr unsigned kSharedAddressSpace = 3;

// Unrolling and hoisting cost registers, which the driver's compiler counts and LLVM does not.
constexpr const char *kTidying = "sroa,early-cse,simplifycfg,instcombine<no-verify-fixpoint>,gvn,adce,simplifycfg";

class PtxTranslator : public Translator {
 public:
  PtxTranslator(llvm::Function &function, std::span<const Routine> routines)
      : Translator(function, ptx::kArguments, routines, /*vector_bytes=*/0) {}

 private:
  Value *memory(const Allocate &allocate) override {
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

  Value *own_call(const Call &op) override {
    if (op.name.starts_with("llvm."))
      return builder_.CreateCall(function_.getParent()->getOrInsertFunction(op.name, type_of(op.type)));
    return op.name.ends_with(";") || op.name.starts_with("//") ? line_of_ptx(op, values(op.args)) : nullptr;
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
};

// The text is shipped, and a third of it would be indentation and LLVM's notes.
std::string without_padding(llvm::StringRef ptx) {
  std::string text(ptx.size() + 1, ' ');
  char *end = text.data();  // this code is not optimised, so each use of a string would be a call
  for (const llvm::StringRef padded : llvm::split(ptx, '\n')) {
    const llvm::StringRef line = padded.trim();
    if (line.empty() || line.ends_with(" inline asm")) continue;
    for (const char c : line) {
      const bool is_blank = c == ' ' || c == '\t';
      if (!is_blank || (end[-1] != ' ' && end[-1] != ',')) *end++ = is_blank ? ' ' : c;
    }
    *end++ = '\n';
  }
  return {text.data(), end};
}

}  // namespace

std::string ptx_for(Target gpu, std::string text) {
  const std::string target = std::string(".target ") + row_of(Target::kCuda).llvm_cpu;
  text.replace(text.find(target), target.size(), std::string(".target ") + name_of(gpu));
  const size_t wait = text.find(ptx::kWaitLine);
  if (wait == std::string::npos) throw std::logic_error("a kernel does not wait for the one in front");
  return text.erase(wait, (row_of(gpu).overlaps ? text.find("griddep", wait) : text.find('\n', wait) + 1) - wait);
}

std::string write_ptx(const Stmt &thread, const PtxEntry &entry, const std::string &scratch_path) {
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
  PtxTranslator(*function, entry.routines).translate(thread).CreateRetVoid();
  optimise(module, Target::kCuda, kTidying);
  if (!entry.routines.empty()) optimise(module, Target::kCuda, "always-inline,globaldce");  // equal calls are now one
  write_machine_code(module, Target::kCuda, llvm::CodeGenFileType::AssemblyFile, scratch_path);
  return without_padding(read_file(scratch_path)->getBuffer());
}

}  // namespace normkiln::compiler

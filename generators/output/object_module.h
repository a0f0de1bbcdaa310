// An object file of constants and small functions, built in LLVM's IR.
#pragma once

#include <llvm/IR/Constants.h>
#include <llvm/IR/IRBuilder.h>

#include <bit>
#include <map>

#include "generators/ir/machine_code.h"

namespace normkiln::compiler {

// The compiler and every target are 64-bit and little-endian, so plain data is copied byte for byte.
static_assert(sizeof(void *) == 8 && std::endian::native == std::endian::little);

// Its symbols are hidden.
class ObjectModule {
 public:
  using Constant = llvm::Constant;

  // The bytes of a value without padding, but for the pointers at these offsets.
  template <typename T>
  Constant *bytes(const T &value, const std::map<size_t, Constant *> &pointers = {}) {
    const llvm::ArrayRef all(reinterpret_cast<const uint8_t *>(&value), sizeof(T));
    std::vector<Constant *> parts;
    size_t done = 0;
    for (const auto &[offset, pointer] : pointers) {
      parts.insert(parts.end(), {llvm::ConstantDataArray::get(context_, all.slice(done, offset - done)), pointer});
      done = offset + sizeof(void *);
    }
    parts.push_back(llvm::ConstantDataArray::get(context_, all.drop_front(done)));
    return record(parts);
  }

  Constant *record(llvm::ArrayRef<Constant *> fields) { return llvm::ConstantStruct::getAnon(context_, fields); }
  Constant *null() { return llvm::ConstantPointerNull::get(pointer_type()); }
  Constant *integer(int32_t value) { return llvm::ConstantInt::get(llvm::Type::getInt32Ty(context_), value); }
  Constant *text(const std::string &value) { return global(llvm::ConstantDataArray::getString(context_, value)); }

  // Private unless it has a symbol.
  llvm::GlobalVariable *global(Constant *value, const std::string &symbol = "") {
    const auto linkage = symbol.empty() ? llvm::GlobalValue::PrivateLinkage : llvm::GlobalValue::ExternalLinkage;
    auto *variable = new llvm::GlobalVariable(module_, value->getType(), true, linkage, value, symbol);
    if (!symbol.empty()) variable->setVisibility(llvm::GlobalValue::HiddenVisibility);
    variable->setAlignment(llvm::Align(alignof(KernelTable)));
    return variable;
  }

  // The address of what another object defines.
  llvm::GlobalValue *external(const std::string &symbol) {
    llvm::GlobalValue *known = module_.getNamedValue(symbol);
    return known != nullptr ? known : function(symbol, llvm::FunctionType::get(pointer_type(), false));
  }

  // A function that hands its pointer parameters, and then `more`, to `callee`, and returns what that does: a pointer
  // or a status.
  llvm::Function *relay(const std::string &symbol, size_t parameters, const std::string &callee,
                        llvm::ArrayRef<Constant *> more, bool returns_pointer = false) {
    llvm::Type *result = returns_pointer ? static_cast<llvm::Type *>(pointer_type()) : integer(0)->getType();
    std::vector<llvm::Type *> types(parameters, pointer_type());
    llvm::Function *defined = function(symbol, llvm::FunctionType::get(result, types, false));
    std::vector<llvm::Value *> arguments;
    for (llvm::Argument &argument : defined->args()) arguments.push_back(&argument);
    for (Constant *value : more) {
      arguments.push_back(value);
      types.push_back(value->getType());
    }
    llvm::IRBuilder<> body(llvm::BasicBlock::Create(context_, "", defined));
    llvm::CallInst *call = body.CreateCall(llvm::FunctionType::get(result, types, false), external(callee), arguments);
    call->setTailCall();
    body.CreateRet(call);
    return defined;
  }

  // For the architecture of `cpu`.
  void write(Target cpu, const std::string &path) {
    write_machine_code(module_, cpu, llvm::CodeGenFileType::ObjectFile, path);
  }

 private:
  llvm::PointerType *pointer_type() { return llvm::PointerType::get(context_, 0); }
  llvm::Function *function(const std::string &symbol, llvm::FunctionType *type) {
    auto *function = llvm::Function::Create(type, llvm::GlobalValue::ExternalLinkage, symbol, module_);
    function->setVisibility(llvm::GlobalValue::HiddenVisibility);
    return function;
  }

  llvm::LLVMContext context_;
  llvm::Module module_{"normkiln", context_};
};

}  // namespace normkiln::compiler

#include "generators/output/symbols.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ObjCopy/CommonConfig.h>
#include <llvm/ObjCopy/ELF/ELFConfig.h>
#include <llvm/ObjCopy/ELF/ELFObjcopy.h>
#include <llvm/Object/ELFObjectFile.h>
#include <llvm/Support/xxhash.h>

#include <deque>
#include <nlohmann/json.hpp>

#include "generators/ir/files.h"

namespace normkiln::compiler {
namespace {

std::string digest_of_bytes(llvm::StringRef bytes) {
  return llvm::utohexstr(llvm::xxh3_64bits(bytes), /*LowerCase=*/true, /*Width=*/16);
}

}  // namespace

std::string digest_of(const Op &op) {
  const auto file = nlohmann::ordered_json::parse(op.description()).at("file");
  std::string text = op.is_private() ? "private" : "";
  for (const char *key : {"version", "name", "inputs", "outputs"}) text += file.at(key).dump();
  for (std::string line : file.at("formula")) {
    std::erase_if(line, llvm::isSpace);
    text += line + "\n";
  }
  return digest_of_bytes(text);
}

std::string function_name(const Op *op, Pass pass) {
  if (op == nullptr) return std::string("normkiln_") + name_of(pass);
  return "normkiln_" + op->name() + (pass == Pass::kBackward ? "_backward" : "");
}

std::string function_symbol(const Op *op, const std::string &name) {
  return op != nullptr ? name + "_" + digest_of(*op) : name;
}

std::string symbol_with_digest(const std::string &symbol, std::string_view contents) {
  return symbol + "_" + digest_of_bytes(contents);
}

std::string symbol_in_object(const std::string &symbol, const std::filesystem::path &object) {
  return symbol_with_digest(symbol, read_file(object)->getBuffer());
}

std::string copy_with_digests(const std::filesystem::path &object) {
  namespace objcopy = llvm::objcopy;
  const auto bytes = read_file(object);
  const auto parsed = value_or_throw(llvm::object::ObjectFile::createELFObjectFile(*bytes));
  objcopy::CommonConfig changes;
  std::deque<std::string> names;  // which `changes` points into
  for (const llvm::object::SymbolRef &symbol : parsed->symbols()) {
    const uint32_t flags = value_or_throw(symbol.getFlags());
    if ((flags & symbol.SF_Global) == 0 || (flags & symbol.SF_Undefined) != 0) continue;
    const llvm::StringRef name = value_or_throw(symbol.getName());
    changes.SymbolsToRename[name] = names.emplace_back(symbol_with_digest(name.str(), bytes->getBuffer()));
  }
  std::string renamed;
  llvm::raw_string_ostream out(renamed);
  auto &elf = llvm::cast<llvm::object::ELFObjectFileBase>(*parsed);
  if (llvm::Error error = objcopy::elf::executeObjcopyOnBinary(changes, objcopy::ELFConfig(), elf, out)) {
    throw std::runtime_error(object.string() + ": " + llvm::toString(std::move(error)));
  }
  const std::string copy = object.parent_path() / (symbol_with_digest(object.stem(), bytes->getBuffer()) + ".o");
  write_file(copy, renamed);
  return copy;
}

}  // namespace normkiln::compiler

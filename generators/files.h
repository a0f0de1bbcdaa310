// LLVM's files and errors, with exceptions.
#pragma once

#include <llvm/Support/Error.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>

#include <stdexcept>

namespace normkiln::compiler {

template <typename T>
T value_or_throw(llvm::Expected<T> result) {
  if (!result) throw std::runtime_error(llvm::toString(result.takeError()));
  return std::move(*result);
}

inline std::unique_ptr<llvm::MemoryBuffer> read_file(const std::string &path) {
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file) throw std::runtime_error(path + ": cannot be read: " + file.getError().message());
  return std::move(*file);
}

// Replaces the file whole or not at all.
inline void write_file(const std::string &path, llvm::StringRef bytes) {
  llvm::Error error = llvm::writeToOutput(path, [&](llvm::raw_ostream &file) {
    file << bytes;
    return llvm::Error::success();
  });
  if (error) throw std::runtime_error("cannot write " + llvm::toString(std::move(error)));
}

}  // namespace normkiln::compiler

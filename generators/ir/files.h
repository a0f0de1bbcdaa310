// LLVM's files and errors, with exceptions.
#pragma once

#include <llvm/Support/Error.h>
#include <llvm/Support/FileSystem.h>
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

// Replaces the file whole or not at all. llvm::writeToOutput would keep what a full disk has cut short.
inline void write_file(const std::string &path, llvm::StringRef bytes) {
  const auto check = [&](llvm::Error error) {
    if (error) throw std::runtime_error(path + ": cannot be written: " + llvm::toString(std::move(error)));
  };
  auto temporary = llvm::sys::fs::TempFile::create(path + ".%%%%%%");
  check(temporary.takeError());
  llvm::raw_fd_ostream file(temporary->FD, /*shouldClose=*/false, /*unbuffered=*/true);
  file << bytes;
  const std::error_code failure = file.error();
  file.clear_error();
  check(llvm::joinErrors(llvm::errorCodeToError(failure), failure ? temporary->discard() : temporary->keep(path)));
}

}  // namespace normkiln::compiler

#include "generators/output/linker.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/Program.h>

#include <cstdlib>

#include "generators/ir/files.h"

namespace normkiln::compiler {

SharedLinker::SharedLinker() {
  const char *variable = std::getenv("CC");
  const llvm::StringRef given = variable != nullptr ? variable : "";
  llvm::SmallVector<llvm::StringRef> words;  // such as "ccache gcc", or one path with spaces
  if (llvm::sys::fs::can_execute(given)) words.push_back(given);
  if (words.empty()) llvm::SplitString(given, words);
  if (words.empty()) words.emplace_back("cc");
  command_.assign(words.begin(), words.end());
  const auto program = llvm::sys::findProgramByName(words[0]);
  if (!program || !llvm::sys::fs::can_execute(*program)) {
    throw std::runtime_error("--output: a shared library is linked by a C compiler, but \"" + command_[0] +
                             "\" was not found; install one (Debian: gcc), or set CC");
  }
  command_[0] = *program;
}

void SharedLinker::link(const std::filesystem::path &archive, const std::filesystem::path &library) const {
  // Of the project's own symbols, only the public ones are not hidden. The script also hides those of the C++ headers.
  const std::string script = archive.string() + ".map", script_flag = "--version-script=" + script;
  write_file(script, "{ global: normkiln_*; local: *; };\n");
  std::vector<llvm::StringRef> words(command_.begin(), command_.end());
  words.insert(words.end(),
               {"-shared", "-o", library.native(), "-Wl,-Bsymbolic,-z,defs,-z,noexecstack", "-Xlinker", script_flag,
                "-Wl,--whole-archive", archive.native(), "-Wl,--no-whole-archive,--as-needed", "-lm", "-ldl"});
  std::string problem;
  if (llvm::sys::ExecuteAndWait(words[0], words, std::nullopt, {}, 0, 0, &problem) == 0) return;
  throw std::runtime_error(command_[0] + " could not link the shared library" +
                           (problem.empty() ? "" : ": " + problem) +
                           "; CC has to name a C compiler for the library's architecture");
}

}  // namespace normkiln::compiler

// The schedule file on the disk.
#pragma once

#include "tools/os/files.h"
#include "tools/tune/document.h"

namespace normkiln::tune {

// Empty if there is no file. Throws if it cannot be read or replaced, or is for another target.
Document open_output(const fs::path &path, Target target);

// Writes nothing if the file says the same already. The file keeps its comments and its layout.
void save_output(const fs::path &path, const Document &document);

// On one line, with keys in the order that the shipped files have.
std::string inline_text(const json &value);

}  // namespace normkiln::tune

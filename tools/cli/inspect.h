// `normkiln list`, `explain` and `check`. Each returns its exit status, or throws.
#pragma once

#include "tools/verify/shape.h"

namespace normkiln::tools {

int list(const std::vector<normkiln_op> &ops);
int write_ptx(const std::vector<normkiln_op> &ops, const std::filesystem::path &folder);
int explain(Case call, const std::vector<Pass> &passes);
int check(const std::vector<normkiln_op> &ops, normkiln_device device);

}  // namespace normkiln::tools

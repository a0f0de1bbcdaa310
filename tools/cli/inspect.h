// `normkiln list`, `explain` and `check`. Each returns its exit status, or throws.
#pragma once

#include "tools/verify/shape.h"

namespace normkiln::tools {

int list();
int explain(Case call, const std::vector<Pass> &passes);
int check(normkiln_device device);

}  // namespace normkiln::tools

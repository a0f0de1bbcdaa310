// The values that a kernel keeps between its sweeps over a row.
#pragma once

#include <set>

#include "generators/spec/op.h"

namespace normkiln::compiler {

// A streamed output is not in the cache, and a backward may have none to write.
constexpr bool reads_outputs_back(const Conditions &kernel) {
  return kernel.pass == Pass::kForward && kernel.streams == 0;
}

// The nodes of an op file's formula that several sweeps need, and that cost more than reading them back.
struct Keeping {
  Result in_output = {"", -1};  // see Rows::store_and_keep()
  std::set<int> in_scratch;
};
Keeping keeping_of(const Conditions &kernel);

// The most rows of values for a row, apart from those: what is rotated or grouped, and the values of groups.
int rows_for_neighbours(const Formula &formula, bool has_routines);

// A bound on the values that the elements of a row share.
int most_values_of_a_row(const Conditions &kernel);

}  // namespace normkiln::compiler

#include "generators/unused.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <set>

namespace normkiln::compiler {
namespace {

using std::ranges::count;
using DtypesByOp = std::map<normkiln_op, std::set<normkiln_dtype>>;  // a shipped op has f64 only on request

// What the library would need for all of the entry's kernels.
std::set<std::string> lacks_of(const Entry &entry, const LibraryContents &contents, const DtypesByOp &dtypes) {
  std::set<std::string> lacks;
  bool finds_op = false;
  for (const KernelSpec &kernel : entry.kernels) {
    const Conditions &c = kernel.conditions;
    if (count(contents.targets, c.target) == 0) return {std::string("targets lack ") + file_name_of(c.target)};
    if (c.target == Target::kCuda && (c.gpus & contents.gpus) == 0)
      return {std::string("targets lack ") + file_name_of(best_gpu(c.gpus, INT32_MAX))};
    const bool has_op = count(contents.ops, c.form.op) > 0;
    finds_op = finds_op || has_op;
    if (!has_op && entry.is_for_every_op_file && !is_norm(c.form.op)) continue;
    if (!has_op) lacks.insert(std::string("ops lack ") + name_of(c.form.op));
    if (count(contents.passes, c.pass) == 0) lacks.insert(std::string("passes lack ") + name_of(c.pass));
    const auto found = dtypes.find(c.form.op);
    if (found != dtypes.end() ? !found->second.contains(c.dtype)
                              : !contents.dtypes.empty() && count(contents.dtypes, c.dtype) == 0) {
      lacks.insert(std::string("dtypes lack ") + name_of(c.dtype));
    }
  }
  if (!finds_op && lacks.empty() && !entry.kernels.empty()) lacks.insert("ops lack an op file for \"*\"");
  return lacks;
}

// Such as "kernels[0], kernels[3] to kernels[9]".
std::string entry_names(const std::vector<size_t> &indices) {
  const auto name = [&](size_t i) { return "kernels[" + std::to_string(indices[i]) + "]"; };
  std::string text;
  for (size_t first = 0, last = 0; first < indices.size(); first = ++last) {
    while (last + 1 < indices.size() && indices[last + 1] == indices[last] + 1) last++;
    text += (first == 0 ? "" : ", ") + name(first) + (last == first ? "" : " to " + name(last));
  }
  return text;
}

void mention_left_out(const ScheduleFile &file, const LibraryContents &contents, const DtypesByOp &dtypes,
                      const std::vector<KernelSpec> &kernels) {
  std::set<std::string> compiled;
  for (const KernelSpec &kernel : kernels) {
    if (kernel.file == file.path) compiled.insert(kernel.entry);
  }
  std::map<std::string, std::vector<size_t>> entries;
  for (size_t i = 0; i < file.entries.size(); i++) {
    const Entry &entry = file.entries[i];
    const std::set<std::string> lacks = lacks_of(entry, contents, dtypes);
    for (const std::string &lack : lacks) entries[" where this library's " + lack].push_back(i);
    if (lacks.empty() && !entry.kernels.empty() && !compiled.contains(entry.kernels[0].entry))
      entries[", since an earlier entry also takes its rows, in a shorter last step; move it up, or remove it"]
          .push_back(i);
  }
  for (const auto &[reason, indices] : entries) {
    std::cerr << file.path << ": " << entry_names(indices) << ": left out" << reason << "\n";
  }
}

}  // namespace

void mention_unused(const LibraryContents &contents, const std::vector<KernelSpec> &kernels) {
  DtypesByOp dtypes;
  for (const KernelSpec &kernel : kernels) dtypes[kernel.conditions.form.op].insert(kernel.conditions.dtype);
  const auto is_used = [&](const ScheduleFile &file) {
    return std::ranges::any_of(kernels, [&](const KernelSpec &kernel) { return kernel.file == file.path; });
  };
  const Target best =
      *std::ranges::max_element(contents.targets, {}, [](Target t) { return t == Target::kCuda ? Target{} : t; });
  const bool best_has_own =
      std::ranges::any_of(contents.own, [&](const ScheduleFile &f) { return f.target == best && is_used(f); });
  for (const ScheduleFile &file : contents.own) {
    if (!is_used(file)) {
      std::cerr << file.path
                << ": not used, since it has no kernel for this library's targets, ops, dtypes and passes\n";
    } else if (!best_has_own && file.target != Target::kCuda) {
      std::cerr << file.path << ": not used on a CPU with " << name_of(best) << "; add a file for "
                << file_name_of(best) << ", or leave that target out\n";
    }
    mention_left_out(file, contents, dtypes, kernels);
  }
}

}  // namespace normkiln::compiler

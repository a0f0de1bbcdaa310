#include "generators/contents.h"

#include <llvm/ADT/StringExtras.h>

#include <set>

#include "generators/spec/json_file.h"

namespace normkiln::compiler {

GivenFiles read_files(const std::vector<std::string> &files, const std::filesystem::path &shipped_schedules) {
  std::error_code no_folder;
  const auto folder = std::filesystem::canonical(shipped_schedules / ".." / "ops", no_folder);
  for (const std::filesystem::path &file : std::filesystem::recursive_directory_iterator(folder, no_folder)) {
    if (file.extension() == ".json") read_op_file(file, /*is_private=*/file.parent_path() == folder / "private");
  }
  GivenFiles given;
  std::vector<std::pair<std::string, std::string>> schedules;
  for (const std::string &file : files) {
    const std::string text = read_json_text(file);  // once, since it may be a pipe
    if (!is_op_file(parse_json(text, file))) {
      schedules.emplace_back(file, text);
      continue;
    }
    const Op &op = read_op_text(text, file);
    if (given.ops.emplace(op.name(), &op).second) continue;
    throw std::runtime_error(file + ": name: " + given.ops[op.name()]->file() + " already has an op \"" + op.name() +
                             "\"; rename one, or leave it out");
  }
  for (const auto &[file, text] : schedules) given.schedules.push_back(read_schedule_text(text, file));
  return given;
}

std::vector<normkiln_op> choose_ops(const GivenFiles &given, const std::vector<std::string> &names, bool all) {
  std::vector<normkiln_op> chosen;
  std::vector<std::string> known, offered;
  std::set<normkiln_op> scheduled;  // by name, as the tuner does
  for (const ScheduleFile &file : given.schedules) {
    for (const Entry &entry : file.entries) {
      for (const KernelSpec &kernel : entry.kernels) {
        if (names.empty() && !entry.is_for_every_op_file && !is_norm(kernel.conditions.form.op))
          scheduled.insert(kernel.conditions.form.op);
      }
    }
  }
  for (const normkiln_op op : known_ops()) {
    const std::string &name = known.emplace_back(name_of(op));
    if (!is_private(op)) offered.push_back(name);
    const bool by_default = given.ops.empty() && names.empty() && (all || is_norm(op));
    if (by_default || scheduled.contains(op) || given.ops.contains(name) || std::ranges::count(names, name) > 0)
      chosen.push_back(op);
  }
  for (const std::string &name : names) {
    if (std::ranges::count(known, name) > 0) continue;
    throw std::runtime_error("--ops: unknown op \"" + name + "\"; expected some of " + llvm::join(offered, ", "));
  }
  return chosen;
}

std::vector<Table> empty_tables(const std::vector<normkiln_op> &ops) {
  std::vector<Table> tables;
  for (const normkiln_op op : ops) {
    if (std::ranges::count(tables, find_op(op), &Table::op) == 0) tables.push_back({find_op(op), {}});
  }
  return tables;
}

std::vector<Table> list_tables(const LibraryContents &contents, const GivenFiles &given) {
  std::vector<Table> tables = empty_tables(contents.ops);
  for (Table &table : tables) {
    LibraryContents part = contents;
    std::erase_if(part.ops, [&](normkiln_op op) { return find_op(op) != table.op; });
    part.all_shipped |= table.op != nullptr;  // so an op file needs no schedule of its own to be fast
    if (part.dtypes.empty()) {
      part.dtypes.assign(kDtypes.begin(), kDtypes.end());
      if (table.op != nullptr && !given.ops.contains(table.op->name())) std::erase(part.dtypes, NORMKILN_F64);
    }
    if (table.op != nullptr && table.op->is_private())
      std::erase_if(part.dtypes, [](normkiln_dtype dtype) { return size_of(dtype) != 2; });
    table.kernels = list_kernels(part);
  }
  return tables;
}

}  // namespace normkiln::compiler

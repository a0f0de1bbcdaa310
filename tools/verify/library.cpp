#include "tools/verify/library.h"

#include <dlfcn.h>

#include <cmath>
#include <stdexcept>

#include "runtime/library_file.h"
#include "tools/os/child.h"
#include "tools/os/files.h"
#include "tools/verify/arguments.h"

// normkiln_kernel_tables is hidden, but the wheel's command finds the list in libnormkiln_shared.so.
extern "C" const normkiln::internal::KernelTable *const normkiln_linked_tables[] __asm__(NORMKILN_TABLES_SYMBOL);

namespace normkiln::verify {
namespace {

namespace fs = std::filesystem;
using Tables = std::vector<const KernelTable *>;

constexpr double kLinkLimit = 120;

Tables tables_in(const KernelTable *const *list) {
  Tables tables;
  for (; *list != nullptr; list++) {
    if (all_kernels(**list).empty()) continue;
    if ((*list)->description != nullptr) compiler::read_op_description((*list)->description);
    tables.push_back(*list);
  }
  return tables;
}

Tables &current() {
  static Tables tables = tables_in(normkiln_linked_tables);
  return tables;
}

bool serves(const KernelTable &table, normkiln_op op) {
  return table.description == nullptr ? is_norm(op) : table.signatures[0]->op == op;
}

[[noreturn]] void refuse(const fs::path &path, const std::string &problem) {
  throw std::runtime_error(path.string() + ": " + problem);
}

void *symbol_in(const fs::path &shared, const char *name, const fs::path &path) {
  void *handle = dlopen(fs::absolute(shared).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) refuse(path, std::string("cannot be loaded: ") + dlerror());
  void *symbol = dlsym(handle, name);
  if (symbol == nullptr) refuse(path, "holds normkiln's kernels, but does not export them; give the library itself");
  return symbol;
}

// A static library's symbols are hidden, so a pointer beside them is exported.
const KernelTable *const *link_static(const fs::path &path) {
  const os::TemporaryFolder folder;
  const fs::path source = folder.path() / "tables.c", shared = folder.path() / "tables.so";
  os::replace_file(source, "extern char " NORMKILN_TABLES_SYMBOL "[];\nvoid *tables = " NORMKILN_TABLES_SYMBOL ";\n");
  const os::Ending linked = os::run_program(
      {"cc", "-shared", "-fPIC", "-o", shared, source, fs::absolute(path), "-lm", "-ldl"}, kLinkLimit, INFINITY);
  if (linked.kind != os::Ending::Kind::kDone)
    refuse(path, "cannot be linked here; generate a .so in its place: " + linked.text);
  return *static_cast<const KernelTable *const *const *>(symbol_in(shared, "tables", path));
}

template <typename T>
std::vector<T> in_library(const std::vector<normkiln_op> &ops, const std::vector<T> &wanted, T Conditions::*member) {
  std::vector<T> present, values;
  for (const Kernel *kernel : library_kernels(ops)) present.push_back(kernel->conditions.*member);
  std::ranges::copy_if(wanted, std::back_inserter(values),
                       [&](T value) { return std::ranges::count(present, value) > 0; });
  return values.empty() ? std::vector{present.front()} : values;
}

[[noreturn]] void refuse_op(const std::string &name) {
  std::string names;
  for (const normkiln_op op : library_ops()) names += std::string(names.empty() ? "" : ", ") + name_of(op);
  throw std::runtime_error("this library has no op \"" + name + "\"; expected one of " + names +
                           ", or another --library");
}

}  // namespace

void use_library(const fs::path &path) {
  if (fs::exists(path) && !fs::is_regular_file(path)) refuse(path, "expected a file");
  const std::string bytes = os::read_text(path);
  if (const char *problem = problem_with_library(bytes)) refuse(path, problem);
  Tables &tables = current();  // first, so that the library's op files replace the linked ones of their names
  Tables loaded =
      tables_in(is_static_library(bytes)
                    ? link_static(path)
                    : static_cast<const KernelTable *const *>(symbol_in(path, NORMKILN_TABLES_SYMBOL, path)));
  if (loaded.empty()) refuse(path, "this library has no kernels");
  tables = std::move(loaded);
}

void use_table(const KernelTable &table) {
  std::erase_if(current(), [&](const KernelTable *other) { return serves(*other, table.signatures[0]->op); });
  current().push_back(&table);
}

const Tables &library_tables() { return current(); }

std::vector<const Kernel *> library_kernels(const std::vector<normkiln_op> &ops) {
  std::vector<const Kernel *> kernels;
  for (const KernelTable *table : current()) {
    for (const Kernel &kernel : all_kernels(*table)) {
      if (ops.empty() || std::ranges::count(ops, kernel.conditions.form.op) > 0) kernels.push_back(&kernel);
    }
  }
  return kernels;
}

std::vector<normkiln_op> library_ops(bool with_private) {
  std::vector<normkiln_op> ops;
  for (const Kernel *kernel : library_kernels()) {
    if (std::ranges::count(ops, kernel->conditions.form.op) == 0) ops.push_back(kernel->conditions.form.op);
  }
  std::erase_if(ops, [=](normkiln_op op) { return !with_private && compiler::is_private(op); });
  std::ranges::stable_partition(ops, is_norm);
  return ops;
}

std::vector<normkiln_dtype> usual_dtypes(const std::vector<normkiln_op> &ops) {
  return in_library(ops, {NORMKILN_F32, NORMKILN_BF16, NORMKILN_F16}, &Conditions::dtype);
}

std::vector<Pass> usual_passes(const std::vector<normkiln_op> &ops) {
  return in_library(ops, {Pass::kForward, Pass::kBackward}, &Conditions::pass);
}

normkiln_op op_named(const std::string &name) {
  for (const normkiln_op op : library_ops(/*with_private=*/true)) {
    if (name == name_of(op)) return op;
  }
  refuse_op(name);
}

const KernelTable &table_of(normkiln_op op) {
  for (const KernelTable *table : current()) {
    if (serves(*table, op)) return *table;
  }
  refuse_op(name_of(op));
}

Machine machine_for(normkiln_device device) {
  Machine machine{};
  expect_ok(this_machine(machine));
  if (device == NORMKILN_CUDA) machine.best_target = Target::kCuda;
  return machine;
}

}  // namespace normkiln::verify

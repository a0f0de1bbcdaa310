#include "python/native/registry.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

#include "python/native/lists.h"
#include "python/native/shipped.h"
#include "runtime/call/error.h"
#include "runtime/call/machine.h"
#include "runtime/library_file.h"

namespace normkiln::python {
namespace {

// It only grows, under the GIL, so that a call takes no lock.
std::array<std::atomic<KnownEntry *>, 1 << 18> known;
size_t known_count = 0;

const KnownEntry &make_known(const Entry &entry) {
  if (known_count == known.size()) throw std::length_error("this process has loaded too many ops");
  auto *added = new KnownEntry{entry, static_cast<int64_t>(known_count), {}};
  for (const auto &operands : {entry.signature.tensors, entry.signature.scalars}) {
    for (int i = 0; i < std::ssize(operands); i++) {
      if (operands[i].offset != 0) added->fields.push_back({&operands[i], i});
    }
  }
  std::ranges::sort(added->fields, {},
                    [](const Field &f) { return std::pair(f.operand->is_output(), f.operand->offset); });
  return *(known[known_count++] = added);
}

PyObject *describe_field(const Field &field) {
  const Operand &operand = *field.operand;
  const char *rule = std::array{"op", "arithmetic", "either", "fixed"}[static_cast<int>(operand.dtype)];
  return Py_BuildValue("sssiNdiN", operand.name, name_of(operand.kind), rule, operand.fixed_dtype,
                       PyBool_FromLong(operand.optional), operand.if_absent, operand.used_in,
                       PyBool_FromLong(operand.is_output()));
}

PyObject *describe_entry(const Entry &entry) {
  const KnownEntry &op = make_known(entry);
  return Py_BuildValue("lssN", op.number, entry.signature.name, name_of(entry.signature.pass),
                       list_of(op.fields, describe_field));
}

PyObject *describe_table(const KernelTable *table) {
  std::vector<Entry> entries;
  for (const Signature *signature : table->signatures) {
    if (signature != nullptr) entries.push_back({*signature, table});
  }
  return Py_BuildValue("sN", table->description, list_of(entries, describe_entry));
}

// The loader gives what it has already for a name that it has seen, and a mapped file that is then written over ends
// the process. So it gets a copy in memory, by a path whose slashes and dots spell a number that is new each time.
void *open_copy(std::string_view content) {
  static size_t copies = 0;
  const int file = memfd_create("normkiln", MFD_CLOEXEC);
  if (file < 0) throw std::system_error(errno, std::generic_category(), "cannot copy it into memory");
  while (!content.empty()) {
    const ssize_t written = write(file, content.data(), content.size());
    if (written < 0) {
      const int cause = errno;
      close(file);
      throw std::system_error(cause, std::generic_category(), "cannot copy it into memory");
    }
    content.remove_prefix(written);
  }
  std::string path = "/proc/self/fd/";
  for (size_t rest = ++copies; rest != 0; rest /= 2) path += rest % 2 != 0 ? "./" : "/";
  path += std::to_string(file);
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  close(file);
  if (library != nullptr) return library;
  std::string why = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread
  if (why.starts_with(path)) why.erase(0, path.size() + 2);
  // It says the same of a library for another processor.
  if (why.starts_with("cannot open shared object")) why = "it is for another processor, or /proc is not mounted";
  throw std::runtime_error("it cannot be loaded: " + why);
}

constexpr const char *kLibraryCapsule = "normkiln library";

// None stands for the shipped library.
void *handle_of(PyObject *library) {
  if (library == Py_None) return shipped_library();
  if (PyCapsule_IsValid(library, kLibraryCapsule) == 0) throw std::invalid_argument("expected a library");
  return PyCapsule_GetPointer(library, kLibraryCapsule);
}

}  // namespace

KnownEntry &known_entry(int64_t number) {
  KnownEntry *entry = number >= 0 && number < std::ssize(known) ? known[number].load() : nullptr;
  if (entry == nullptr) throw std::out_of_range("normkiln: no op has the number " + std::to_string(number));
  return *entry;
}

PyObject *norm_entries(PyObject * /*module*/, PyObject * /*unused*/) { return list_of(kNormEntries, describe_entry); }

PyObject *open_library(PyObject * /*module*/, PyObject *content) {
  char *first = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(content, &first, &size) != 0) return nullptr;
  const std::string_view bytes(first, size);
  if (internal::is_static_library(bytes))
    throw std::runtime_error("it is a static library; give normkiln-gen an --output that ends in .so");
  if (const char *problem = internal::problem_with_library(bytes)) throw std::runtime_error(problem);
  void *library = open_copy(bytes);
  if (dlsym(library, NORMKILN_GRAPHS_SYMBOL) != nullptr) return PyCapsule_New(library, kLibraryCapsule, nullptr);
  dlclose(library);
  throw std::runtime_error("it does not export its kernels; expected a library that normkiln-gen wrote");
}

PyObject *load_ops(PyObject * /*module*/, PyObject *library) {
  std::vector<const KernelTable *> ops;
  for (const auto *table = tables_in(handle_of(library)); *table != nullptr; table++) {
    if ((*table)->description != nullptr) ops.push_back(*table);
  }
  const auto *graphs = static_cast<const char *const *>(dlsym(handle_of(library), NORMKILN_GRAPHS_SYMBOL));
  return Py_BuildValue("sN", *graphs, list_of(ops, describe_table));
}

PyObject *cpu_target(PyObject * /*module*/, PyObject * /*unused*/) {
  internal::Machine machine{};
  if (internal::this_machine(machine) != NORMKILN_OK) throw std::runtime_error(internal::own_error());
  return PyUnicode_FromString(file_name_of(machine.best_target));
}

PyObject *use_kernels(PyObject * /*module*/, PyObject *library) {
  return list_of(put_in_front(library == Py_None ? nullptr : tables_in(handle_of(library))), PyUnicode_FromString);
}

}  // namespace normkiln::python

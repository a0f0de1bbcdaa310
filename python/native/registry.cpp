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
#include "runtime/library_file.h"

namespace normkiln::python {
namespace {

// It only grows, under the GIL, so that a call takes no lock.
std::array<std::atomic<KnownEntry *>, 1 << 18> known;
size_t known_count = 0;

size_t make_known(const Entry &entry) {
  if (known_count == known.size()) throw std::length_error("this process has loaded too many ops");
  auto *added = new KnownEntry{entry, {}, {}};
  for (const auto &operands : {entry.signature.tensors, entry.signature.scalars}) {
    for (int i = 0; i < std::ssize(operands); i++) {
      const Operand &operand = operands[i];
      if (operand.offset != 0) (operand.is_output() ? added->outputs : added->inputs).push_back({&operand, i});
    }
  }
  for (auto *fields : {&added->inputs, &added->outputs}) {
    std::ranges::sort(*fields, {}, [](const Field &field) { return field.operand->offset; });
  }
  known[known_count] = added;
  return known_count++;
}

// The runtime is asked, since a library may have only targets that this machine cannot run.
bool runs_on_cpu(const KnownEntry &op, normkiln_dtype dtype) {
  constexpr int64_t kOne = 1;
  const Signature &signature = op.entry.signature;
  std::array<double, internal::kMostTensors> room{};
  Args args(op.entry);
  for (const int i : signature.all()) {
    const Operand &operand = signature.tensors[i];
    if (operand.offset != 0) args.set_tensor(i, {&room[i], operand.dtype_in_kernel(dtype), 1, &kOne, nullptr});
  }
  size_t size = 0;
  return op.entry.workspace_size(args.data(), nullptr, &size) != NORMKILN_UNSUPPORTED;
}

bool has_cuda_kernel(const Entry &entry, normkiln_dtype dtype) {
  const std::span kernels(entry.table->kernels, entry.table->family_start.back());
  return std::ranges::any_of(kernels, [&](const internal::Kernel &kernel) {
    return kernel.cuda != nullptr && kernel.conditions.pass == entry.signature.pass && kernel.conditions.dtype == dtype;
  });
}

PyObject *describe_field(const Field &field) {
  const Operand &operand = *field.operand;
  const char *kind = std::array{"element", "column", "row", "scalar"}[static_cast<int>(operand.kind)];
  const char *rule = std::array{"op", "arithmetic", "either", "fixed"}[static_cast<int>(operand.dtype)];
  return Py_BuildValue("sssiNdi", operand.name, kind, rule, operand.fixed_dtype, PyBool_FromLong(operand.optional),
                       operand.if_absent, operand.used_in);
}

PyObject *describe_entry(const Entry &entry) {
  const size_t number = make_known(entry);
  const KnownEntry &op = *known[number];
  int on_cpu = 0, on_cuda = 0;
  for (const normkiln_dtype dtype : internal::kDtypes) {
    if (entry.table != nullptr && runs_on_cpu(op, dtype)) on_cpu |= internal::bit_of(dtype);
    if (entry.table != nullptr && has_cuda_kernel(entry, dtype)) on_cuda |= internal::bit_of(dtype);
  }
  return Py_BuildValue("nssNNii", number, entry.signature.name, name_of(entry.signature.pass),
                       list_of(op.inputs, describe_field), list_of(op.outputs, describe_field), on_cpu, on_cuda);
}

PyObject *describe_tables(const KernelTable *const *tables) {
  std::vector<const KernelTable *> ops;
  for (; *tables != nullptr; tables++) {
    if ((*tables)->description != nullptr) ops.push_back(*tables);
  }
  return list_of(ops, [](const KernelTable *table) {
    std::vector<Entry> entries;
    for (const Signature *signature : table->signatures) {
      if (signature != nullptr) entries.push_back({*signature, table});
    }
    return Py_BuildValue("sN", table->description, list_of(entries, describe_entry));
  });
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

const KernelTable *const *tables_in(PyObject *library) {
  if (PyCapsule_IsValid(library, kLibraryCapsule) == 0) throw std::invalid_argument("expected a library");
  return static_cast<const KernelTable *const *>(PyCapsule_GetPointer(library, kLibraryCapsule));
}

}  // namespace

KnownEntry &known_entry(int64_t number) {
  KnownEntry *entry = number >= 0 && number < std::ssize(known) ? known[number].load() : nullptr;
  if (entry == nullptr) throw std::out_of_range("normkiln: no op has the number " + std::to_string(number));
  return *entry;
}

PyObject *norm_entries(PyObject * /*module*/, PyObject * /*unused*/) {
  return list_of(std::array{kForward<NORMKILN_LAYER_NORM>, kBackward<NORMKILN_LAYER_NORM>, kForward<NORMKILN_RMS_NORM>,
                            kBackward<NORMKILN_RMS_NORM>},
                 describe_entry);
}

PyObject *shipped_ops(PyObject * /*module*/, PyObject * /*unused*/) { return describe_tables(shipped_tables()); }

PyObject *open_library(PyObject * /*module*/, PyObject *content) {
  char *first = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(content, &first, &size) != 0) return nullptr;
  const std::string_view bytes(first, size);
  if (internal::is_static_library(bytes))
    throw std::runtime_error("it is a static library; give normkiln-gen an --output that ends in .so");
  if (const char *problem = internal::problem_with_library(bytes)) throw std::runtime_error(problem);
  void *library = open_copy(bytes);
  if (void *tables = dlsym(library, NORMKILN_TABLES_SYMBOL)) return PyCapsule_New(tables, kLibraryCapsule, nullptr);
  dlclose(library);
  throw std::runtime_error("it does not export its kernels; expected a library that normkiln-gen wrote");
}

PyObject *load_ops(PyObject * /*module*/, PyObject *library) { return describe_tables(tables_in(library)); }

PyObject *use_kernels(PyObject * /*module*/, PyObject *library) {
  return list_of(put_in_front(library == Py_None ? nullptr : tables_in(library)), PyUnicode_FromString);
}

}  // namespace normkiln::python

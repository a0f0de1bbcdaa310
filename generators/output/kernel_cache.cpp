#include "generators/output/kernel_cache.h"

#include <link.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/xxhash.h>
#include <unistd.h>

#include <map>
#include <set>

#include "generators/ir/files.h"
#include "generators/spec/kept_rows.h"
#include "generators/spec/knobs.h"

namespace normkiln::compiler {

namespace fs = std::filesystem;

namespace {

constexpr const char *kExtension = ".normkiln-kernel";

constexpr size_t kHashDigits = 16;

std::string hash_of(llvm::StringRef bytes) { return llvm::utohexstr(llvm::xxh3_64bits(bytes), false, kHashDigits); }

// Halide and LLVM as they are loaded, and Halide's environment variables.
std::string describe_libraries() {
  std::vector<fs::path> files;
  const auto add_library = [](dl_phdr_info *library, size_t, void *list) {
    static_cast<std::vector<fs::path> *>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add_library, &files);
  std::set<std::string> parts;
  for (const fs::path &file : files) {
    const std::string name = file.filename();
    if (name.starts_with("libHalide") || name.starts_with("libLLVM"))
      parts.insert(hash_of(read_file(file)->getBuffer()));
  }
  for (char **variable = environ; *variable != nullptr; variable++) {
    if (std::string_view(*variable).starts_with("HL_")) parts.insert(*variable);
  }
  return llvm::join(parts, "\n");
}

// It covers the entry's name too, so that one entry cannot pass for another.
std::string checksum_of(const fs::path &entry, llvm::StringRef kernel) {
  return hash_of(entry.filename().string() + hash_of(kernel));
}

// None of these values has padding.
template <typename... Values>
void append_bytes(std::string &text, const Values &...values) {
  (text.append(reinterpret_cast<const char *>(&values), sizeof(values)), ...);
}

void append_operands(std::string &text, List<Operand> operands) {
  for (Operand operand : operands) {
    text += std::exchange(operand.name, nullptr);
    append_bytes(text, operand);
  }
}

void append_formula(std::string &text, const Formula &formula) {
  for (const Node &node : formula.nodes) {
    append_bytes(text, node.fn, node.kind, node.number, node.args.size());
    for (const int arg : node.args) append_bytes(text, arg);
    text += node.name + '\n';
  }
  for (const Result &result : formula.results) {
    append_bytes(text, result.node, result.factor, result.addend);
    text += result.name + '\n';
  }
}

}  // namespace

Recipe recipe_of(const KernelSpec &kernel, const std::string &symbol) {
  const Conditions &c = kernel.conditions;
  const Signature &signature = signature_of(c);
  std::string details = knob_text(kernel);
  append_bytes(details, c, signature.in_forward, signature.neighbours, is_long(c.form.op));
  append_operands(details, signature.tensors);
  append_operands(details, signature.scalars);
  if (const Op *op = find_op(c.form.op)) {
    append_formula(details, op->formula(c.pass, c.dtype));
    const Keeping keeping = keeping_of(c);
    append_bytes(details, keeping.in_output.node);
    for (const int node : keeping.in_scratch) append_bytes(details, node);
  }
  return {symbol, c.target == Target::kCuda, details};
}

KernelCache::KernelCache(fs::path folder) : folder_(std::move(folder)) {
  if (folder_.empty()) return;
  std::error_code error;
  const bool is_new = fs::create_directories(folder_, error);
  if (error) throw std::system_error(error, folder_.string() + ": cannot be made, for the kernel cache");
  // @normkiln.op shares the folder, and loads nothing from one that others can write.
  if (is_new)
    fs::permissions(folder_, fs::perms::group_write | fs::perms::others_write, fs::perm_options::remove, error);
  libraries_ = describe_libraries();
}

fs::path KernelCache::path_of(const Recipe &recipe, const fs::path &file) const {
  const std::string key = libraries_ + (recipe.is_for_cuda ? kCudaBackEnd : kCpuBackEnd) + recipe.details;
  const std::string kind = file.extension(),
                    listing = kind == ".s" || kind == ".stmt" ? kind : file.stem().extension().string();  // a GPU
  return folder_ / (recipe.symbol + "-" + hash_of(key) + listing + kExtension);
}

bool KernelCache::fetch(const Recipe &recipe, const fs::path &file) const {
  if (folder_.empty()) return false;
  const fs::path entry = path_of(recipe, file);
  const auto kept = llvm::MemoryBuffer::getFile(entry.string());
  if (!kept) return false;
  const llvm::StringRef checksum = (*kept)->getBuffer().take_front(kHashDigits);
  const llvm::StringRef bytes = (*kept)->getBuffer().substr(kHashDigits);
  if (checksum != checksum_of(entry, bytes)) return false;
  write_file(file, bytes);
  std::error_code read_only;
  fs::last_write_time(entry, fs::file_time_type::clock::now(), read_only);
  return true;
}

void KernelCache::keep(const Recipe &recipe, const fs::path &file) const {
  if (folder_.empty()) return;
  const fs::path entry = path_of(recipe, file);
  const std::string bytes = read_file(file)->getBuffer().str();
  try {
    write_file(entry, checksum_of(entry, bytes) + bytes);
  } catch (const std::runtime_error &) {  // NOLINT(bugprone-empty-catch): the build has its kernel
  }
}

// Another process may remove a file at any time. What a killed one left half written counts too.
void KernelCache::prune(uint64_t most_bytes) const {
  std::error_code gone;
  std::multimap<llvm::sys::TimePoint<>, std::pair<fs::path, uint64_t>, std::greater<>> latest_first;
  for (const fs::path &file : fs::directory_iterator(folder_, gone)) {
    llvm::sys::fs::file_status status;
    if (file.filename().string().find(kExtension) != std::string::npos && !llvm::sys::fs::status(file.native(), status))
      latest_first.insert({status.getLastModificationTime(), {file, status.getSize()}});
  }
  uint64_t bytes = 0;
  for (const auto &[time, entry] : latest_first) {
    bytes += entry.second;
    if (bytes > most_bytes) fs::remove(entry.first, gone);
  }
}

}  // namespace normkiln::compiler

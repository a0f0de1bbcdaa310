#include "generators/output/table.h"

#include <llvm/ADT/StringExtras.h>

#include "generators/ir/files.h"
#include "generators/output/object_module.h"
#include "generators/output/packed_ptx.h"
#include "generators/output/symbols.h"
#include "generators/spec/op/graphs.h"

namespace normkiln::compiler {
namespace {

using llvm::Constant;

static_assert(std::has_unique_object_representations_v<Conditions>);
static_assert(std::has_unique_object_representations_v<CudaLaunch>);
static_assert(std::has_unique_object_representations_v<Signature>);

constexpr const char *kClashSymbol = "normkiln_link_only_one_library";

void export_if(bool wanted, llvm::GlobalValue *symbol) {
  if (wanted) symbol->setVisibility(llvm::GlobalValue::DefaultVisibility);
}

std::string table_symbol(const Table &table) {
  if (table.op == nullptr) return NORMKILN_TABLE_SYMBOL;
  return NORMKILN_TABLE_SYMBOL "_of_" + table.op->name() + "_" + digest_of(*table.op) +
         (table.op->is_wide() ? "_with_f32" : "");
}

Constant *add_operands(ObjectModule &out, List<Operand> operands) {
  std::vector<Constant *> records;
  for (const Operand &operand : operands)
    records.push_back(out.bytes(operand, {{offsetof(Operand, name), out.text(operand.name)}}));
  return out.global(out.record(records));
}

Constant *add_signature(ObjectModule &out, const Signature &signature, Constant *forward) {
  return out.global(out.bytes(signature, {{offsetof(Signature, name), out.text(signature.name)},
                                          {offsetof(Signature, forward), forward},
                                          {offsetof(Signature, tensors.first), add_operands(out, signature.tensors)},
                                          {offsetof(Signature, scalars.first), add_operands(out, signature.scalars)}}));
}

// The table's signatures and description.
Constant *add_op(ObjectModule &out, const Op *op) {
  if (op == nullptr) return out.record({out.null(), out.null(), out.null()});
  Constant *forward = add_signature(out, op->signature(Pass::kForward), out.null());
  Constant *backward =
      op->lacks_backward().empty() ? add_signature(out, op->signature(Pass::kBackward), forward) : out.null();
  return out.record({forward, backward, out.text(op->description())});
}

// What a CUDA kernel's files hold. A text is empty if the kernel is not for that GPU.
struct CudaCode {
  CudaCode(const std::string &stem, GpuSet gpus, const std::vector<MachineCode> &wanted) {
    for (const Target gpu : kGpus) {
      if (has_gpu(gpus, gpu)) ptx[index_of(gpu)] = read_file(ptx_path(stem, gpu))->getBuffer().str() + '\0';
    }
    for (const MachineCode &kind : wanted) {
      if (has_gpu(gpus, kind.source)) binaries.emplace_back(kind, read_file(kind.path(stem))->getBuffer());
    }
  }

  std::string all_bytes() const {
    std::string bytes = llvm::join(ptx, "");
    for (const auto &[kind, image] : binaries) bytes += image;
    return bytes;
  }

  std::array<std::string, kGpus.size()> ptx;
  std::vector<std::pair<MachineCode, std::string>> binaries;
};

// What all the texts end with is stored once.
Constant *add_ptx(ObjectModule &out, std::span<const std::string> texts) {
  llvm::StringRef end = *std::ranges::max_element(texts, {}, &std::string::size);
  for (const std::string &text : texts) {
    if (!text.empty()) end = end.take_back(shared_end(text, end));
  }
  const auto add = [&](llvm::StringRef text) { return out.record({out.text(pack_ptx(text)), out.bytes(text.size())}); };
  Constant *shared = add(end);
  std::vector<Constant *> pieces;
  for (const llvm::StringRef text : texts)
    pieces.insert(pieces.end(), {add(text.empty() ? text : text.drop_back(end.size())), shared});
  return out.record(pieces);
}

Constant *add_cuda_kernel(ObjectModule &out, const std::string &symbol, const CudaCode &code, const CudaLaunch &launch,
                          const std::string &name = "") {
  llvm::GlobalVariable *loaded = out.global(out.bytes(LoadedKernel{}));
  loaded->setConstant(false);
  std::vector<Constant *> binaries;
  binaries.reserve(code.binaries.size() + 1);
  for (const auto &[kind, image] : code.binaries)
    binaries.push_back(out.record({out.text(image), out.bytes(kind.capability), out.bytes(kind.source)}));
  binaries.push_back(out.bytes(CudaBinary{}));
  return out.global(out.record({out.text(symbol), add_ptx(out, code.ptx), out.global(out.record(binaries)), loaded,
                                out.bytes(launch)}),
                    name);
}

// `here`: a CUDA kernel is put into this object. Any other kernel is found in another.
Constant *add_kernel(ObjectModule &out, const KernelSpec &kernel, const ObjectPlace &place, bool here) {
  const std::string entry = symbol_of(kernel), stem = place.folder / kernel.name;
  if (kernel.conditions.target != Target::kCuda) return out.external(symbol_in_object(entry, stem + ".o"));
  const CudaLaunch launch = launch_of(kernel);
  const CudaCode code(stem, kernel.conditions.gpus, place.machine_code);
  const std::string symbol =
      symbol_with_digest(entry, NORMKILN_ABI_HASH + code.all_bytes() +
                                    std::string(reinterpret_cast<const char *>(&launch), sizeof(launch)));
  return here ? add_cuda_kernel(out, entry, code, launch, symbol) : out.external(symbol);
}

// Gives the value of the KernelTable. It holds the PTX from pass `first` on, and finds the rest in another object.
Constant *add_kernels(ObjectModule &out, const Table &table, Constant *wide, const SupportList &support,
                      const ObjectPlace &place, Pass first = Pass::kForward) {
  std::vector<Constant *> records;
  decltype(KernelTable::family_start) family_start = {};
  Constant *open_library = out.null();
  for (const KernelSpec &kernel : table.kernels) {
    const Conditions &c = kernel.conditions;
    const std::string origin = std::filesystem::path(kernel.file).filename().string() + ": " + kernel.entry;
    const bool cuda = c.target == Target::kCuda;
    Constant *code = add_kernel(out, kernel, place, c.pass >= first);
    records.push_back(out.record(
        {cuda ? out.null() : code, cuda ? code : out.null(), out.text(kernel.name), out.text(origin), out.bytes(c)}));
    for (int later = family_in_table(c) + 1; later <= kFamilies; later++) family_start[later]++;
    if (!cuda) continue;
    llvm::GlobalValue *function = out.external("dlopen");
    function->setVisibility(llvm::GlobalValue::DefaultVisibility);
    function->setDSOLocal(false);
    open_library = function;
  }

  constexpr size_t kKinds = static_cast<size_t>(Support::kCount);
  std::vector<Constant *> functions(kTargets.size() * kKinds, out.null()), totals(2, out.null());
  for (const SupportSpec &spec : support.cpu) {
    functions[(static_cast<size_t>(spec.target) * kKinds) + static_cast<size_t>(spec.kind)] =
        out.external(symbol_in_object(symbol_of(spec), place.folder / (symbol_of(spec) + ".o")));
  }
  for (const normkiln_dtype sums : support.cuda_totals) {
    const std::string symbol = cuda_totals_symbol(sums);
    totals[sums == NORMKILN_F64 ? 1 : 0] =
        add_cuda_kernel(out, symbol, {place.folder / symbol, kAllGpus, place.machine_code},
                        {kTotalsLanes, kTotalsSlices, kTotalsAtOnce, 0});
  }
  return out.record({out.global(out.record(records)), add_op(out, table.op), wide, out.record(functions),
                     out.record(totals), open_library, out.bytes(family_start)});
}

// A pass without kernels has its functions too, so that the runtime can say what is missing.
void add_functions(ObjectModule &out, const Op *op, std::span<const Pass> passes, Constant *table, bool shared) {
  for (const Pass pass : passes) {
    if (op != nullptr && (op->is_private() || !has_pass(op->id(), pass))) continue;
    const std::string name = function_name(op, pass);
    const std::array<Constant *, 2> more = {table, out.integer(static_cast<int32_t>(pass))};
    const auto add = [&](const std::string &plain, size_t parameters, const char *callee) {
      export_if(shared, out.relay(function_symbol(op, plain), parameters, callee, more));
      if (shared && op != nullptr) export_if(shared, out.relay(plain, parameters, callee, more));  // for dlsym
    };
    add(name, 2, NORMKILN_RUN_SYMBOL);
    add(name + "_workspace_size", 3, NORMKILN_MEASURE_SYMBOL);
  }
}

// GNU ld loads the member of a later archive that defines what is so far a common symbol.
void add_fingerprint(ObjectModule &out, uint32_t fingerprint) {
  Constant *zero = out.bytes(uint8_t{0});
  out.global(zero, kClashSymbol);
  for (int bit = 0; bit < 32; bit++) {
    const auto symbol = [&](uint32_t bits) {
      return "normkiln_bit" + std::to_string(bit) + (((bits >> bit) & 1) != 0 ? "_1" : "_0");
    };
    out.global(zero, symbol(fingerprint));
    llvm::GlobalVariable *wanted = out.global(zero, symbol(~fingerprint));
    wanted->setConstant(false);
    wanted->setLinkage(llvm::GlobalValue::CommonLinkage);
  }
}

std::string write_object(const ObjectPlace &place, const std::string &name,
                         llvm::function_ref<void(ObjectModule &)> fill) {
  const std::string path = place.folder / ("normkiln_" + name + ".o");
  ObjectModule out;
  fill(out);
  out.write(place.cpu, path);
  return path;
}

// One object, of the norms' table or an op file's, and of the wide table to which that points.
std::string write_tables(std::span<const Table> variants, std::span<const Pass> passes, bool is_whole, bool shared,
                         const ObjectPlace &place) {
  const Op *op = variants[0].op;
  const std::string name = op != nullptr ? "op_" + op->name() + "_" + digest_of(*op) : "norms";
  return write_object(place, is_whole ? name : "forward_of_" + name, [&](ObjectModule &out) {
    Constant *last = out.null();
    for (const Table &table : llvm::reverse(variants)) {
      Constant *value = add_kernels(out, table, last, support_for(table.kernels), place, passes.front());
      last = out.global(value, is_whole ? table_symbol(table) : "");
    }
    add_functions(out, op, passes, last, shared);
    if (op == nullptr && !shared) out.global(out.external(kClashSymbol));  // draws the fingerprint in
  });
}

// The forward's functions get a table of their own, so that a program without a backward links none.
std::vector<std::string> write_objects(const std::vector<Table> &tables, bool shared, const ObjectPlace &place) {
  std::vector<std::string> files;
  for (std::span rest = tables; !rest.empty();) {
    const Op *op = rest[0].op;
    const std::span variants = rest.first(op != nullptr && op->wide() != nullptr ? 2 : 1);
    rest = rest.subspan(variants.size());
    std::vector<Table> forward(variants.begin(), variants.end());
    size_t others = 0;
    for (Table &table : forward)
      others += std::erase_if(table.kernels, [](auto &k) { return k.conditions.pass != Pass::kForward; });
    const bool splits = others > 0 && (op == nullptr || !op->is_private());
    if (splits) files.push_back(write_tables(forward, std::span(kPasses).first(1), /*is_whole=*/false, shared, place));
    files.push_back(
        write_tables(variants, std::span(kPasses).subspan(splits ? 1 : 0), /*is_whole=*/true, shared, place));
  }
  files.push_back(write_object(place, "last_error", [&](ObjectModule &out) {
    export_if(shared, out.relay("normkiln_last_error", 0, NORMKILN_ERROR_SYMBOL, {}, /*returns_pointer=*/true));
  }));
  return files;
}

std::string write_list(const std::vector<Table> &tables, bool shared, const ObjectPlace &place) {
  return write_object(place, "tables", [&](ObjectModule &out) {
    std::vector<Constant *> list(tables.size() + 1, out.null());
    std::ranges::transform(tables, list.begin(), [&](const Table &table) { return out.external(table_symbol(table)); });
    export_if(shared, out.global(out.record(list), NORMKILN_TABLES_SYMBOL));
    std::vector<const Op *> ops;
    for (const Table &table : tables) {
      if (table.op != nullptr) ops.push_back(table.op);
    }
    if (shared) export_if(true, out.global(out.record({out.text(export_graphs(ops))}), NORMKILN_GRAPHS_SYMBOL));
  });
}

std::vector<Support> support_for_dtype(normkiln_dtype dtype) {
  using enum Support;
  if (dtype == NORMKILN_F16) return {kAddToTotals, kTranspose16, kF16ToF32, kF32ToF16};
  if (dtype != NORMKILN_BF16) return {kAddToTotals, kTranspose32};
  return {kAddToTotals, kTranspose16, kBf16ToF32, kF32ToBf16, kBf16ToPaired, kF32ToPaired, kPairedToBf16, kPairedToF32};
}

}  // namespace

SupportList support_for(const std::vector<KernelSpec> &kernels) {
  SupportList support;
  for (const KernelSpec &kernel : kernels) {
    const Conditions &c = kernel.conditions;
    if (c.target != Target::kCuda) {
      for (const Support kind : support_for_dtype(c.dtype)) support.cpu.insert({c.target, kind});
    } else if (c.pass == Pass::kBackward) {
      support.cuda_totals.insert(compute_dtype(c.dtype));
    }
  }
  return support;
}

std::string library_symbol(const std::string &name) {
  std::string symbol = "normkiln_library_" + name;
  std::ranges::replace_if(symbol, [](char c) { return !llvm::isAlnum(c); }, '_');
  return symbol;
}

std::string symbol_of(const KernelSpec &kernel) { return "normkiln_" + kernel.name; }

std::string symbol_of(const SupportSpec &support) {
  constexpr std::array<const char *, static_cast<int>(Support::kCount)> kNames = {
      "f16_to_f32",     "f32_to_f16",    "bf16_to_f32",   "f32_to_bf16",  "bf16_to_paired", "f32_to_paired",
      "paired_to_bf16", "paired_to_f32", "add_to_totals", "transpose_16", "transpose_32"};
  return std::string("normkiln_") + kNames.at(static_cast<int>(support.kind)) + "_" + name_of(support.target);
}

std::string cuda_totals_symbol(normkiln_dtype sums) {
  return std::string("normkiln_totals_") + name_of(sums) + "_cuda";
}

std::vector<std::string> write_static_objects(const std::vector<Table> &tables, const Identity &identity,
                                              const ObjectPlace &place) {
  std::vector<std::string> files = write_objects(tables, /*shared=*/false, place);
  files.push_back(write_list(tables, /*shared=*/false, place));
  files.push_back(write_object(place, "identity", [&](ObjectModule &out) {
    out.global(out.bytes(uint8_t{0}), library_symbol(identity.name));
    if (std::ranges::count(tables, nullptr, &Table::op) > 0) add_fingerprint(out, identity.fingerprint);
  }));
  return files;
}

std::vector<std::string> write_shared_objects(const std::vector<Table> &tables, const ObjectPlace &place) {
  std::vector<std::string> files = write_objects(tables, /*shared=*/true, place);
  files.push_back(write_list(tables, /*shared=*/true, place));
  return files;
}

std::string write_module_object(const KernelSpec &kernel, const ObjectPlace &place) {
  return write_object(place, "table", [&](ObjectModule &out) {
    Constant *value = add_kernels(out, {find_op(kernel.conditions.form.op), {kernel}}, out.null(), {}, place);
    export_if(true, out.global(value, NORMKILN_TABLE_SYMBOL));
  });
}

}  // namespace normkiln::compiler

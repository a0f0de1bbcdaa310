#include "generators/output/table.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/IR/Constants.h>
#include <llvm/IR/IRBuilder.h>

#include <bit>

#include "generators/ir/files.h"
#include "generators/ir/machine_code.h"

namespace normkiln::compiler {
namespace {

using llvm::Constant;

// The compiler and every target are 64-bit and little-endian, so plain data is copied byte for byte.
static_assert(sizeof(void *) == 8 && std::endian::native == std::endian::little);
static_assert(std::has_unique_object_representations_v<Conditions>);

class TableModule {
 public:
  llvm::Module &module() { return module_; }

  template <typename T>
  Constant *bytes(const T &value) {
    return llvm::ConstantDataArray::get(context_, llvm::ArrayRef(std::bit_cast<std::array<uint8_t, sizeof(T)>>(value)));
  }

  Constant *record(llvm::ArrayRef<Constant *> fields) { return llvm::ConstantStruct::getAnon(context_, fields); }
  Constant *null() { return llvm::ConstantPointerNull::get(llvm::PointerType::get(context_, 0)); }
  Constant *text(const std::string &value) { return global(llvm::ConstantDataArray::getString(context_, value)); }

  llvm::Function *function(const std::string &symbol) {
    auto *type = llvm::FunctionType::get(llvm::Type::getInt32Ty(context_), {null()->getType()}, false);
    auto *function = llvm::Function::Create(type, llvm::GlobalValue::ExternalLinkage, symbol, module_);
    function->setVisibility(llvm::GlobalValue::HiddenVisibility);
    return function;
  }

  // Private unless it has a symbol.
  llvm::GlobalVariable *global(Constant *value, const std::string &symbol = "") {
    const auto linkage = symbol.empty() ? llvm::GlobalValue::PrivateLinkage : llvm::GlobalValue::ExternalLinkage;
    auto *variable = new llvm::GlobalVariable(module_, value->getType(), true, linkage, value, symbol);
    if (!symbol.empty()) variable->setVisibility(llvm::GlobalValue::HiddenVisibility);
    variable->setAlignment(llvm::Align(alignof(KernelTable)));
    return variable;
  }

  Constant *cuda_kernel(const std::string &symbol, const std::filesystem::path &stem, const CudaLaunch &launch) {
    llvm::GlobalVariable *loaded = global(null());
    loaded->setConstant(false);
    return global(
        record({text(symbol), text(read_file(stem.string() + ".ptx")->getBuffer().str()), loaded, bytes(launch)}));
  }

 private:
  llvm::LLVMContext context_;
  llvm::Module module_{"normkiln_kernel_table", context_};
};

// GNU ld loads the member of a later archive that defines what is so far a common symbol.
void add_identity(TableModule &out, const Identity &identity) {
  Constant *zero = out.bytes(uint8_t{0});
  out.global(zero, library_symbol(identity.name));
  out.global(zero, "normkiln_link_only_one_library");
  for (int bit = 0; bit < 32; bit++) {
    const auto symbol = [&](uint32_t bits) {
      return "normkiln_bit" + std::to_string(bit) + (((bits >> bit) & 1) != 0 ? "_1" : "_0");
    };
    out.global(zero, symbol(identity.fingerprint));
    llvm::GlobalVariable *wanted = out.global(zero, symbol(~identity.fingerprint));
    wanted->setConstant(false);
    wanted->setLinkage(llvm::GlobalValue::CommonLinkage);
  }
}

}  // namespace

std::string library_symbol(const std::string &name) {
  std::string symbol = "normkiln_library_" + name;
  std::ranges::replace_if(symbol, [](char c) { return !llvm::isAlnum(c); }, '_');
  return symbol;
}

std::string symbol_of(const KernelSpec &kernel) { return "normkiln_" + kernel.name; }

std::string symbol_of(const SupportSpec &support) {
  constexpr std::array<const char *, static_cast<int>(Support::kCount)> kNames = {
      "f16_to_f32",    "f32_to_f16",     "bf16_to_f32",   "f32_to_bf16",  "bf16_to_paired",
      "f32_to_paired", "paired_to_bf16", "paired_to_f32", "add_to_totals"};
  return std::string("normkiln_") + kNames.at(static_cast<int>(support.kind)) + "_" + name_of(support.target);
}

std::string cuda_totals_symbol(normkiln_dtype sums) {
  return std::string("normkiln_totals_") + name_of(sums) + "_cuda";
}

void write_table(const std::vector<KernelSpec> &kernels, const SupportList &support,
                 const std::optional<Identity> &identity, Target cpu, const std::filesystem::path &object_path) {
  const std::filesystem::path folder = object_path.parent_path();
  TableModule out;
  std::vector<Constant *> records;
  decltype(KernelTable::family_start) family_start = {};
  for (const KernelSpec &kernel : kernels) {
    const Conditions &c = kernel.conditions;
    const std::string origin = std::filesystem::path(kernel.file).filename().string() + ": " + kernel.entry;
    const bool cuda = c.target == Target::kCuda;
    records.push_back(
        out.record({cuda ? out.null() : out.function(symbol_of(kernel)),
                    cuda ? out.cuda_kernel(symbol_of(kernel), folder / kernel.name, launch_of(kernel)) : out.null(),
                    out.text(kernel.name), out.text(origin), out.bytes(c)}));
    for (int later = family_of(c) + 1; later <= kFamilies; later++) family_start[later]++;
  }

  constexpr size_t kKinds = static_cast<size_t>(Support::kCount);
  std::vector<Constant *> functions(kTargets.size() * kKinds, out.null()), totals(2, out.null());
  for (const SupportSpec &spec : support.cpu) {
    functions[(static_cast<size_t>(spec.target) * kKinds) + static_cast<size_t>(spec.kind)] =
        out.function(symbol_of(spec));
  }
  for (const normkiln_dtype sums : support.cuda_totals) {
    const std::string symbol = cuda_totals_symbol(sums);
    totals[sums == NORMKILN_F64 ? 1 : 0] = out.cuda_kernel(symbol, folder / symbol, {kWarp, kTotalsSlices, 0, 0});
  }
  Constant *open_library = out.null();
  if (kernels.back().conditions.target == Target::kCuda) {
    llvm::Function *function = out.function("dlopen");
    function->setVisibility(llvm::GlobalValue::DefaultVisibility);
    function->setDSOLocal(false);
    open_library = function;
  }

  llvm::GlobalVariable *table = out.global(out.record({out.global(out.record(records)), out.record(functions),
                                                       out.record(totals), open_library, out.bytes(family_start)}),
                                           NORMKILN_TABLE_SYMBOL);
  if (identity) {
    add_identity(out, *identity);
  } else {
    table->setVisibility(llvm::GlobalValue::DefaultVisibility);
  }
  write_machine_code(out.module(), cpu, llvm::CodeGenFileType::ObjectFile, object_path);
}

}  // namespace normkiln::compiler

#include "generators/output/header.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ConvertUTF.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/Unicode.h>
#include <llvm/Support/xxhash.h>

#include <charconv>

#include "generators/output/symbols.h"

namespace normkiln::compiler {
namespace {

using llvm::formatv;

// Nothing in the text can end the comment, start another, join lines, or hide what follows it from a reader.
std::string comment_of(llvm::StringRef text) {
  constexpr size_t kLineLength = 112;
  std::wstring given, spaced;
  llvm::ConvertUTF8toWide(text, given);
  for (const wchar_t next : given) {
    const std::wstring pair = {spaced.empty() ? L' ' : spaced.back(), next};
    if (pair == L"*/" || pair == L"/*" || pair == L"??") spaced += L' ';
    spaced += llvm::sys::unicode::isPrintable(next) ? next : L' ';
  }
  std::string safe, lines;
  llvm::convertWideToUTF8(spaced, safe);
  llvm::SmallVector<llvm::StringRef> words;
  llvm::SplitString(safe, words, " ");
  size_t length = 0;
  for (const llvm::StringRef word : words) {
    if (length > 0 && length + word.size() > kLineLength && lines.back() != '\\') {
      lines += "\n *";
      length = 0;
    }
    lines += " " + word.str();
    length += word.size() + 1;
  }
  return "/*" + lines + " */";
}

std::string shortest_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string describe_dtype(const Operand &operand) {
  if (operand.dtype == DtypeRule::kFixed) return name_of(normkiln_dtype(operand.fixed_dtype));
  if (operand.dtype == DtypeRule::kArithmetic) return "f32 (f64 for f64)";
  return operand.dtype == DtypeRule::kEither ? "the op's dtype or f32" : "the op's dtype";
}

// Among the op's dtypes that have these bits.
std::string describe_reading(const Operand &operand, uint8_t among = kEveryDtype) {
  const auto where = [=](uint8_t bits) {
    std::vector<std::string> dtypes;
    for (const normkiln_dtype dtype : kDtypes) {
      if ((bits & bit_of(dtype)) != 0) dtypes.emplace_back(name_of(dtype));
    }
    return bits == among ? "" : " in " + llvm::join(dtypes, ", ");
  };
  const uint8_t used = operand.used_in & among, spared = operand.spared_in & among, always = used & ~spared;
  if (used == 0) return "not read, and may be absent";
  if (spared == 0) return always == among ? "read" : "read only" + where(always);
  return (always == 0 ? "read only" : "read" + where(always) + ", and") + where(spared) +
         " with a row output's gradient";
}

// The same tensor in the op's wide variant, or itself if there is none.
Operand when_wide(const Op &op, Pass pass, const Operand &operand) {
  if (op.wide() == nullptr) return operand;
  const Signature &wide = op.wide()->signature(pass);
  return wide.tensors[wide.index_of(operand.name)];
}

bool is_either(const Op &op, Pass pass, const Operand &operand) {
  return when_wide(op, pass, operand).dtype != operand.dtype;
}

std::string describe_saved(const Op &op, const Operand &operand) {
  constexpr uint8_t kNarrow = bit_of(NORMKILN_F16) | bit_of(NORMKILN_BF16);
  const std::string wide = describe_reading(when_wide(op, Pass::kBackward, operand), kNarrow);
  return describe_reading(operand) +
         (wide == describe_reading(operand, kNarrow) ? "" : "; if \"either\" is f32 beside 16 bits, " + wide);
}

bool is_of_forward(const Op &op, const Field &field) {
  return std::ranges::count(op.fields(Pass::kForward), field.name, &Field::name) > 0;
}

// Of a gradient of a column or a row.
const char *input_of(const Op &op, const Operand &gradient) {
  return op.signature(Pass::kBackward).tensors[gradient.shape_like].name;
}

std::string describe_field(const Op &op, Pass pass, const Field &field) {
  if (field.operand == nullptr) return "if not 0, the gradients of columns are added to what they hold";
  const Operand &operand = *field.operand;
  std::string text = name_of(operand.kind);
  if (operand.kind == Kind::kGroup)
    text += " of " + std::to_string(op.signature(pass).neighbours.group_size) + " columns";
  if (operand.kind == Kind::kScalar) return text;
  text += ", " + (is_either(op, pass, operand) ? "\"either\": all such have the op's dtype, or all f32"
                                               : describe_dtype(operand));
  const bool is_saved = pass == Pass::kBackward && is_of_forward(op, field);
  if (is_saved) text += "; " + describe_saved(op, operand);
  if (!operand.optional || (is_saved && operand.used_in == 0)) return text;
  if (pass == Pass::kBackward && !is_saved && !operand.is_output()) return text + "; adds nothing if absent";
  if (!operand.is_output()) return text + "; " + shortest_text(operand.if_absent) + " if absent";
  return text + "; optional" + (operand.shape_like >= 0 ? std::string(", shaped as ") + input_of(op, operand) : "");
}

const char *c_type_of(const Field &field) {
  if (field.operand == nullptr) return "int32_t";
  if (field.operand->kind == Kind::kScalar) return "double";
  return field.operand->is_output() ? "normkiln_output" : "normkiln_input";
}

std::string c_declarations(const Op &op, Pass pass) {
  std::vector<std::pair<std::string, std::string>> members = {
      {"int32_t normalized_rank;", "how many trailing dimensions are normalised; 0: one"}};
  for (const Field &field : op.fields(pass))
    members.emplace_back(formatv("{0} {1};", c_type_of(field), field.name), describe_field(op, pass, field));
  size_t longest = 0;
  for (const auto &member : members) longest = std::max(longest, member.first.size());
  // C++ tells types apart by their tags, and would take one op's templates for those of another op of its name.
  const std::string name = function_name(&op, pass);
  std::string text = "typedef struct " + name + "_args_" + digest_of(op) + " {\n  size_t struct_size;\n";
  for (const auto &[member, comment] : members)
    text += formatv("  {0}{1} /* {2} */\n", member, std::string(longest - member.size(), ' '), comment);
  return text + formatv(R"(} {0}_args;
normkiln_status {0}(
    const {0}_args *args, const normkiln_context *context)
    __asm__("{1}");
normkiln_status {0}_workspace_size(
    const {0}_args *args, const normkiln_context *context, size_t *size)
    __asm__("{2}");
)",
                        name, function_symbol(&op, name), function_symbol(&op, name + "_workspace_size"))
                    .str();
}

// See normkiln/op.hpp. No operand's name starts with an underscore.
std::string cpp_function(const Op &op, Pass pass) {
  std::string parameters, last_parameters, body;
  std::vector<std::string> results;
  const size_t accumulate = pass == Pass::kBackward ? op.signature(pass).layout.accumulate : SIZE_MAX;
  for (const Field &field : op.fields(pass)) {
    if (field.operand == nullptr) continue;
    const Operand &operand = *field.operand;
    const std::string member = "_call.args." + field.name;
    const char *sort = operand.kind == Kind::kElement && is_either(op, pass, operand) ? "either" : "element";
    std::string fixed;
    if (operand.dtype == DtypeRule::kFixed)
      fixed = ", NORMKILN_" + llvm::StringRef(name_of(normkiln_dtype(operand.fixed_dtype))).upper();
    if (operand.kind == Kind::kScalar) {
      parameters += "    double " + field.name + ",\n";
      body += formatv("  {0} = {1};\n", member, field.name);
    } else if (!operand.is_output() && operand.offset > accumulate) {
      last_parameters += ",\n    const normkiln::View &" + field.name + " = {}";
      body += formatv("  _call.read({0}, {1});\n", member, field.name);
    } else if (!operand.is_output()) {
      parameters += "    const normkiln::View &" + field.name + ",\n";
      body += operand.kind == Kind::kElement
                  ? formatv("  _call.read_{0}({1}, {2}{3});\n", sort, member, field.name, fixed).str()
                  : formatv("  _call.read({0}, {1});\n", member, field.name).str();
    } else {
      results.push_back(field.name);
      body +=
          operand.kind == Kind::kElement ? formatv("  _call.write_{0}({1}{2});\n", sort, member, fixed).str()
          : operand.kind == Kind::kGroup
              ? formatv("  _call.write_groups({0}, {1}{2});\n", member, op.signature(pass).neighbours.group_size, fixed)
                    .str()
          : pass == Pass::kForward ? formatv("  _call.write_row({0});\n", member).str()
                                   : formatv("  _call.write_like({0}, {1});\n", member, input_of(op, operand)).str();
    }
  }
  const std::string function = function_name(&op, pass), name = function.substr(function.find('_') + 1);
  return "// Gives " + llvm::join(results, ", ") + ".\nNORMKILN_API inline auto " + name + "(\n" + parameters +
         "    int normalized_rank = 1, const normkiln_context *_context = nullptr" + last_parameters + ") {\n" +
         formatv("  normkiln::detail::OpCall<::{0}_args, {1}> _call(\"{2}\", normalized_rank, _context);\n", function,
                 results.size(), op.name())
             .str() +
         body + "  return _call.run(::" + function + ");\n}\n";
}

// The guard follows the text, so two headers may hold one op, while two ops of one name are reported.
std::string guarded(const std::string &text) {
  const std::string guard = "NORMKILN_DECLARED_" + llvm::utohexstr(llvm::xxh3_64bits(text));
  return formatv("#ifndef {0}\n#define {0}\n{1}#endif\n", guard, text);
}

std::string for_each_pass(const Op &op, std::string (*write)(const Op &, Pass)) {
  const std::string forward = write(op, Pass::kForward);
  return op.lacks_backward().empty() ? forward + "\n" + write(op, Pass::kBackward) : forward;
}

std::string c_part(const std::vector<const Op *> &ops) {
  std::string text = "\n/* clang-format off */\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n";
  for (const Op *op : ops) {
    text += "\n" + comment_of(op->name() + (op->about().empty() ? "" : ": " + op->about())) + "\n";
    if (!op->lacks_backward().empty()) text += comment_of("No backward: " + op->lacks_backward()) + "\n";
    text += guarded(for_each_pass(*op, c_declarations));
  }
  return text + "\n#ifdef __cplusplus\n}\n#endif\n";
}

std::string cpp_part(const std::vector<const Op *> &ops) {
  std::string text = R"(
#if defined(__cplusplus) && __cplusplus >= 201703L && defined(__cpp_exceptions)
#if __has_include(<normkiln/op.hpp>)
extern "C++" {
#include <normkiln/op.hpp>

namespace normkiln::ops {
)";
  for (const Op *op : ops) {
    text += "\n" + guarded("inline namespace op_" + digest_of(*op) + " {\n" + for_each_pass(*op, cpp_function) + "}\n");
  }
  return text + "\n}  // namespace normkiln::ops\n}\n#endif\n#endif\n";
}

}  // namespace

std::string header_text(const std::vector<const Op *> &ops, const HeaderOptions &options) {
  std::string text = options.interface.empty() ? "#include <normkiln/normkiln.h>\n" : options.interface;
  if (!ops.empty()) text += c_part(ops);
  if (!ops.empty() && options.with_cpp) text += cpp_part(ops);
  if (!options.library_symbol.empty()) {
    text += "\n/* Draws this library into the link, so that a second one with the norms is reported. */\n" +
            guarded(formatv("NORMKILN_API extern const char {0} __asm__(\"{0}\");\n"
                            "__attribute__((used)) static const char *const {0}_is_wanted = &{0};\n",
                            options.library_symbol));
  }
  return std::string(kHeaderMark) + text;
}

}  // namespace normkiln::compiler

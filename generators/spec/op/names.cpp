#include "generators/spec/op/names.h"

#include "generators/spec/json_file.h"
#include "generators/spec/op/parser.h"

namespace normkiln::compiler {
namespace {

// Each list has a space on both sides of each word.
constexpr std::string_view kKeywordsOfCAndCpp =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class"
    " co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue"
    " contract_assert decltype default delete do double dynamic_cast else enum explicit export extern false float for"
    " friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private"
    " protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert"
    " static_cast struct switch template this thread_local throw true try typedef typeid typename typeof"
    " typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq ";
constexpr std::string_view kKeywordsOfPython =
    " False None True and as assert async await break class continue def del elif else except finally for from global"
    " if import in is lambda nonlocal not or pass raise return try while with yield ";
constexpr std::string_view kMacrosAndTypes =
    " I complex errno i386 imaginary int32_t int64_t linux math_errhandling noreturn offsetof sa_handler size_t"
    " st_atime st_ctime st_mtime stderr stdin stdout unix ";
constexpr std::string_view kArgumentsOfEveryOp = " accumulate normalized_rank struct_size threads ";

// What follows "normkiln_" in the names that every library has.
constexpr std::string_view kNamesOfTheLibrary =
    " backward context device dtype error forward input last_error layer_norm"
    " link_only_one_library measure op openmp_parallel_for output parallel_for rms_norm run status task use_openmp ";

bool has_word(std::string_view list, const std::string &word) {
  return list.find(" " + word + " ") != std::string::npos;
}

std::string name_is_taken(const std::string &name, const std::string &why) {
  return in_quotes(name) + " " + why + "; choose another name";
}

std::string problem_with_any_name(const std::string &name) {
  if (name.empty() || name[0] == '_' || !starts_name(name[0]) || !std::ranges::all_of(name, continues_name)) {
    return in_quotes(name) + " is no name; start with a letter, and use only ASCII letters, digits and underscores";
  }
  if (name.size() > kMaxNameLength) return "a name has at most " + std::to_string(kMaxNameLength) + " characters";
  if (has_word(kKeywordsOfCAndCpp, name)) return name_is_taken(name, "is a keyword of C or C++");
  if (has_word(kKeywordsOfPython, name)) return name_is_taken(name, "is a keyword of Python");
  if (has_word(kMacrosAndTypes, name)) return name_is_taken(name, "is a macro or a type in C");
  if (name.size() > 2 && std::ranges::none_of(name, [](char c) { return c >= 'a' && c <= 'z'; })) {
    return in_quotes(name) + " is all capitals, and could be a macro in C; write it in lower case";
  }
  return "";
}

}  // namespace

bool is_keyword(const std::string &name) {
  return has_word(kKeywordsOfCAndCpp, name) || has_word(kKeywordsOfPython, name);
}

std::string problem_with_op_name(const std::string &name) {
  if (std::string problem = problem_with_any_name(name); !problem.empty()) return problem;
  if (has_word(kNamesOfTheLibrary, name) || name.starts_with("kernel_table") || name.starts_with("library_")) {
    return name_is_taken(name, "is taken by normkiln itself");
  }
  for (const char *ending : {"_args", "_backward", "_workspace_size"}) {
    if (name.ends_with(ending)) {
      return name_is_taken(name, "ends in " + in_quotes(ending) + ", which the header appends to an op's name");
    }
  }
  return "";
}

std::string problem_with_operand_name(const std::string &name) {
  if (std::string problem = problem_with_any_name(name); !problem.empty()) return problem;
  if (is_function_name(name)) return name_is_taken(name, "is a function");
  if (has_word(kArgumentsOfEveryOp, name)) return name_is_taken(name, "is an argument of every op");
  if (name.starts_with("normkiln_")) return name_is_taken(name, "starts as the names of the header do");
  return "";
}

}  // namespace normkiln::compiler

#include "generators/spec/op/op_file.h"

#include <map>

#include "generators/spec/json_file.h"
#include "generators/spec/op/names.h"
#include "generators/spec/op/parser.h"

namespace normkiln::compiler {
namespace {

// It takes quadratic time over many keys, so it comes after the checks of size.
nlohmann::ordered_json parse_in_order(std::string_view text) {
  return nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

Kind read_kind(const JsonPlace &place, bool is_input) {
  const auto kind = static_cast<Kind>(place.choice({kKindNames.begin(), kKindNames.end()}));
  if (!is_input && (kind == Kind::kColumn || kind == Kind::kScalar)) {
    place.refuse(R"(an output is an "element", a "group" or a "row", not a )" + in_quotes(place.text()));
  }
  return kind;
}

using Declarations = std::map<std::string, Declaration>;

void read_dtype(const JsonPlace &place, bool is_input, Declaration &operand) {
  const bool is_element = operand.kind == Kind::kElement;
  if (!is_element && operand.kind != Kind::kGroup) place.refuse("only an element or a group takes a dtype; remove it");
  std::vector choices = {NORMKILN_F32, NORMKILN_F16, NORMKILN_BF16, is_element ? NORMKILN_I8 : NORMKILN_E8M0,
                         NORMKILN_F8E4M3};
  if (is_input && is_element) choices.push_back(NORMKILN_BOOL);
  std::vector<std::string> names(choices.size());
  std::ranges::transform(choices, names.begin(), [](normkiln_dtype dtype) { return name_of(dtype); });
  if (is_input && is_element) names.emplace_back("either");
  if (!is_input && is_element && place.text() == "either")
    place.refuse(R"(only an input is "either"; give this output "like", with the name of such an input)");
  const size_t choice = place.choice(names);
  operand.is_either = choice == choices.size();
  if (!operand.is_either) operand.dtype = choices[choice];
}

void read_like(const JsonPlace &place, const Declarations &inputs, Declaration &output) {
  if (output.kind != Kind::kElement) place.refuse(R"(only an element takes "like"; remove it)");
  if (output.dtype) place.refuse(R"("dtype" and "like" both give the dtype; remove one)");
  std::vector<std::string> names;
  for (const auto &[name, input] : inputs) {
    if (input.kind == Kind::kElement) names.push_back(name);
  }
  if (std::ranges::count(names, place.text()) == 0)
    place.refuse(in_quotes(place.text()) + " is no element input; " + advice(place.text(), names));
  output.dtype = inputs.at(place.text()).dtype;
  if (output.dtype == NORMKILN_BOOL) place.refuse(in_quotes(place.text()) + " is a mask, and no output is bool");
  output.is_either = inputs.at(place.text()).is_either;
}

// `inputs` is null for an input.
Declaration read_declaration(const std::string &name, const JsonPlace &place, const Declarations *inputs) {
  const bool is_input = inputs == nullptr;
  if (const std::string problem = problem_with_operand_name(name); !problem.empty()) place.refuse(problem);
  if (!place.is_object()) return {name, read_kind(place, is_input)};
  place.expect_keys({"kind", "dtype", "like", "default", "size"});
  Declaration operand{name, read_kind(place["kind"], is_input)};
  if (place.has("dtype")) read_dtype(place["dtype"], is_input, operand);
  if (place.has("like")) {
    if (is_input) place["like"].refuse(R"(only an output takes "like"; give this input the same "dtype" instead)");
    read_like(place["like"], *inputs, operand);
  }
  if (place.has("size")) {
    if (operand.kind != Kind::kGroup) place["size"].refuse("only a group takes a size; remove it");
    if (!is_group_size(place["size"].number())) place["size"].refuse("expected 16, 32, 64, 128 or 256");
    operand.group_size = static_cast<int>(place["size"].number());
  }
  if (place.has("default")) {
    const JsonPlace value = place["default"];
    if (operand.kind != Kind::kColumn) value.refuse("only a column takes a default; remove it");
    operand.if_absent = value.number();
    if (!fits_f32(value.number())) value.refuse("this number is too large for f32");
  }
  return operand;
}

Declarations read_declarations(const JsonPlace &place, const Declarations *inputs, bool is_wide) {
  const std::vector<std::string> list = place.keys();
  if (list.empty()) place.refuse("is empty; an op needs at least one");
  if (list.size() > kMaxOpTensors + kMostScalars) {
    place.refuse(std::to_string(list.size()) + " operands; the limit is " + std::to_string(kMaxOpTensors) +
                 " tensors and " + std::to_string(kMostScalars) + " scalars");
  }
  Declarations operands;
  for (const std::string &name : list) {
    Declaration operand = read_declaration(name, place[name], inputs);
    if (operand.is_either && is_wide) operand.dtype = NORMKILN_F32;
    operands.emplace(name, operand);
  }
  return operands;
}

void check_operand_counts(const JsonPlace &top, const OpFile &file) {
  const size_t scalars = std::ranges::count(file.inputs, Kind::kScalar, &Declaration::kind);
  if (scalars > kMostScalars) {
    top["inputs"].refuse(std::to_string(scalars) + " scalars; the limit is " + std::to_string(kMostScalars));
  }
  if (const size_t tensors = file.inputs.size() + file.outputs.size() - scalars; tensors > kMaxOpTensors) {
    top.refuse(std::to_string(tensors) + " tensors among the inputs and outputs; the limit is " +
               std::to_string(kMaxOpTensors));
  }
}

void check_names_differ(const JsonPlace &top, const OpFile &file) {
  const auto has = [](const std::vector<Declaration> &list, const std::string &name) {
    return std::ranges::count(list, name, &Declaration::name) > 0;
  };
  const auto check_gradient = [&](const Declaration &operand, const JsonPlace &list) {
    const std::string &name = operand.gradient_name;
    const std::string start = "the gradient of " + in_quotes(operand.name) + " would be " + in_quotes(name);
    if (has(file.inputs, name) || has(file.outputs, name)) {
      list[operand.name].refuse(start + ", which is another operand's name; rename one of the two");
    }
    if (is_keyword(name)) list[operand.name].refuse(start + ", which is a keyword; choose another name");
  };
  for (const Declaration &input : file.inputs) {
    if (input.input_has_gradient()) check_gradient(input, top["inputs"]);
  }
  for (const Declaration &output : file.outputs) {
    if (has(file.inputs, output.name)) top["outputs"][output.name].refuse("an input has this name; choose another");
    if (output.kind != Kind::kRow) check_gradient(output, top["outputs"]);
  }
}

// A row output may have any name, so its gradient gives way.
void name_gradients_of_rows(OpFile &file) {
  const auto is_taken = [&](const Declaration &row) {
    const auto takes = [&](const Declaration &other) {
      return other.name == row.gradient_name || (&other != &row && other.gradient_name == row.gradient_name);
    };
    return is_keyword(row.gradient_name) || std::ranges::any_of(file.inputs, takes) ||
           std::ranges::any_of(file.outputs, takes);
  };
  for (Declaration &output : file.outputs) {
    while (output.kind == Kind::kRow && is_taken(output)) output.gradient_name += '_';
  }
}

// Each group that declares a size has to agree with the others, and with the formula.
void settle_group_size(const JsonPlace &top, OpFile &file) {
  int16_t &size = file.neighbours.group_size;
  std::optional<JsonPlace> unsized;
  for (const auto &[side, operands] : {std::pair{"inputs", &file.inputs}, {"outputs", &file.outputs}}) {
    for (const Declaration &operand : *operands) {
      if (operand.kind == Kind::kGroup && !unsized) unsized.emplace(top[side][operand.name]);
      if (operand.group_size == 0) continue;
      if (size != 0 && size != operand.group_size)
        top[side][operand.name]["size"].refuse("the op's groups have " + std::to_string(size) + " columns already");
      size = static_cast<int16_t>(operand.group_size);
    }
  }
  if (unsized && size == 0)
    unsized->refuse(
        R"(no function gives the size of its groups; write {"kind": "group", "size": 128}, or another size)");
}

}  // namespace

OpFile parse_op_file(std::string_view text, const std::string &path, bool is_private, bool is_wide) {
  const nlohmann::json document = parse_json(text, path);
  const JsonPlace top(document, path);
  top.expect_version(kOpFormatVersion);
  top.expect_keys({"$schema", "version", "name", "about", "inputs", "formula", "outputs"});
  if (top.has("$schema")) top["$schema"].text();
  OpFile file;
  file.is_private = is_private;
  file.is_wide = is_wide;
  file.name = top["name"].text();
  if (const std::string problem = problem_with_op_name(file.name); !problem.empty()) top["name"].refuse(problem);
  if (top.has("about")) file.about = top["about"].text();
  if (file.about.size() > kMaxAboutLength) {
    top["about"].refuse("longer than " + std::to_string(kMaxAboutLength) + " bytes");
  }
  const std::vector<JsonPlace> lines = top["formula"].elements(1, kMaxFormulaLines);
  for (const JsonPlace &line : lines) line.text();

  const Declarations inputs = read_declarations(top["inputs"], nullptr, is_wide);
  const Declarations outputs = read_declarations(top["outputs"], &inputs, is_wide);
  const nlohmann::ordered_json ordered = parse_in_order(text);
  for (const auto &member : ordered["inputs"].items()) file.inputs.push_back(inputs.at(member.key()));
  for (const auto &member : ordered["outputs"].items()) file.outputs.push_back(outputs.at(member.key()));
  file.text = ordered.dump(-1, ' ', /*ensure_ascii=*/true);

  const JsonPlace first = top["inputs"][file.inputs[0].name];
  if (file.inputs[0].kind != Kind::kElement) {
    first.refuse(R"(the first input gives a call its shape, so it has to be an "element"; move one to the front)");
  }
  if (file.inputs[0].dtype || file.inputs[0].is_either) {
    first["dtype"].refuse("the first input has the op's dtype, which each call chooses; remove it");
  }
  check_operand_counts(top, file);
  check_names_differ(top, file);
  name_gradients_of_rows(file);
  std::tie(file.formula, file.neighbours) = parse_formula(file, lines, top["outputs"]);
  settle_group_size(top, file);
  return file;
}

std::string describe_op_file(const OpFile &file) {
  nlohmann::ordered_json description;
  description["file"] = parse_in_order(file.text);
  for (const Node &node : file.formula.nodes) {
    auto words = nlohmann::ordered_json::array({row_of(node.fn).name});
    if (node.fn == Fn::kInput) words.push_back(node.name);
    if (node.fn == Fn::kNumber) words.push_back(node.number);
    for (const int arg : node.args) words.push_back(arg);
    if (node.fn == Fn::kStored && node.number != 0) words.push_back(name_of(rounds_to(node, {})));
    description["nodes"].push_back(words);
  }
  for (const Result &result : file.formula.results) description["results"][result.name] = result.node;
  if (file.is_private) description["private"] = true;
  if (file.is_wide) description["wide"] = true;
  return description.dump(-1, ' ', /*ensure_ascii=*/true);
}

OpFile op_file_in(const std::string &description, const std::string &path) {
  const nlohmann::json document = parse_json(description, path);
  const JsonPlace top(document, path);
  top["file"].expect_object();
  return parse_op_file(parse_in_order(description)["file"].dump(), path, top.is_true("private"), top.is_true("wide"));
}

}  // namespace normkiln::compiler

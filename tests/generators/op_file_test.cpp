// The format of op files, their formulas and their signatures.
#include "generators/spec/op/op_file.h"

#include <gmock/gmock.h>

#include <filesystem>

#include "tests/generators/op_text.h"

namespace normkiln::tests {
namespace {

using namespace normkiln::compiler;
using nlohmann::json;
using testing::HasSubstr;

std::string error_of_line(const std::string &line) { return OpText{{line}}.error(); }

std::string error_of_input(const std::string &input) {
  return OpText{{"y = x"}, R"("x": "element", )" + input}.error();
}

// `text` for each number from 1 to `count`, which stands in the place of its #.
std::string numbered(const std::string &text, size_t count) {
  std::string all;
  for (size_t i = 1; i <= count; i++) all += std::string(text).replace(text.find('#'), 1, std::to_string(i));
  return all;
}

json nodes_of(const std::vector<std::string> &formula) {
  return json::parse(OpText{formula}.read().description())["nodes"];
}

TEST(Formulas, BindAsInPythonAndAreNeverRearranged) {
  EXPECT_EQ(nodes_of({"y = -x*r - .5/x/2e0 - 1."}), nodes_of({"y = (((-x) * r) - ((0.5 / x) / 2)) - 1"}));
  EXPECT_EQ(nodes_of({"y = x * 1 + 0"}),
            json::parse(R"([["input", "x"], ["number", 1], ["mul", 0, 1], ["number", 0], ["add", 2, 3]])"));
}

TEST(Formulas, HoldEqualPartsOnceAndNoDeadOnes) {
  EXPECT_EQ(nodes_of({"dead = row_max(s)", "a = exp(r)", "y = a / exp(r)"}),
            json::parse(R"([["input", "r"], ["exp", 0], ["div", 1, 1]])"));
  std::vector<std::string> doubling = {"v0 = x"};
  for (int i = 0; i < 500; i++) {
    const std::string last = "v" + std::to_string(i);
    doubling.push_back("v" + std::to_string(i + 1) + " = " + (last + " * ").append(last));
  }
  doubling.emplace_back("y = v500");
  const Op &op = OpText{doubling}.read();
  EXPECT_EQ(op.formula(Pass::kForward, NORMKILN_F32).nodes.size(), 501);
  EXPECT_LT(op.formula(Pass::kBackward, NORMKILN_F32).nodes.size(), 2000);
}

TEST(Formulas, ErrorsNameTheLineTheColumnAndWhatToChange) {
  EXPECT_EQ((OpText{{"sum = x + r", "y = rms_norm(sum, eps) * wieght"}}.error()),
            R"(my_op.json: formula[1], column 26: unknown name "wieght"; did you mean "weight"?)");
  for (const auto &[line, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "column 1: expected a line such as"},
           {"y x", R"(column 3: expected "=", but got "x")"},
           {"y = x +", "column 8: expected a number, a name or \"(\", but the line ends"},
           {"y = (x", "column 7: expected an operator, or the \")\" for column 5"},
           {"y = x)", "column 6: expected an operator or the end of the line"},
           {std::string("y = x\0z", 7), "column 6: expected an operator or the end of the line"},
           {"y = x ** 2", "write a power as a product"},
           {"y = x \u00d7 2", "written in ASCII"},
           {"y = y", R"(column 5: unknown name "y")"},
           {"x = r", R"(column 1: "x" has a value already)"},
           {"max = r", R"(column 1: "max" is a function)"},
           {"y = exp", "write exp(v)"},
           {"y = sigmod(x)", R"(unknown function "sigmod"; did you mean "sigmoid"?)"},
           {"y = rms_norm(x)", "rms_norm(v, eps) takes 2 arguments, but got 1"},
           {"y = exp(x,)", "column 11: expected a number"},
           {"y = rms_norm(x, s)", "column 17: eps is the same for a whole call"},
           {"y = x * 1e39", R"(column 9: "1e39" is outside the range of f32)"},
           {"y = x * 1e999", "outside the range"},
           {"y = 2x", R"("2x" is no number)"},
           {"y = 1.2.3", R"("1.2.3" is no number)"},
           {"y = .", R"("." is no number)"},
           {"z = x", "outputs.y: no line of the formula assigns this name"}}) {
    EXPECT_THAT(error_of_line(line), HasSubstr(message));
  }
  EXPECT_EQ(error_of_line("y = rms_norm(x, 2 * sqrt(eps)) * 3.4028235e38"), "");
}

TEST(Formulas, ComparisonsAndGroupsAreRefusedOutOfPlace) {
  for (const auto &[line, message] : std::vector<std::pair<std::string, std::string>>{
           {"y = x > 0", "column 7: a comparison stands only at the start of where"},
           {"y = x * (x != r)", "column 12: a comparison stands only"},
           {"y = max(x < r, 0)", "column 11: a comparison stands only"},
           {"y = where(0 < x < 1, x, r)", "column 17: a comparison stands only"},
           {"y = where(x < 0, x == r, r)", "column 20: a comparison stands only"},
           {"y = where(x, x, r)", "column 12: expected a comparison"},
           {"y = where(x = 0, x, r)", "column 13: expected a comparison"},
           {"y = where(x < 0, x)", R"(column 19: expected an operator, or the "," of where)"},
           {"y = group_max(x)", "group_max(v, size) takes 2 arguments"},
           {"y = group_max(x, 48)", "column 18: the size of a group is one of"},
           {"y = group_max(x, 512)", "column 18: the size of a group is one of"},
           {"y = group_sum(x, eps)", "column 18: the size of a group is one of"},
           {"y = group_sum(x, 16) + group_max(x, 32)", "column 37: the op's groups have 16 columns already"}}) {
    EXPECT_THAT(error_of_line(line), HasSubstr(message));
  }
  std::string turned = "x";
  for (int i = 0; i < 16; i++) turned.insert(0, "rotate_half(").append(")");
  EXPECT_EQ(error_of_line("y = " + turned), "");
  EXPECT_THAT(error_of_line("y = rotate_pairs(" + turned + ")"), HasSubstr("column 5: more than 16 rotations"));
}

TEST(OpFiles, GroupsHaveOneSizeAndTheirOwnDtypes) {
  const auto error = [](const std::string &input, const std::string &line, const std::string &output = R"("element")") {
    return OpText{{line}, R"("x": "element", "g": )" + input, R"("y": )" + output}.error();
  };
  const std::string sized = R"({"kind": "group", "size": 32})", mask = R"({"kind": "element", "dtype": "bool"})";
  EXPECT_EQ(error(sized, "y = g * row_max(x)", R"({"kind": "group", "dtype": "e8m0"})"), "");
  EXPECT_THAT(error(R"("group")", "y = x * g"), HasSubstr("inputs.g: no function gives the size"));
  EXPECT_THAT(error(sized, "y = group_max(x, 64)"), HasSubstr("inputs.g.size: the op's groups have 64 columns"));
  EXPECT_THAT(error(R"({"kind": "group", "size": 8})", "y = x"), HasSubstr("inputs.g.size: expected 16,"));
  EXPECT_THAT(error(R"({"kind": "row", "size": 32})", "y = x"), HasSubstr("inputs.g.size: only a group"));
  EXPECT_THAT(error(R"({"kind": "group", "dtype": "i8"})", "y = x"), HasSubstr("inputs.g.dtype"));
  EXPECT_THAT(error(R"({"kind": "element", "dtype": "e8m0"})", "y = x"), HasSubstr("inputs.g.dtype"));
  EXPECT_THAT(error(sized, "y = x * g", R"("group")"), HasSubstr("outputs.y: its value differs within a group"));
  EXPECT_THAT(error(sized, "y = g", R"("row")"), HasSubstr("outputs.y: its value differs along a row"));
  EXPECT_THAT(error(mask, "y = g", mask), HasSubstr("outputs.y.dtype"));
  EXPECT_THAT(error(mask, "y = g", R"({"kind": "element", "like": "g"})"), HasSubstr("outputs.y.like"));
  EXPECT_THAT(error(mask, "y = stored(x, g)"), HasSubstr(R"(column 15: "g" is a mask)"));
}

TEST(Formulas, ALaterFunctionsNameIsFreeForAValue) {
  const OpText op = {{"clamp = log(log) * rsqrt", "y = where(where < clamp, clamp(clamp, 0, 1), where)"},
                     R"("log": "element", "where": "column", "rsqrt": "row")"};
  EXPECT_EQ(op.error(), "");
}

TEST(Formulas, StoredTakesADtypeOrAnInput) {
  const auto last = [](const std::string &like, const std::string &input = R"("r": "element")") {
    return json::parse(
               OpText{{"y = stored(x, " + like + ")"}, R"("x": "element", )" + input}.read().description())["nodes"]
        .back();
  };
  EXPECT_EQ(last("f8e4m3"), json::parse(R"(["stored", 0, "f8e4m3"])"));
  EXPECT_EQ(last("f32"), json::parse(R"(["stored", 0, "f32"])"));
  EXPECT_EQ(last("r"), json::parse(R"(["stored", 0])"));
  EXPECT_EQ(last("r", R"("r": "row")"), json::parse(R"(["input", "x"])"));
  EXPECT_EQ(last("f16", R"("f16": {"kind": "element", "dtype": "f32"})"), json::parse(R"(["stored", 0, "f32"])"));
  EXPECT_EQ(nodes_of({"f16 = x + r", "y = stored(f16, f16) + stored(f16, bf16) + stored(f16, f16)"}).size(), 7);
  for (const auto &[line, message] : std::vector<std::pair<std::string, std::string>>{
           {"y = stored(x, bf61)", R"(column 15: "bf61" is neither an input nor a dtype to round to)"},
           {"y = stored(x, weight)", R"(column 15: "weight" is a column)"},
           {"y = stored(x, eps)", R"(column 15: "eps" is a scalar)"},
           {"y = stored(x, 16)", "column 15: expected f32, f16, bf16, f8e4m3 or the name of an input"},
           {"y = stored(x, r + 1)", "column 17: expected \")\" after the dtype"}}) {
    EXPECT_THAT(error_of_line(line), HasSubstr(message));
  }
}

const OpText &with_either() {
  static const OpText kText = {{"sum = stored(x + r, r)", "y = rms_norm(sum, 1)"},
                               R"("x": "element", "r": {"kind": "element", "dtype": "either"})",
                               R"("sum": {"kind": "element", "like": "r"}, "y": {"kind": "element", "like": "x"})"};
  return kText;
}

TEST(OpFiles, EitherMakesASecondOpWithTheSameStructUntilAnotherFileTakesTheName) {
  const Op &plain = with_either().read(), &wide = *plain.wide();
  for (const Pass pass : kPasses) {
    EXPECT_STREQ(wide.signature(pass).name, "mine");
    for (const int i : plain.signature(pass).all()) {
      const Operand &own = plain.signature(pass).tensors[i], &other = wide.signature(pass).tensors[i];
      const std::string name = own.name;
      EXPECT_EQ(own.offset, other.offset);
      EXPECT_EQ(own.dtype_in_kernel(NORMKILN_BF16), NORMKILN_BF16);
      EXPECT_EQ(other.dtype_in_kernel(NORMKILN_BF16) == NORMKILN_F32, name.ends_with("r") || name.ends_with("sum"))
          << name;
    }
  }
  EXPECT_EQ(read_op_description(wide.description()).label(), "mine+f32");
  EXPECT_NE(find_op(wide.id()), nullptr);
  OpText{{"y = x"}}.read();
  EXPECT_EQ(find_op(wide.id()), nullptr);
}

TEST(OpFiles, ABackwardReadsAnOutputOnlyIfItWasRoundedToItsOwnDtype) {
  const auto reads_sum = [](const Op &op) {
    const Signature &signature = op.signature(Pass::kBackward);
    return signature.used_in[NORMKILN_BF16 - 1].has(signature.index_of("sum"));
  };
  OpText text = with_either();
  EXPECT_TRUE(reads_sum(text.read()) && reads_sum(*text.read().wide()));
  text.formula[0] = "sum = stored(x + r, f16)";
  EXPECT_FALSE(reads_sum(text.read()));
  text.outputs = R"("sum": {"kind": "element", "dtype": "f16"}, "y": "element")";
  EXPECT_TRUE(reads_sum(text.read()));
  text.formula[0] = "sum = stored(x + r)";
  EXPECT_FALSE(reads_sum(text.read()));
}

TEST(OpFiles, EitherIsForLaterInputsAndLikeForOutputs) {
  EXPECT_THAT(error_of_input(R"("a": {"kind": "column", "dtype": "either"})"),
              HasSubstr("inputs.a.dtype: only an element"));
  EXPECT_THAT(error_of_input(R"("a": {"kind": "element", "like": "x"})"), HasSubstr("inputs.a.like: only an output"));
  EXPECT_THAT((OpText{{"y = x"}, R"("x": {"kind": "element", "dtype": "either"})"}.error()),
              HasSubstr("inputs.x.dtype: the first input has the op's dtype"));
  for (const auto &[output, message] : std::vector<std::pair<std::string, std::string>>{
           {R"("element", "dtype": "either")", R"(outputs.y.dtype: only an input is "either")"},
           {R"("element", "like": "weight")", R"(outputs.y.like: "weight" is no element input)"},
           {R"("element", "like": "r", "dtype": "f32")", R"(outputs.y.like: "dtype" and "like" both)"},
           {R"("row", "like": "r")", "outputs.y.like: only an element"}}) {
    EXPECT_THAT((OpText{.formula = {"y = s"}, .outputs = R"("y": {"kind": )" + output + "}"}.error()),
                HasSubstr(message));
  }
}

TEST(Formulas, HaveAtMostFourNormsAndRowFunctions) {
  const std::string four = "y = rms_norm(layer_norm(x, eps), eps) + row_sum(x) + row_mean(x) + row_sum(x)";
  EXPECT_EQ((OpText{{"dead = row_max(r)", four}}.error()), "");
  EXPECT_THAT(error_of_line(four + " + row_max(r)"), HasSubstr("column 81: more than 4 norms and row functions"));
}

TEST(OpFiles, LimitsLieAboveRealUseAndAreEnforced) {
  EXPECT_EQ(error_of_line("y = x" + numbered(" + 0.25 * tanh(r * #)", 900)), "");
  EXPECT_EQ(error_of_line("y = x" + numbered("+#", kMaxOperations)), "");
  EXPECT_THAT(error_of_line("y = x" + numbered("+#", kMaxOperations + 1)), HasSubstr("more than 4096 operations"));
  EXPECT_THAT(error_of_line("y = x" + std::string(kMaxLineLength, ' ')), HasSubstr("longer than 32768"));
  EXPECT_EQ(error_of_line("y = " + std::string(kMaxFormulaNesting, '(') + "x" + std::string(kMaxFormulaNesting, ')')),
            "");
  for (const std::string &deep : {std::string(30000, '('), std::string(30000, '-'), numbered("max(#,", 3000)})
    EXPECT_THAT(error_of_line("y = " + deep), HasSubstr("nested more than 200 deep"));

  OpText lines{{"y = x"}};
  while (lines.formula.size() < kMaxFormulaLines)
    lines.formula.push_back("v" + std::to_string(lines.formula.size()) + " = x");
  EXPECT_EQ(lines.error(), "");
  lines.formula.emplace_back("last = x");
  EXPECT_THAT(lines.error(), HasSubstr("formula: expected 1 to 1024 entries"));

  const auto with = [](size_t columns, size_t scalars) {
    return OpText{
        {"y = x"},
        R"("x": "element")" + numbered(R"(, "c#": "column")", columns) + numbered(R"(, "s#": "scalar")", scalars)};
  };
  EXPECT_EQ(with(14, 8).read().signature(Pass::kBackward).tensors.size(), kMostTensors);
  EXPECT_THAT(with(15, 0).error(), HasSubstr("17 tensors among the inputs and outputs; the limit is 16"));
  EXPECT_THAT(with(0, 9).error(), HasSubstr("9 scalars; the limit is 8"));
  EXPECT_THAT(with(999, 0).error(), HasSubstr("1000 operands"));
}

TEST(OpFiles, ImpossibleOperandsAreRefused) {
  for (const auto &[input, message] : std::vector<std::pair<std::string, std::string>>{
           {R"("a": "colum")", R"(inputs.a: unknown value "colum"; did you mean "column"?)"},
           {R"("a": {"kind": "element", "dtype": "f64"})", "inputs.a.dtype: unknown value"},
           {R"("a": {"kind": "row", "dtype": "f32"})", "only an element or a group takes a dtype"},
           {R"("a": {"kind": "scalar", "default": 1})", "only a column takes a default"},
           {R"("a": {"kind": "column", "default": "1"})", "expected a number"},
           {R"("a": {"kind": "column", "default": 1e39})", "too large for f32"},
           {R"("x": "row")", R"(key "x" is repeated)"},
           {R"("y": "row")", "outputs.y: an input has this name"},
           {R"("dx": "row")", R"(the gradient of "x" would be "dx")"},
           {R"("dy": "scalar")", R"(the gradient of "y" would be "dy")"},
           {R"("o": "row")", R"("do", which is a keyword)"}}) {
    EXPECT_THAT(error_of_input(input), HasSubstr(message));
  }
  EXPECT_THAT((OpText{{"y = x"}, R"("z": "row", "x": "element")"}.error()), HasSubstr("inputs.z: the first input"));
  EXPECT_THAT((OpText{{"y = x"}, R"("x": {"kind": "element", "dtype": "f32"})"}.error()),
              HasSubstr("inputs.x.dtype: the first input has the op's dtype"));
  EXPECT_THAT((OpText{{"y = 1"}, ""}.error()), HasSubstr("inputs: is empty"));
  EXPECT_THAT((OpText{.formula = {"y = weight"}, .outputs = R"("y": "row")"}.error()),
              HasSubstr("differs along a row"));
  EXPECT_THAT((OpText{.formula = {"y = x"}, .outputs = R"("y": "column")"}.error()), HasSubstr("an output is an"));
}

TEST(OpFiles, NamesThatWouldNotCompileOrWouldCollideAreRefused) {
  const auto error_of_op_name = [](const std::string &name) {
    return OpText{.formula = {"y = x"}, .name = name}.error();
  };
  for (const std::string name :
       {"", "2x", "a-b", "a b", "_a", "caf\u00e9", "int", "class", "lambda", "None", "NULL", "errno", "linux", "size_t",
        "a2345678901234567890123456789012345678901234567890123456789012345"}) {
    EXPECT_THAT(error_of_input("\"" + name + R"(": "row")"), HasSubstr("my_op.json: inputs.")) << name;
    EXPECT_THAT(error_of_op_name(name), HasSubstr("my_op.json: name: ")) << name;
  }
  for (const std::string name : {"struct_size", "normalized_rank", "accumulate", "threads", "exp", "normkiln_input"})
    EXPECT_THAT(error_of_input("\"" + name + R"(": "row")"), HasSubstr("choose another name")) << name;
  for (const char *name : {"forward", "backward", "layer_norm", "rms_norm", "last_error", "context", "input", "a_args",
                           "a_backward", "a_workspace_size", "library_version"})
    EXPECT_THAT(error_of_op_name(name), HasSubstr("choose another name")) << name;
  EXPECT_EQ(error_of_input(R"("input": "row", "W": "column", "x_t": "row", "t": "scalar", "dt": "scalar")"), "");
  EXPECT_EQ(error_of_op_name("gelu"), "");

  // These two have one FNV-1a hash.
  EXPECT_EQ(error_of_op_name("costarring"), "");
  EXPECT_THAT(error_of_op_name("liquid"), HasSubstr(R"(the same hash as "costarring")"));
}

OpText every_kind() {
  return {{"y = x * w + s * k + q + a", "m = row_mean(y)", "b = -y"},
          R"("x": "element", "w": {"kind": "column", "default": 2}, "k": "scalar", "s": "row",
       "q": {"kind": "element", "dtype": "i8"}, "a": {"kind": "element", "dtype": "f16"})",
          R"("y": "element", "m": "row", "b": {"kind": "element", "dtype": "f32"})"};
}

template <typename List>
std::string names_in(const List &list) {
  std::string names;
  for (const auto &each : list) names += (names.empty() ? "" : " ") + std::string(each.name);
  return names;
}

TEST(OpFiles, FieldsFollowTheFileAndTensorsTheRuntime) {
  const Op &op = every_kind().read();
  const Signature &forward = op.signature(Pass::kForward), &backward = op.signature(Pass::kBackward);
  EXPECT_EQ(names_in(op.fields(Pass::kForward)), "x w k s q a y m b");
  EXPECT_EQ(names_in(forward.tensors), "x w s q a m y b");
  EXPECT_EQ(names_in(op.fields(Pass::kBackward)), "x w k s q a y m b dy db dx dw ds da accumulate dm");
  EXPECT_EQ(names_in(backward.tensors), "x w s q a m y b dy db dm ds dw da dx");

  struct Arguments {
    size_t struct_size;
    int32_t normalized_rank;
    normkiln_input x, w;
    double k;
    normkiln_input s, q, a, y, m, b, dy, db;
    normkiln_output dx, dw, ds, da;
    int32_t accumulate;
    normkiln_input dm;
  };
  const auto tensor = [&](const char *name) { return backward.tensors[backward.index_of(name)]; };
  EXPECT_EQ(forward.layout.size, offsetof(Arguments, dy));
  EXPECT_EQ(backward.layout.size, sizeof(Arguments));
  EXPECT_EQ(backward.layout.normalized_rank, offsetof(Arguments, normalized_rank));
  EXPECT_EQ(backward.layout.accumulate, offsetof(Arguments, accumulate));
  EXPECT_EQ(backward.scalars[0].offset, offsetof(Arguments, k));
  EXPECT_EQ(tensor("ds").offset, offsetof(Arguments, ds));
  EXPECT_EQ(tensor("ds").shape_like, backward.index_of("s"));
  EXPECT_EQ(tensor("dw").role, Role::kSummed);
  EXPECT_EQ(tensor("w").if_absent, 2);
  EXPECT_EQ(tensor("da").dtype_in_kernel(NORMKILN_BF16), NORMKILN_F16);
  EXPECT_EQ(tensor("db").dtype_in_kernel(NORMKILN_BF16), NORMKILN_F32);
}

TEST(OpFiles, OneWithOnlyRowOutputsEndsInAHiddenElement) {
  const Op &op = OpText{{"y = row_sum(x)"}, R"("x": "element")", R"("y": "row")"}.read();
  EXPECT_EQ(names_in(op.signature(Pass::kForward).tensors), "x y _");
  EXPECT_EQ(names_in(op.fields(Pass::kForward)), "x y");
  EXPECT_EQ(names_in(op.fields(Pass::kBackward)), "x y dx accumulate dy");
}

TEST(OpFiles, ADescriptionGivesTheSameOpAgain) {
  const Op &first = every_kind().read(), &second = read_op_description(first.description());
  EXPECT_EQ(second.description(), first.description());
  EXPECT_EQ(names_in(second.fields(Pass::kForward)), "x w k s q a y m b");
  EXPECT_EQ(find_op(first.id()), &second);
  EXPECT_EQ(find_op(NORMKILN_RMS_NORM), nullptr);
}

TEST(OpFiles, AreToldFromScheduleFilesAndTheShippedOnesHaveTheirFilesNames) {
  EXPECT_FALSE(is_op_file(read_json_file(SCHEDULES_DIR "/cuda.json")));
  int files = 0;
  for (const auto &file : std::filesystem::directory_iterator(SOURCE_DIR "/ops")) {
    if (file.is_directory()) continue;
    EXPECT_TRUE(is_op_file(read_json_file(file.path())));
    EXPECT_EQ(read_op_file(file.path()).name(), file.path().stem());
    files++;
  }
  EXPECT_EQ(files, 15);
}

}  // namespace
}  // namespace normkiln::tests

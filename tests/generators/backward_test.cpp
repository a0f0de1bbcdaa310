// The derived backward, as a graph: what it reads, and what it computes in float64.
#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <numbers>
#include <random>
#include <valarray>

#include "tests/generators/op_text.h"

namespace normkiln::tests {
namespace {

using namespace normkiln::compiler;

// One row. A value of another kind is repeated along it.
constexpr size_t kColumns = 5;
using Row = std::valarray<double>;
using Rows = std::map<std::string, Row>;

double gelu_of(double a) { return a * std::erfc(-a / std::numbers::sqrt2) / 2; }
double gelu_tanh_of(double a) {
  return a * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + (0.044715 * a * a * a)))) / 2;
}
double silu_of(double a) { return a / (1 + std::exp(-a)); }
double slope_of(double (*f)(double), double a) { return (f(a + 1e-5) - f(a - 1e-5)) / 2e-5; }

// `stored` rounds nothing here, or there would be no differences to take.
double value_of(Fn fn, double a, double b, double c, double d) {
  switch (fn) {
    case Fn::kAdd:
      return a + b;
    case Fn::kSub:
      return a - b;
    case Fn::kMul:
      return a * b;
    case Fn::kDiv:
      return a / b;
    case Fn::kNeg:
      return -a;
    case Fn::kFma:
      return std::fma(a, b, c);
    case Fn::kAbs:
      return std::abs(a);
    case Fn::kMin:
      return a < b || std::isnan(a) ? a : b;
    case Fn::kMax:
      return a > b || std::isnan(a) ? a : b;
    case Fn::kSqrt:
      return std::sqrt(a);
    case Fn::kExp:
      return std::exp(a);
    case Fn::kTanh:
      return std::tanh(a);
    case Fn::kSigmoid:
      return 1 / (1 + std::exp(-a));
    case Fn::kRelu:
      return a < 0 ? 0 : a;
    case Fn::kSilu:
      return silu_of(a);
    case Fn::kGelu:
      return gelu_of(a);
    case Fn::kGeluTanh:
      return gelu_tanh_of(a);
    case Fn::kStored:
      return a;
    case Fn::kIfGiven:
      return a < 0 ? b : 0;
    case Fn::kIfEqual:
      return a == b ? c : d;
    case Fn::kIfLess:
      return a < b ? c : d;
    case Fn::kSiluSlope:
      return slope_of(silu_of, a);
    case Fn::kGeluSlope:
      return slope_of(gelu_of, a);
    case Fn::kGeluTanhSlope:
      return slope_of(gelu_tanh_of, a);
    default:
      throw std::logic_error("not a function of elements");
  }
}

double mean_of(const Row &row) { return row.sum() / kColumns; }
Row centred_for(const Node &norm, const Row &row) { return row - (norm.fn == Fn::kLayerNorm ? mean_of(row) : 0); }

Row row_of(const Formula &formula, const Node &node, const std::vector<Row> &values) {
  const auto arg = [&](size_t i) -> const Row & { return values[node.args[std::min(i, node.args.size() - 1)]]; };
  const auto deviation = [&](const Node &norm) {
    const Row centred = centred_for(norm, values[norm.args[0]]);
    return std::sqrt(mean_of(centred * centred) + values[norm.args[1]][0]);
  };
  Row row(node.number, kColumns);
  if (node.fn == Fn::kRowSum || node.fn == Fn::kRowMean) {
    row = node.fn == Fn::kRowSum ? arg(0).sum() : mean_of(arg(0));
  } else if (node.fn == Fn::kRowMax) {
    row = arg(0).max();
  } else if (node.fn == Fn::kLayerNorm || node.fn == Fn::kRmsNorm) {
    row = centred_for(node, arg(0)) / deviation(node);
  } else if (node.fn == Fn::kNormGradient) {
    const Node &norm = formula.nodes[node.args[0]];
    EXPECT_TRUE(norm.fn == Fn::kLayerNorm || norm.fn == Fn::kRmsNorm);
    row = (centred_for(norm, arg(1)) - arg(0) * mean_of(arg(0) * arg(1))) / deviation(norm);
  } else if (node.fn != Fn::kNumber) {
    for (size_t i = 0; i < kColumns; i++) row[i] = value_of(node.fn, arg(0)[i], arg(1)[i], arg(2)[i], arg(3)[i]);
  }
  return row;
}

Rows evaluate(const Formula &formula, const Rows &inputs) {
  std::vector<Row> values;
  values.reserve(formula.nodes.size());
  for (const Node &node : formula.nodes) {
    const bool is_given = inputs.contains(node.name);
    values.push_back(node.fn == Fn::kGiven   ? Row(is_given ? -1 : 0, kColumns)
                     : node.fn != Fn::kInput ? row_of(formula, node, values)
                     : is_given              ? inputs.at(node.name)
                                             : Row(0.0, kColumns));
  }
  Rows results;
  for (const Result &result : formula.results) {
    results[result.name] = values[result.node];
    if (result.factor >= 0) results[result.name] *= values[result.factor];
    if (result.addend >= 0) results[result.name] += values[result.addend];
  }
  return results;
}

// It gets only those of the forward's tensors that its signature asks for.
Rows gradients_of(const Op &op, normkiln_dtype dtype, Rows given) {
  given.merge(evaluate(op.formula(Pass::kForward, dtype), given));
  const Signature &backward = op.signature(Pass::kBackward);
  bool has_rows = false;
  for (const int i : backward.gradients & backward.rows) has_rows |= given.contains(backward.tensors[i].name);
  for (const Operand &tensor : backward.tensors) {
    if ((tensor.used_in & (has_rows ? kEveryDtype : ~tensor.spared_in) & bit_of(dtype)) == 0) given.erase(tensor.name);
  }
  return evaluate(op.formula(Pass::kBackward, dtype), given);
}

double loss_of(const Op &op, const Rows &given) {
  double loss = 0;
  for (const auto &[name, row] : evaluate(op.formula(Pass::kForward, NORMKILN_F64), given)) {
    const Signature &forward = op.signature(Pass::kForward);
    if (given.contains("d" + name))
      loss += (row * given.at("d" + name)).sum() / (forward.rows.has(forward.index_of(name)) ? kColumns : 1);
  }
  return loss;
}

void expect_finite_differences(const Op &op, std::mt19937 &random) {
  SCOPED_TRACE(op.description());
  const Signature &forward = op.signature(Pass::kForward);
  Rows given;
  for (const Field &field : op.fields(Pass::kForward)) {
    const Operand &operand = *field.operand;
    Row row(kColumns);
    for (double &value : row)
      value = std::uniform_real_distribution(operand.kind == Kind::kScalar ? 0.5 : -1.5, 1.5)(random);
    if (operand.kind == Kind::kRow || operand.kind == Kind::kScalar) row = double{row[0]};
    if (!operand.is_output() || &field == &op.fields(Pass::kForward).back() || random() % 3 != 0)
      given[(operand.is_output() ? "d" : "") + field.name] = row;
  }
  for (const normkiln_dtype dtype : {NORMKILN_F64, NORMKILN_BF16}) {
    const Rows gradients = gradients_of(op, dtype, given);
    for (const int index : forward.inputs) {
      const std::string name = forward.tensors[index].name;
      for (size_t i = 0; i < kColumns; i++) {
        Row step(forward.rows.has(index) ? 1e-6 : 0, kColumns);
        step[i] = 1e-6;
        Rows up = given, down = given;
        up[name] += step;
        down[name] -= step;
        const double expected = (loss_of(op, up) - loss_of(op, down)) / 2e-6;
        ASSERT_NEAR(gradients.at("d" + name)[i], expected, 1e-5 * (1 + std::abs(expected))) << name;
      }
    }
  }
}

OpText random_op(std::mt19937 &random) {
  const std::vector<std::string> patterns = {"# + #",
                                             "# - #",
                                             "# * #",
                                             "# / (2 + sigmoid(#))",
                                             "-#",
                                             "fma(#, #, #)",
                                             "abs(#)",
                                             "min(#, #)",
                                             "max(#, #)",
                                             "sqrt(1 + abs(#))",
                                             "exp(tanh(#))",
                                             "relu(#)",
                                             "silu(#)",
                                             "gelu(#)",
                                             "gelu_tanh(#)",
                                             "stored(# + #)",
                                             "row_sum(#) / 4",
                                             "row_mean(#)",
                                             "layer_norm(#, eps)",
                                             "rms_norm(#, 2 * eps)"};
  std::vector<std::string> names = {"eps", "s", "weight", "r", "x"};
  OpText op{.formula = {},
            .outputs = R"("v7": "element", "m": "row", "v5": "element", "v2": {"kind": "element", "dtype": "f32"})"};
  for (int line = 0, row_functions = 1; line < 8; line++) {
    const size_t choice = random() % (patterns.size() - (row_functions < 4 ? 0 : 4));
    row_functions += choice >= patterns.size() - 4 ? 1 : 0;
    std::string text = patterns[choice];
    for (size_t at = text.find('#'); at != std::string::npos; at = text.find('#'))
      text.replace(at, 1, names[random() % names.size()]);
    names.push_back("v" + std::to_string(line));
    op.formula.push_back(names.back() + " = " + text);
  }
  op.formula.push_back(std::string("m = s * ") + (random() % 2 == 0 ? "row_max" : "row_mean") + "(x * " +
                       names[random() % names.size()] + ")");
  return op;
}

TEST(Backward, MatchesFiniteDifferences) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const char *name : {"rms_norm_llama", "rms_norm_gemma", "gated_rms_norm", "gated_rms_norm_qwen",
                           "gated_rms_norm_mamba", "layer_norm_heads", "adaptive_layer_norm", "add_rms_norm_f32"})
    expect_finite_differences(shipped_op(name), random);
  for (const char *line :
       {"y = s", "y = eps", "y = row_sum(s) * row_mean(s)", "y = rms_norm(s, eps)", "y = x / s - r * weight",
        "y = x + s + row_sum(row_mean(x * weight))", "y = exp(x) / row_sum(exp(x))"})
    expect_finite_differences(OpText{{line}}.read(), random);
  OpText many_sums{{"r0 = row_mean(x) * s", "v0 = x"}};
  for (int i = 0; i < 20; i++) {
    many_sums.add_line("r", i + 1, " = tanh(r", i, " + s)");
    many_sums.add_line("v", i + 1, " = v", i, " * r", i + 1, " + weight");
  }
  many_sums.formula.emplace_back("y = v20");
  expect_finite_differences(many_sums.read(), random);
  EXPECT_LE(std::ranges::count(many_sums.read().formula(Pass::kBackward, NORMKILN_F32).nodes, Fn::kRowSum, &Node::fn),
            3);
  for (int i = 0; i < 200; i++) expect_finite_differences(random_op(random).read(), random);
}

TEST(Backward, TreatsTiesAndNanAsPyTorchDoes) {
  const auto gradient = [](const std::string &line, const char *name) {
    const Rows given = {{"x", {-1, 0, 2, NAN, 3}}, {"r", {0, 0, 2, 0, 1}}, {"dy", Row(1, kColumns)}};
    const Row row = gradients_of(OpText{{line}}.read(), NORMKILN_F32, given).at(name);
    return std::vector(std::begin(row), std::end(row));
  };
  using testing::ElementsAre;
  EXPECT_THAT(gradient("y = abs(x)", "dx"), ElementsAre(-1, 0, 1, 0, 1));
  EXPECT_THAT(gradient("y = relu(x)", "dx"), ElementsAre(0, 0, 1, 1, 1));
  EXPECT_THAT(gradient("y = max(x, r)", "dx"), ElementsAre(0, 0.5, 0.5, 1, 1));
  EXPECT_THAT(gradient("y = max(x, r)", "dr"), ElementsAre(1, 0.5, 0.5, 1, 0));
  EXPECT_THAT(gradient("y = min(x, r)", "dx"), ElementsAre(1, 0.5, 0.5, 1, 0));
  EXPECT_THAT(gradient("y = min(x, r)", "dr"), ElementsAre(0, 0.5, 0.5, 1, 1));
}

std::string read_by_backward(const Op &op, normkiln_dtype dtype) {
  const Signature &backward = op.signature(Pass::kBackward);
  std::string names;
  for (const int i : backward.used_in[dtype - 1]) {
    if (backward.in_forward[i] >= 0) names += (names.empty() ? "" : " ") + std::string(backward.tensors[i].name);
  }
  return names;
}

TEST(Backward, OfEachShippedOpReadsWhatTheDocsSay) {
  for (const normkiln_dtype dtype : kDtypes) {
    EXPECT_EQ(read_by_backward(shipped_op("rms_norm_llama"), dtype), "x weight");
    EXPECT_EQ(read_by_backward(shipped_op("rms_norm_gemma"), dtype), "x weight");
    for (const char *gated : {"gated_rms_norm", "gated_rms_norm_qwen", "gated_rms_norm_mamba"})
      EXPECT_EQ(read_by_backward(shipped_op(gated), dtype), "x gate weight");
    EXPECT_EQ(read_by_backward(shipped_op("layer_norm_heads"), dtype), "x weight");
    EXPECT_EQ(read_by_backward(shipped_op("adaptive_layer_norm"), dtype), "x scale");
    EXPECT_EQ(read_by_backward(shipped_op("add_rms_norm_f32"), dtype),
              dtype == NORMKILN_F64 ? "x residual weight" : "weight sum");
  }
  EXPECT_EQ(shipped_op("add_rms_norm_i8").lacks_backward(), "its output q is i8");
  EXPECT_EQ(shipped_op("add_rms_norm_f8").lacks_backward(), "its output q is f8e4m3");
}

TEST(Backward, NeedsNoMoreTensorsForARowOutputThatHasNoGradient) {
  const Op &op = OpText{.formula = {"sum = stored(x + r)", "y = rms_norm(sum, eps)", "m = row_mean(x * x)"},
                        .outputs = R"("sum": "element", "m": "row", "y": "element")"}
                     .read();
  EXPECT_EQ(read_by_backward(op, NORMKILN_BF16), "x sum");
  EXPECT_EQ(op.signature(Pass::kBackward).spared.bits, 1);
}

TEST(Backward, HasTheGradientsOfRowOutputsLastAndUnderFreeNames) {
  const Op &op = OpText{.formula = {"y = x", "m = row_sum(x)", "o = m", "m_ = m", "dm = m"},
                        .inputs = R"("x": "element")",
                        .outputs = R"("m": "row", "y": "element", "o": "row", "m_": "row", "dm": "row")"}
                     .read();
  std::string fields;
  for (const Field &field : op.fields(Pass::kBackward)) fields += field.name + " ";
  EXPECT_EQ(fields, "x m y o m_ dm dy dx accumulate dm__ do_ dm_ ddm ");
}

TEST(Backward, ReadsAnOutputOnlyWhereThatIsExactAndSavesATensor) {
  const auto reads = [](const std::string &sum, const std::string &y, normkiln_dtype dtype) {
    return read_by_backward(
        OpText{.formula = {"sum = " + sum, "y = " + y}, .outputs = R"("sum": "element", "y": "element")"}.read(),
        dtype);
  };
  EXPECT_EQ(reads("stored(x + r)", "rms_norm(sum, eps)", NORMKILN_BF16), "sum");
  EXPECT_EQ(reads("x + r", "rms_norm(sum, eps)", NORMKILN_BF16), "x r");
  EXPECT_EQ(reads("x + r", "rms_norm(sum, eps)", NORMKILN_F32), "sum");
  EXPECT_EQ(reads("stored(x + r)", "rms_norm(x + r, eps)", NORMKILN_F32), "sum");
  EXPECT_EQ(reads("stored(x * r)", "rms_norm(sum, eps)", NORMKILN_F32), "x r");
  EXPECT_EQ(reads("stored(x + 1)", "exp(sum)", NORMKILN_F32), "x");
  EXPECT_EQ(reads("x + r", "-sum", NORMKILN_F32), "");
}

TEST(Backward, HasNoNeedlessNodes) {
  // x, weight, eps, the norm, dy, dy * weight and the norm's gradient.
  const Formula &formula =
      OpText{{"y = rms_norm(x, eps) * weight * 1 + 0"}, R"("x": "element", "weight": "column", "eps": "scalar")"}
          .read()
          .formula(Pass::kBackward, NORMKILN_F32);
  EXPECT_EQ(formula.nodes.size(), 7);
  EXPECT_EQ(formula.nodes[formula.results[1].node].name, "dy");
  EXPECT_EQ(formula.nodes.at(formula.results[1].factor).fn, Fn::kRmsNorm);
}

}  // namespace
}  // namespace normkiln::tests

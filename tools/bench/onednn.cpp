#include "tools/bench/onednn.h"

#include <omp.h>

#include <algorithm>
#include <oneapi/dnnl/dnnl.hpp>

namespace normkiln::tools {

using namespace normkiln::verify;
using dnnl::memory;

namespace {

using Type = memory::data_type;

const dnnl::engine &cpu_engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

Type type_of(const Array &array) {
  return std::array{Type::f32, Type::f16, Type::bf16, Type::f64}.at(array.dtype() - 1);
}

// Its reference code would be no fair peer.
bool is_vectorised(const dnnl::primitive_desc_base &chosen) {
  if (!chosen) return false;
  const std::string implementation = chosen.impl_info_str();
  return !implementation.starts_with("ref") && !implementation.starts_with("simple");
}

Contender executing(const dnnl::primitive &primitive, const std::unordered_map<int, memory> &arguments) {
  return [=, stream = dnnl::stream(cpu_engine())] { primitive.execute(stream, arguments); };
}

Contender adding(const Array &a, const Array &b, const Array &sum) {
  const memory::desc flat({a.size()}, type_of(a), memory::format_tag::a);
  const dnnl::binary::primitive_desc add(cpu_engine(), dnnl::algorithm::binary_add, flat, flat, flat, {},
                                         /*allow_empty=*/true);
  if (!is_vectorised(add)) return nullptr;
  const auto of = [&](const Array &array) { return memory(flat, cpu_engine(), array.data()); };
  return executing(dnnl::binary(add), {{DNNL_ARG_SRC_0, of(a)}, {DNNL_ARG_SRC_1, of(b)}, {DNNL_ARG_DST, of(sum)}});
}

Contender transposing(const Problem &images, const Array &from, const Array &to, bool to_dense) {
  const memory::dims sizes = {images.image_shape[0], images.width(), images.variant.pixels};
  const auto of = [&](const Array &array, bool dense) {
    return memory({sizes, type_of(array), dense ? memory::format_tag::acb : memory::format_tag::abc}, cpu_engine(),
                  array.data());
  };
  const memory source = of(from, !to_dense), destination = of(to, to_dense);
  const dnnl::reorder::primitive_desc reorder(source, destination, {}, /*allow_empty=*/true);
  if (!is_vectorised(reorder)) return nullptr;
  return executing(dnnl::reorder(reorder), {{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, destination}});
}

}  // namespace

std::optional<Peer> separate_steps(const Problem &problem, Pass pass, const normkiln_context &context) {
  if ((problem.variant.residual && problem.variant.pixels != 0) || problem.dtype() == NORMKILN_F64) return std::nullopt;
  const Signature &signature = problem.signature(pass);
  const int main = signature.main_output();
  Arguments args = problem.arguments(pass);
  std::vector<Contender> steps, after;
  std::shared_ptr<Problem> dense;
  if (problem.variant.residual) {
    for (const int i : signature.extras) args.set(i, {});
    args.move(0, problem["sum"].data());
    if (pass == Pass::kForward) steps = {adding(problem["x"], problem["residual"], problem["sum"])};
    if (pass == Pass::kBackward) after = {adding(problem["dx"], problem["dsum"], problem["dx"])};
  } else {
    dense = std::make_shared<Problem>(problem.dtype(), problem.rows(), problem.width(), normkiln_dtype{},
                                      Placement::kStartsAtGuard, Variant{problem.variant.op});
    for (const int i : signature.elements - signature.extras) {
      args.set(i, dense->arguments(pass)[i]);
      if (i != main) steps.push_back(transposing(problem, problem.tensor(pass, i), dense->tensor(pass, i), true));
    }
    after = {transposing(problem, dense->tensor(pass, main), problem.tensor(pass, main), false)};
  }
  steps.emplace_back([=, keep = dense] { expect_ok(args.call(&context)); });
  steps.insert(steps.end(), after.begin(), after.end());
  if (std::ranges::any_of(steps, std::logical_not())) return std::nullopt;
  return Peer{[=] { std::ranges::for_each(steps, &Contender::operator()); },
              problem.variant.residual ? "add" : "reorder"};
}

std::string start_onednn(Target target, int threads) {
  omp_set_num_threads(threads);
  if (target == Target::kBaseline) dnnl::set_max_cpu_isa(dnnl::cpu_isa::sse41);
  if (target == Target::kAvx2) dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2_vnni_2);
  const dnnl::version_t &version = *dnnl::version();
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." + std::to_string(version.patch);
}

std::optional<Peer> onednn_peer(const Problem &problem, Pass pass) {
  const dnnl::engine &engine = cpu_engine();
  const Type type = type_of(problem["x"]);
  if (type == Type::f64) return std::nullopt;
  const memory::desc data({problem.rows(), problem.width()}, type, memory::format_tag::ab);
  const memory::desc per_row({problem.rows()}, Type::f32, memory::format_tag::a);
  const Type of_columns = problem["weight"] ? type_of(problem["weight"]) : Type::f32;
  const memory::desc per_column({problem.width()}, of_columns, memory::format_tag::a);
  using Flags = dnnl::normalization_flags;
  const bool centres = problem.variant.op == NORMKILN_LAYER_NORM, saves = problem["rstd"] || pass == Pass::kBackward;
  const Flags flags = (problem["weight"] ? Flags::use_scale : Flags::none) |
                      (problem["bias"] ? Flags::use_shift : Flags::none) | (centres ? Flags::none : Flags::rms_norm);
  const auto eps = static_cast<float>(problem.eps);

  std::unordered_map<int, memory> arguments;
  const auto pass_in = [&](int role, const memory::desc &layout, const Array &array) {
    if (array) arguments[role] = memory(layout, engine, array.data());
  };
  pass_in(DNNL_ARG_SRC, data, problem["x"]);
  pass_in(DNNL_ARG_SCALE, per_column, problem["weight"]);
  pass_in(DNNL_ARG_SHIFT, per_column, problem["bias"]);
  pass_in(DNNL_ARG_DST, data, problem["y"]);

  const dnnl::layer_normalization_forward::primitive_desc forward(
      engine, saves ? dnnl::prop_kind::forward_training : dnnl::prop_kind::forward_inference, data, data, per_row,
      of_columns, eps, flags, {}, /*allow_empty=*/true);
  if (!forward) return std::nullopt;
  dnnl::primitive_desc chosen = forward;
  // oneDNN saves the variance where normkiln saves rstd, so it has statistics of its own.
  if (saves && centres) arguments[DNNL_ARG_MEAN] = memory(per_row, engine);
  if (saves) arguments[DNNL_ARG_VARIANCE] = memory(per_row, engine);

  if (pass == Pass::kBackward) {
    executing(dnnl::primitive(forward), arguments)();
    chosen = dnnl::layer_normalization_backward::primitive_desc(engine, dnnl::prop_kind::backward, data, data, data,
                                                                per_row, of_columns, of_columns, eps, flags, forward,
                                                                {}, /*allow_empty=*/true);

    arguments.erase(DNNL_ARG_DST);
    arguments.erase(DNNL_ARG_SHIFT);
    pass_in(DNNL_ARG_DIFF_DST, data, problem["dy"]);
    pass_in(DNNL_ARG_DIFF_SRC, data, problem["dx"]);
    pass_in(DNNL_ARG_DIFF_SCALE, per_column, problem["dweight"]);
    pass_in(DNNL_ARG_DIFF_SHIFT, per_column, problem["dbias"]);
  }
  if (!is_vectorised(chosen)) return std::nullopt;
  return Peer{executing(dnnl::primitive(chosen), arguments), chosen.impl_info_str()};
}

}  // namespace normkiln::tools

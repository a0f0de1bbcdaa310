#include "tools/onednn.h"

#include <omp.h>

#include <oneapi/dnnl/dnnl.hpp>

namespace normkiln::tools {

using namespace normkiln::verify;
using dnnl::memory;

std::string start_onednn(Target target, int threads) {
  omp_set_num_threads(threads);
  if (target == Target::kBaseline) dnnl::set_max_cpu_isa(dnnl::cpu_isa::sse41);
  if (target == Target::kAvx2) dnnl::set_max_cpu_isa(dnnl::cpu_isa::avx2_vnni_2);
  const dnnl::version_t &version = *dnnl::version();
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." + std::to_string(version.patch);
}

std::optional<Peer> onednn_peer(const Problem &problem, Pass pass) {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  using Type = memory::data_type;
  const Type type = std::array{Type::f32, Type::f16, Type::bf16, Type::f64}.at(problem.x.dtype() - 1);
  if (type == Type::f64) return std::nullopt;
  const memory::desc data({problem.rows(), problem.width()}, type, memory::format_tag::ab);
  const memory::desc per_row({problem.rows()}, Type::f32, memory::format_tag::a);
  const memory::desc per_column({problem.width()}, Type::f32, memory::format_tag::a);
  const auto flags = dnnl::normalization_flags::use_scale | dnnl::normalization_flags::use_shift;
  const auto eps = static_cast<float>(problem.eps);

  std::unordered_map<int, memory> arguments;
  const auto pass_in = [&](int role, const memory::desc &layout, const Array &array) {
    arguments[role] = memory(layout, engine, array.data());
  };
  pass_in(DNNL_ARG_SRC, data, problem.x);
  pass_in(DNNL_ARG_SCALE, per_column, problem.weight);
  pass_in(DNNL_ARG_SHIFT, per_column, problem.bias);
  pass_in(DNNL_ARG_DST, data, problem.y);

  const dnnl::layer_normalization_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training, data, data,
                                                                  per_row, eps, flags, {}, /*allow_empty=*/true);
  if (!forward) return std::nullopt;
  dnnl::primitive_desc chosen = forward;
  // oneDNN saves the variance where normkiln saves rstd, so it has statistics of its own.
  arguments[DNNL_ARG_MEAN] = memory(per_row, engine);
  arguments[DNNL_ARG_VARIANCE] = memory(per_row, engine);
  const dnnl::stream stream(engine);
  if (pass == Pass::kBackward) {
    dnnl::primitive(forward).execute(stream, arguments);
    chosen = dnnl::layer_normalization_backward::primitive_desc(engine, dnnl::prop_kind::backward, data, data, data,
                                                                per_row, eps, flags, forward, {}, /*allow_empty=*/true);
    if (!chosen) return std::nullopt;
    arguments.erase(DNNL_ARG_DST);
    arguments.erase(DNNL_ARG_SHIFT);
    pass_in(DNNL_ARG_DIFF_DST, data, problem.dy);
    pass_in(DNNL_ARG_DIFF_SRC, data, problem.dx);
    pass_in(DNNL_ARG_DIFF_SCALE, per_column, problem.dweight);
    pass_in(DNNL_ARG_DIFF_SHIFT, per_column, problem.dbias);
  }
  const std::string implementation = chosen.impl_info_str();
  if (implementation.starts_with("ref") || implementation.starts_with("simple")) return std::nullopt;
  const dnnl::primitive primitive(chosen);
  return Peer{[=] { primitive.execute(stream, arguments); }, implementation};
}

}  // namespace normkiln::tools

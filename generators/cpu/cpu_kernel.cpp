#include "generators/cpu/cpu_kernel.h"

#include "generators/algorithm/formulas.h"
#include "generators/cpu/cpu_pixels.h"
#include "generators/cpu/cpu_rows.h"
#include "generators/cpu/llvm_stage.h"
#include "generators/cpu/support_kernels.h"

namespace normkiln::compiler {

namespace {

using Halide::Float;
using Halide::Handle;
using Halide::Int;
using Halide::Type;
using namespace Halide::Internal;

// Halide's runtime is left out: it aborts on errors, starts threads and would clash with other Halide libraries.
Halide::Target halide_target(Target target) {
  return Halide::Target(std::string(row_of(target).halide_target) +
                        "-no_runtime-no_asserts-no_bounds_query-large_buffers-strict_float");
}

// Every bound and stride is given by the scalar arguments, so nothing is needed from a halide_buffer_t.
class DropBufferStructs : public IRMutator {
  using IRMutator::visit;
  Stmt visit(const LetStmt *op) override {
    const auto *call = op->value.as<Call>();
    if (call == nullptr || !call->name.starts_with("_halide_buffer_")) return IRMutator::visit(op);
    if (call->name == Call::buffer_get_host) return mutate(op->body);
    const Halide::Parameter &buffer = call->args[0].as<Variable>()->param;
    const int dimension = static_cast<int>(call->args[1].as<IntImm>()->value);
    const Expr value = call->name == Call::buffer_get_stride ? buffer.stride_constraint(dimension)
                                                             : buffer.extent_constraint(dimension);
    return LetStmt::make(op->name, value, mutate(op->body));
  }
};

// Reads the pipeline's arguments from one KernelArguments, which is far cheaper to fill than a halide_buffer_t for
// each.
Stmt bind_arguments(const Stmt &pipeline, const std::string &pointer) {
  struct Field {
    const char *name;
    Type type;
    size_t offset;
  };
  using Arguments = KernelArguments;
  const std::vector<Field> fields = {
      {"x", Handle(), offsetof(Arguments, x)},
      {"dy", Handle(), offsetof(Arguments, dy)},
      {"weight", Handle(), offsetof(Arguments, weight)},
      {"bias", Handle(), offsetof(Arguments, bias)},
      {"addend", Handle(), offsetof(Arguments, addend)},
      {"out", Handle(), offsetof(Arguments, out)},
      {"sum", Handle(), offsetof(Arguments, sum)},
      {"mean", Handle(), offsetof(Arguments, mean)},
      {"rstd", Handle(), offsetof(Arguments, rstd)},
      {"dweight", Handle(), offsetof(Arguments, dweight)},
      {"dbias", Handle(), offsetof(Arguments, dbias)},
      {"eps", Float(64), offsetof(Arguments, eps)},
      {"x_stride", Int(32), offsetof(Arguments, x_stride)},
      {"dy_stride", Int(32), offsetof(Arguments, dy_stride)},
      {"out_stride", Int(32), offsetof(Arguments, out_stride)},
      {"addend_stride", Int(32), offsetof(Arguments, addend_stride)},
      {"sum_stride", Int(32), offsetof(Arguments, sum_stride)},
      {"rows", Int(32), offsetof(Arguments, rows)},
      {"width", Int(32), offsetof(Arguments, width)},
  };
  Stmt body = DropBufferStructs().mutate(pipeline);
  for (const auto &[name, type, offset] : fields) {
    const int index = static_cast<int>(offset) / type.bytes();
    const Type stored = type.is_handle() ? Halide::UInt(64) : type;
    const Expr value = Load::make(stored, pointer, index, {}, {}, const_true(), {});
    body = LetStmt::make(name, Halide::reinterpret(type, value), body);
  }
  return body;
}

Stmt lowered(Halide::Pipeline pipeline, Target target) {
  return pipeline.compile_to_module(pipeline.infer_arguments(), "kernel", halide_target(target))
      .functions()
      .front()
      .body;
}

void compile(const Stmt &kernel, const std::vector<Repeat> &repeats, const Finishing &finishing,
             const std::filesystem::path &stem, bool listings) {
  const Halide::Target target = halide_target(finishing.target);
  const Halide::Argument pointer("arguments", Halide::Argument::InputScalar, Handle(), 0, {});
  const Stmt body = bind_arguments(lower_markers(kernel, repeats), pointer.name);

  Halide::Module module(finishing.symbol, target);
  module.set_any_strict_float(true);
  module.append(LoweredFunc(finishing.symbol, {pointer}, body, Halide::LinkageType::External));
  const std::string base = stem.string();
  std::map<Halide::OutputFileType, std::string> outputs = {{Halide::OutputFileType::bitcode, base + ".bc"}};
  if (listings) outputs[Halide::OutputFileType::stmt] = base + ".stmt";
  module.compile(outputs);
  finish(base + ".bc", finishing, base + ".o", listings ? base + ".s" : "");
}

}  // namespace

void compile_kernel(const KernelSpec &spec, const std::string &symbol, const std::filesystem::path &stem,
                    bool listings) {
  with_standard_errors([&] {
    const Conditions &conditions = spec.conditions;
    const auto formulas = [&](Rows &rows) { return run_formulas(conditions, rows, halide_target(conditions.target)); };
    const Finishing finishing = {symbol, conditions.target, conditions.streams, spec.schedule.prefetch,
                                 spec.schedule.write_rows};
    if (conditions.form.channels_first != 0)
      return compile(across_pixels(spec, formulas), {}, finishing, stem, listings);
    CpuRows rows(spec);
    const Stmt kernel = lowered(formulas(rows), conditions.target);
    compile(kernel, rows.repeats(), finishing, stem, listings);
  });
}

void compile_support(Support kind, Target target, const std::string &symbol, const std::filesystem::path &stem,
                     bool listings) {
  with_standard_errors([&] {
    compile(lowered(support_pipeline(kind, row_of(target)), target), {}, {symbol, target, 0, Prefetch::kNone}, stem,
            listings);
  });
}

}  // namespace normkiln::compiler

#include "generators/cpu/cpu_kernel.h"

#include "generators/algorithm/formulas.h"
#include "generators/cpu/cpu_pixels.h"
#include "generators/cpu/cpu_rows.h"
#include "generators/cpu/llvm_stage.h"
#include "generators/cpu/steps.h"
#include "generators/cpu/support_kernels.h"
#include "generators/ir/files.h"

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
Stmt bind_arguments(const Stmt &pipeline, const std::vector<std::string> &buffers) {
  Stmt body = DropBufferStructs().mutate(pipeline);
  const auto bind = [&](const std::string &name, Type type, size_t offset, int index = 0) {
    const Expr value = Load::make(type.is_handle() ? Halide::UInt(64) : type, kArgumentsName,
                                  (static_cast<int>(offset) / type.bytes()) + index, {}, {}, const_true(), {});
    body = LetStmt::make(name, Halide::reinterpret(type, value), body);
  };
  for (int i = 0; i < std::ssize(buffers); i++) {
    bind(buffers[i], Handle(), offsetof(KernelArguments, data), i);
    bind(stride_name(buffers[i]), Int(32), offsetof(KernelArguments, stride), i);
  }
  for (int i = 0; i < kMostScalars; i++) bind(scalar_name(i), Float(64), offsetof(KernelArguments, scalar), i);
  bind(kKeptBuffer, Handle(), offsetof(KernelArguments, kept));
  bind(stride_name(kKeptBuffer), Int(32), offsetof(KernelArguments, kept_stride));
  bind(kScratchBuffer, Handle(), offsetof(KernelArguments, scratch));
  bind("phase", Int(32), offsetof(KernelArguments, phase));
  bind("given", Halide::UInt(32), offsetof(KernelArguments, given));
  bind("rows", Int(32), offsetof(KernelArguments, rows));
  bind("width", Int(32), offsetof(KernelArguments, width));
  return body;
}

Stmt lowered(Halide::Pipeline pipeline, Target target) {
  return pipeline.compile_to_module(pipeline.infer_arguments(), "kernel", halide_target(target))
      .functions()
      .front()
      .body;
}

Stmt without_markers(const Stmt &kernel, const Finishing &finishing, const std::vector<Repeat> &repeats = {}) {
  return lower_markers(kernel, repeats, finishing.streaming_alignment, row_of(finishing.target).vector_bytes);
}

void compile(const Stmt &kernel, const std::vector<std::string> &buffers, const Finishing &finishing,
             const std::filesystem::path &stem, bool listings) {
  const Stmt body = bind_arguments(kernel, buffers);
  const std::string base = stem.string();
  if (listings) write_file(base + ".stmt", (std::ostringstream() << body).str());
  finish(body, finishing, base + ".o", listings ? base + ".s" : "");
}

}  // namespace

void compile_kernel(const KernelSpec &spec, const std::string &symbol, const std::filesystem::path &stem,
                    bool listings) {
  with_standard_errors([&] {
    const Conditions &conditions = spec.conditions;
    std::vector<std::string> buffers;
    Finishing finishing = {symbol, conditions.target, conditions.streams, spec.schedule.prefetch};
    const auto formulas = [&](Rows &rows) {
      buffers.clear();
      std::ranges::transform(rows.tensors(), std::back_inserter(buffers), &Tensor::buffer);
      Halide::Pipeline pipeline = run_formulas(rows, halide_target(conditions.target));
      finishing.routines = rows.routines;
      return pipeline;
    };
    if (conditions.form.channels_first != 0)
      return compile(without_markers(across_pixels(spec, formulas), finishing), buffers, finishing, stem, listings);
    finishing.rows_together = spec.schedule.write_rows;
    finishing.may_round_natively = spec.schedule.write_rows > 1;  // its test pays only if rows share it
    if (conditions.splits_columns == 0) {
      CpuRows rows(spec);
      Stmt kernel = lowered(formulas(rows), conditions.target);
      kernel = rows.with_place_to_keep(without_markers(kernel, finishing, rows.repeats()));
      if (takes_shorter_step(conditions)) kernel = allow_ragged_step(kernel, conditions.step, rows.tensors());
      if (spec.schedule.sums_ahead) kernel = sum_a_step_ahead(kernel);
      return compile(kernel, buffers, finishing, stem, listings);
    }
    KernelSpec of_rows = spec, of_slices = spec;
    of_rows.schedule.sum_rows = of_rows.conditions.step = 1;
    of_slices.conditions.width = kWidthClasses.back();
    CpuRows rows(of_rows, Phase::kMeasure), slice(of_slices, Phase::kWrite);
    const Stmt measure = lowered(formulas(rows), conditions.target),
               write = lowered(formulas(slice), conditions.target);
    finishing.result = rows.kept_per_row();
    const Expr writes = Variable::make(Int(32), "phase") == static_cast<int>(Phase::kWrite);
    compile(without_markers(IfThenElse::make(writes, write, measure), finishing, rows.repeats()), buffers, finishing,
            stem, listings);
  });
}

void compile_support(Support kind, Target target, const std::string &symbol, const std::filesystem::path &stem,
                     bool listings) {
  with_standard_errors([&] {
    const bool transposes = kind == Support::kTranspose16 || kind == Support::kTranspose32;
    const Stmt kernel = transposes
                            ? transposition(Halide::UInt(kind == Support::kTranspose16 ? 16 : 32), row_of(target))
                            : lowered(support_pipeline(kind, row_of(target)), target);
    const Finishing finishing = {symbol, target, 0, Prefetch::kNone};
    compile(without_markers(kernel, finishing), {"x", kOutputBuffer}, finishing, stem, listings);
  });
}

}  // namespace normkiln::compiler

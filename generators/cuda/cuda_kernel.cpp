#include "generators/cuda/cuda_kernel.h"

#include "generators/algorithm/conversions.h"
#include "generators/algorithm/formulas.h"
#include "generators/cuda/cuda_rows.h"
#include "generators/cuda/ptx_stage.h"
#include "generators/ir/files.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

constexpr int kLoadsAtOnce = 8;

// `total` is in f64, and `type` is that of the partial sums.
void store_total(ThreadProgram &program, const TensorArgument &target, const Expr &row, const Expr &column,
                 const Expr &total, Type type) {
  const Expr address = target.row_anywhere(program, row) + target.column_offsets(program, {column})[0];
  for (const normkiln_dtype dtype : kDtypes) {
    if (storage_type_of(compute_dtype(dtype)) != type) continue;
    program.when(target.has_dtype(dtype), [&] {
      const Expr accumulates = NORMKILN_CUDA_ARGUMENT(UInt(32), accumulates) != 0;
      const Expr old = program.let("old", ptx::load(accumulates, address, Internal::make_zero(storage_type_of(dtype))));
      const Expr sum = total + cast<double>(widen(old, dtype, /*converts_f16=*/true));
      program.run(ptx::store(Internal::const_true(), address, ptx::narrow(cast(type, sum), dtype)));
    });
  }
}

// A block takes a warp's columns of one row of one target. Each slice of its threads adds every kTotalsSlices'th part,
// and then the slices are added, all in f64 and in rising order.
Internal::Stmt totals_thread(Type type) {
  ThreadProgram program;
  program.run(ptx::comment(kOverlapLine));
  const Expr lane = ptx::special("tid.x"), slice = ptx::special("tid.y"), target = ptx::special("ctaid.y");
  const Expr width = NORMKILN_CUDA_ARGUMENT(UInt(32), width), parts = NORMKILN_CUDA_ARGUMENT(UInt(64), parts);
  const Expr column = program.let("column", ptx::special("ctaid.x") * kWarp + lane);
  const Expr row = program.let("row", NORMKILN_CUDA_ARGUMENT(UInt(64), first_group) + ptx::special("ctaid.z"));
  const TensorArgument sums(Expr(0U));
  const Expr start =
      program.let("start", sums.row_anywhere(program, row) + (cast<uint64_t>(target) * width + column) * type.bytes());
  const Expr total = program.variable("total", Expr(0.0));
  constexpr int kPartsPerTurn = kTotalsSlices * kLoadsAtOnce;
  program.loop("turn", (parts + (kPartsPerTurn - 1)) / kPartsPerTurn, [&](const Expr &turn) {
    Values own(kLoadsAtOnce), loaded;
    for (int i = 0; i < kLoadsAtOnce; i++) own[i] = cast<uint64_t>(turn) * kPartsPerTurn + (i * kTotalsSlices + slice);
    const Values offsets = sums.column_offsets(program, own);
    for (int i = 0; i < kLoadsAtOnce; i++) {
      loaded.push_back(program.let(
          "part", ptx::load(own[i] < parts && column < width, start + offsets[i], Internal::make_zero(type))));
    }
    for (const Expr &part : loaded) program.set(total, total + cast<double>(part));
  });

  const ThreadProgram::Array slices = program.shared("slices", Float(64), kTotalsSlices * kWarp);
  program.set(slices(slice * kWarp + lane), total);
  program.run(ptx::barrier());
  program.when(slice == 0 && column < width, [&] {
    for (int i = 1; i < kTotalsSlices; i++) program.set(total, total + slices(i * kWarp + lane));
    store_total(program, TensorArgument(target + 1), row, column, total, type);
  });
  return program.finish();
}

void write_outputs(const Internal::Stmt &thread, const PtxEntry &entry, const std::string &stem, bool listings) {
  if (listings) write_file(stem + ".stmt", (std::ostringstream() << thread).str());
  write_ptx(thread, entry, stem + ".ptx");
}

}  // namespace

void compile_cuda_kernel(const KernelSpec &spec, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings) {
  with_standard_errors([&] {
    const bool general = spec.conditions.access == Access::kGeneral;
    const bool resident = holds_a_row(spec.conditions, spec.cuda.threads_per_row);
    const std::unique_ptr<CudaRows> rows = (general ? general_rows : resident ? resident_rows : tiled_rows)(spec);
    const Internal::Stmt thread = rows->thread([&] { run_formulas(*rows, Halide::Target("x86-64-linux")); });
    const CudaLaunch launch = launch_of(spec);
    const size_t up_to_dimensions = offsetof(CudaArguments, tensors) + (rows->tensors().size() * sizeof(CudaTensor));
    PtxEntry entry = general
                         ? PtxEntry{symbol, sizeof(CudaArguments), kMostThreadsPerRow, 1}
                         : PtxEntry{symbol, up_to_dimensions, launch.row_threads * launch.rows, launch.blocks_at_once};
    entry.routines = rows->routines;
    write_outputs(thread, entry, stem, listings);
  });
}

void compile_cuda_totals(normkiln_dtype sums, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings) {
  with_standard_errors([&] {
    write_outputs(totals_thread(storage_type_of(sums)), {symbol, sizeof(CudaArguments), kWarp * kTotalsSlices, 1}, stem,
                  listings);
  });
}

}  // namespace normkiln::compiler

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

void store_total(ThreadProgram &program, const TensorArgument &gradient, const Expr &column, const Expr &total) {
  const Expr address = gradient.data() + gradient.column_offsets(program, {column})[0];
  for (const normkiln_dtype dtype : kDtypes) {
    if (storage_type_of(compute_dtype(dtype)) != total.type()) continue;
    program.run(ptx::store(gradient.has_dtype(dtype), address, ptx::narrow(total, dtype)));
  }
}

// A block takes a warp's columns of a summed tensor, and each row of the grid another of those. Each slice of its
// threads adds every kTotalsSlices'th part, and then the slices are added, all in f64 and in rising order.
Internal::Stmt totals_thread(Type type) {
  ThreadProgram program;
  const Expr lane = ptx::special("tid.x"), slice = ptx::special("tid.y"), gradient = ptx::special("ctaid.y");
  const Expr width = NORMKILN_CUDA_ARGUMENT(UInt(32), width), parts = NORMKILN_CUDA_ARGUMENT(UInt(64), parts);
  const Expr column = program.let("column", ptx::special("ctaid.x") * kWarp + lane);
  const Expr total = program.variable("total", Expr(0.0));
  constexpr int kPartsPerTurn = kTotalsSlices * kLoadsAtOnce;
  program.loop("turn", (parts + (kPartsPerTurn - 1)) / kPartsPerTurn, [&](const Expr &turn) {
    Values loaded;
    for (int i = 0; i < kLoadsAtOnce; i++) {
      const Expr part = cast<uint64_t>(turn * kPartsPerTurn + i * kTotalsSlices + slice);
      const Expr index = (part * NORMKILN_CUDA_ARGUMENT(UInt(32), summed) + gradient) * width + column;
      const Expr address = NORMKILN_CUDA_ARGUMENT(UInt(64), sums) + index * type.bytes();
      loaded.push_back(
          program.let("part", ptx::load(part < parts && column < width, address, Internal::make_zero(type))));
    }
    for (const Expr &part : loaded) program.set(total, total + cast<double>(part));
  });

  const ThreadProgram::Array slices = program.shared("slices", Float(64), kTotalsSlices * kWarp);
  program.set(slices(slice * kWarp + lane), total);
  program.run(ptx::barrier());
  program.when(slice == 0 && column < width, [&] {
    for (int i = 1; i < kTotalsSlices; i++) program.set(total, total + slices(i * kWarp + lane));
    const Expr rounded = program.let("rounded", cast(type, total));
    store_total(program, TensorArgument(NORMKILN_CUDA_ARGUMENT(UInt(32), first_summed) + gradient), column, rounded);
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
    const std::unique_ptr<CudaRows> rows = general ? general_rows(spec) : resident_rows(spec);
    const Internal::Stmt thread = rows->thread([&] { run_formulas(*rows, get_host_target()); });
    const CudaLaunch launch = launch_of(spec);
    const size_t up_to_dimensions = offsetof(CudaArguments, tensors) + (rows->tensors().size() * sizeof(CudaTensor));
    const PtxEntry entry =
        general ? PtxEntry{symbol, sizeof(CudaArguments), kMostThreadsPerRow, 1}
                : PtxEntry{symbol, up_to_dimensions, launch.row_threads * launch.rows, launch.blocks_at_once};
    write_outputs(thread, entry, stem, listings);
  });
}

void compile_cuda_totals(normkiln_dtype sums, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings) {
  with_standard_errors([&] {
    write_outputs(totals_thread(storage_type_of(sums)), {symbol, sizeof(CudaArguments), kWarp * kTotalsSlices, 2}, stem,
                  listings);
  });
}

}  // namespace normkiln::compiler

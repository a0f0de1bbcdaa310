#include "generators/cuda/cuda_kernel.h"

#include "generators/algorithm/conversions.h"
#include "generators/algorithm/formulas.h"
#include "generators/cuda/cuda_rows.h"
#include "generators/cuda/ptx_stage.h"
#include "generators/ir/files.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

constexpr int kLoadsAtOnce = 4;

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

// A vector of a thread's columns in one part. Unless rows are whole vectors, it comes a column at a time.
Values load_part(ThreadProgram &program, const Expr &when, const Expr &address, const Expr &columns_left, Type type) {
  const int lanes = kVectorBytes / type.bytes();
  const Expr are_whole = NORMKILN_CUDA_ARGUMENT(UInt(32), has_whole_vectors) != 0;
  const Expr vector =
      program.let("part", ptx::load(when && are_whole, address, Internal::make_zero(type.with_lanes(lanes))));
  Values values;
  for (int i = 0; i < lanes; i++) {
    values.push_back(program.variable("part", Internal::make_zero(type)));
    program.set(values[i], Internal::Shuffle::make_extract_element(vector, i));
  }
  program.when(!are_whole, [&] {
    for (int i = 0; i < lanes; i++)
      program.set(values[i], ptx::load(when && i < columns_left, address + i * type.bytes(), values[i]));
  });
  return values;
}

// A block takes a few vectors of columns of one row of one target. Each slice of its threads adds every
// kTotalsSlices'th part, and then the slices are added, all in f64 and in rising order.
Internal::Stmt totals_thread(Type type) {
  ThreadProgram program;
  program.run(ptx::wait_for_earlier(/*releases_later=*/false));
  const int lanes = kVectorBytes / type.bytes(), in_block = kTotalsLanes * lanes;
  const Expr lane = ptx::special("tid.x"), slice = ptx::special("tid.y"), target = ptx::special("ctaid.y");
  const Expr width = NORMKILN_CUDA_ARGUMENT(UInt(32), width), parts = NORMKILN_CUDA_ARGUMENT(UInt(64), parts);
  const Expr first = ptx::special("ctaid.x") * in_block, column = program.let("column", first + lane * lanes);
  const Expr row = NORMKILN_CUDA_ARGUMENT(UInt(64), first_group) + ptx::special("ctaid.z");
  const TensorArgument sums(Expr(0U));
  const Expr start =
      program.let("start", sums.row_anywhere(program, row) + (cast<uint64_t>(target) * width + column) * type.bytes());
  Values totals;
  for (int i = 0; i < lanes; i++) totals.push_back(program.variable("total", Expr(0.0)));
  // Parts that are not evenly spaced take a division each, and with it many registers.
  const auto add_parts = [&](int at_once, const std::function<Expr(const Expr &)> &offset_of) {
    const int per_turn = kTotalsSlices * at_once;
    program.loop("turn", (parts + (per_turn - 1)) / per_turn, [&](const Expr &turn) {
      Values loaded;
      for (int i = 0; i < at_once; i++) {
        const Expr own = cast<uint64_t>(turn) * per_turn + (i * kTotalsSlices + slice);
        const Expr address = start + offset_of(own);
        std::ranges::copy(load_part(program, own < parts && column < width, address, width - column, type),
                          std::back_inserter(loaded));
      }
      for (size_t i = 0; i < loaded.size(); i++)
        program.set(totals[i % lanes], totals[i % lanes] + cast<double>(loaded[i]));
    });
  };
  program.when(
      sums.has_even_columns(),
      [&] { add_parts(kLoadsAtOnce, [&](const Expr &part) { return part * sums.column_stride(); }); },
      [&] { add_parts(1, [&](const Expr &part) { return sums.column_offsets(program, {part})[0]; }); });

  const ThreadProgram::Array slices = program.shared("slices", Float(64), kTotalsSlices * in_block);
  for (int i = 0; i < lanes; i++) program.set(slices(slice * in_block + lane * lanes + i), totals[i]);
  program.run(ptx::barrier());
  const Expr own = program.let("own", slice * kTotalsLanes + lane);
  program.when(own < in_block && first + own < width, [&] {
    program.set(totals[0], Expr(0.0));
    program.loop("slice", kTotalsSlices,
                 [&](const Expr &i) { program.set(totals[0], totals[0] + slices(i * in_block + own)); });
    store_total(program, TensorArgument(target + 1), row, first + own, totals[0], type);
  });
  return program.finish();
}

// `thread_for` gives nothing if that of the GPU before will do.
void write_outputs(const std::function<Internal::Stmt(Target)> &thread_for, const PtxEntry &entry, GpuSet gpus,
                   const std::string &stem, bool listings) {
  std::string text;
  for (const Target gpu : kGpus) {
    if (!has_gpu(gpus, gpu)) continue;
    if (const Internal::Stmt thread = thread_for(gpu); thread.defined()) {
      if (listings) write_file(stem + ".stmt", (std::ostringstream() << thread).str());
      text = write_ptx(thread, entry, ptx_path(stem, gpu));
    }
    write_file(ptx_path(stem, gpu), ptx_for(gpu, text));
  }
}

}  // namespace

void compile_cuda_kernel(const KernelSpec &spec, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings) {
  with_standard_errors([&] {
    const bool general = spec.conditions.access == Access::kGeneral;
    const bool resident = holds_a_row(spec.conditions, spec.cuda.threads_per_row);
    const CudaLaunch launch = launch_of(spec);
    const size_t up_to_dimensions =
        offsetof(CudaArguments, tensors) + (signature_of(spec.conditions).tensors.size() * sizeof(CudaTensor));
    PtxEntry entry = general
                         ? PtxEntry{symbol, sizeof(CudaArguments), kMostThreadsPerRow, 1}
                         : PtxEntry{symbol, up_to_dimensions, launch.row_threads * launch.rows, launch.blocks_at_once};
    bool is_open = true;  // the thread may differ on a later GPU
    const auto thread_for = [&](Target gpu) {
      if (!is_open) return Internal::Stmt();
      KernelSpec own = spec;
      own.conditions.gpus = gpus_of(gpu);
      const std::unique_ptr<CudaRows> rows = (general ? general_rows : resident ? resident_rows : tiled_rows)(own);
      Internal::Stmt thread = rows->thread([&] { run_formulas(*rows, Halide::Target("x86-64-linux")); });
      entry.routines = rows->routines;
      is_open = rows->depends_on_gpu();
      return thread;
    };
    write_outputs(thread_for, entry, spec.conditions.gpus, stem, listings);
  });
}

void compile_cuda_totals(normkiln_dtype sums, const std::string &symbol, const std::filesystem::path &stem,
                         bool listings) {
  with_standard_errors([&] {
    bool is_first = true;
    write_outputs(
        [&](Target) {
          return std::exchange(is_first, false) ? totals_thread(storage_type_of(sums)) : Internal::Stmt();
        },
        {symbol, sizeof(CudaArguments), kTotalsLanes * kTotalsSlices, kTotalsAtOnce}, kAllGpus, stem, listings);
  });
}

}  // namespace normkiln::compiler

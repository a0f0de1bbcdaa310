// CUDA kernels for any width, layout and shape of block. A thread sweeps over its columns a batch at a time, so that
// several loads are under way at once.
#include "generators/cuda/cuda_rows.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_zero;

namespace {

class GeneralRows : public CudaRows {
 public:
  GeneralRows(const KernelSpec &spec, const Expr &row_threads, const Expr &block_rows)
      : CudaRows(spec, row_threads, block_rows),
        turn_of_{row_threads, thread_},
        batch_(neighbours_.any()    ? adjacent_
               : has_long_formula() ? 1
               : conditions_.dtype == NORMKILN_F64 || conditions_.pass == Pass::kBackward ||
                       (!is_norm(signature().op) && signature().inputs.size() > 3)
                   ? 4
                   : 8),
        shift_(neighbours_.any() ? cast<uint32_t>(std::countr_zero<unsigned>(adjacent_))
                                 : NORMKILN_CUDA_ARGUMENT(UInt(32), access_shift)) {}

 protected:
  struct Batch {
    Values columns;
    Values inside;  // whether there is such a column, in a row that exists
  };

  // Where no gradient arrives, all are zero.
  Expr as_output(const Expr &value) const override {
    if (is_norm(signature().op) || signature().gradients.empty()) return value;
    Expr any = Internal::const_false();
    for (const int i : signature().gradients) any = any || is_given(tensors()[i]);
    return select(any, value, make_zero(value.type()));
  }

  Expr batches() const {
    const Expr per_chunk = turn_of_.threads << shift_;
    return ((((width_ + per_chunk - 1) / per_chunk) << shift_) + (batch_ - 1)) / batch_;
  }

  Batch batch_at(const Expr &index) {
    Batch batch;
    for (int i = 0; i < batch_; i++) {
      const Expr own = index * batch_ + i, chunk = own >> shift_;
      const Expr position = program_.let(
          "position", ((chunk * turn_of_.threads + turn_of_.thread) << shift_) + (own - (chunk << shift_)));
      batch.columns.push_back(column_at(position));
      batch.inside.push_back(row_exists_ && is_in_row(position));
    }
    return batch;
  }

  // A batch lies in one group.
  Batch group_at(const Batch &batch) const { return {{group_of(batch.columns[0])}, {batch.inside[0]}}; }

  Expr row_address(const Tensor &tensor) override {
    return TensorArgument(tensor).row_anywhere(program_, tensor.kind == Kind::kColumn ? group_ : group_start_ + row_);
  }
  void open(const Tensor &tensor) override { rows_of_[&tensor] = row_address(tensor); }

  Values read_element(const Tensor &input, const Batch &batch) {
    const Values offsets = TensorArgument(input).column_offsets(program_, batch.columns);
    Values values;
    for (size_t i = 0; i < offsets.size(); i++) {
      const Expr bits = ptx::load(is_given(input) && batch.inside[i], rows_of_[&input] + offsets[i],
                                  bits_if_absent(input, input.stored_as));
      values.push_back(widened(program_.let(input.buffer, bits), input.stored_as));
    }
    return values;
  }

  Values read_column(const Tensor &input, const Batch &batch) {
    const TensorArgument tensor(input);
    const Values offsets = tensor.column_offsets(program_, batch.columns);
    const Expr row = input.broadcasts ? rows_of_[&input] : tensor.data();
    const auto read = [&](normkiln_dtype dtype, int i, const Expr &otherwise) {
      return program_.let(input.buffer,
                          ptx::load(tensor.has_dtype(dtype) && batch.inside[i], row + offsets[i], otherwise));
    };
    const normkiln_dtype dtype = conditions_.dtype;
    Values values;
    for (int i = 0; i < batch_; i++) values.push_back(widened(read(dtype, i, bits_if_absent(input, dtype)), dtype));
    for (int i = 0; i < batch_ && size_of(dtype) == 2; i++)
      values[i] = or_default(input, dtype, read(NORMKILN_F32, i, values[i]));
    return values;
  }

  // Nothing is kept from one sweep to the next, so each computes it again.
  Values compute(const Rounded &element, const Batch &batch, Columns &columns) {
    const Values values = zeroed(element.name, batch_);
    if (element.otherwise != nullptr) {
      const std::string &name = element.otherwise->buffer;
      if (!columns.contains(name)) columns[name] = read_element(*element.otherwise, batch);
      for (int i = 0; i < batch_; i++) program_.set(values[i], columns[name][i]);
    }
    program_.when(element.is_computed, [&] {
      const Columns operands = read_batch(batch, {element.value}, columns);
      for (int i = 0; i < batch_; i++)
        program_.set(values[i],
                     widened(ptx::narrow(at(element.value, operands, i), conditions_.dtype), conditions_.dtype));
    });
    return program_.let(element.name, values);
  }

  // Adds what `users` need to the columns that have been read.
  Columns read_batch(const Batch &batch, const Values &users, Columns columns = {}) {
    for (const Rounded &element : rounded_) {
      if (uses(users, element.name) && !columns.contains(element.name))
        columns[element.name] = compute(element, batch, columns);
    }
    for (const Tensor *input : inputs_) {
      if (!uses(users, input->buffer) || columns.contains(input->buffer)) continue;
      columns[input->buffer] = input->kind == Kind::kElement ? read_element(*input, batch)
                               : input->kind == Kind::kGroup ? Values(batch_, read_element(*input, group_at(batch))[0])
                                                             : read_column(*input, batch);
    }
    gather_neighbours(users, columns);
    return columns;
  }

  void write_element(const Tensor &output, const Values &values, Batch batch) {
    if (output.kind == Kind::kGroup)
      batch = {group_at(batch).columns, {batch.inside[0] && starts_group(batch.columns[0])}};
    const Values offsets = TensorArgument(output).column_offsets(program_, batch.columns);
    for (size_t i = 0; i < offsets.size(); i++)
      program_.run(ptx::store(batch.inside[i], rows_of_[&output] + offsets[i], narrowed(values[i], output.stored_as)));
  }

  // A run is what the leader sums by itself: a vector, or else all of a segment.
  Values sum_own_columns(const std::vector<Term> &terms) override {
    const Expr count = program_.let("batches", batches());
    const Expr run =
        program_.let("run", select(shift_ == 0, Expr(uint32_t{kMostColumnsPerThread}), Expr(1U) << shift_));
    const Values of_run = zeroed("run", terms.size());
    for (size_t i = 0; i < terms.size(); i++) program_.set(of_run[i], terms[i].empty_sum());
    return sum_in_segments(terms, count, batch_, [&](const Expr &index, const Values &sums) {
      const Batch batch = batch_at(index);
      const Columns columns = read_batch(batch, parts_of(terms));
      for (int i = 0; i < batch_; i++) {
        const Expr is_last = i + 1 == batch_ ? index + 1 == count : Internal::const_false();
        const Expr ends = program_.let("ends", ((index * batch_ + (i + 1)) & (run - 1)) == 0 || is_last);
        for (size_t term = 0; term < terms.size(); term++) {
          const Expr own = program_.let(
              "sum", select(batch.inside[i], at(terms[term].added_to(of_run[term]), columns, i), of_run[term]));
          program_.set(sums[term], select(ends, terms[term].joined(sums[term], own), sums[term]));
          program_.set(of_run[term], select(ends, terms[term].empty_sum(), own));
        }
      }
    });
  }

  // Each row of a block has its own part of the partial sums, and adds to it in place.
  virtual void add_to_partial_sums(size_t sum, const Batch &batch, const Columns &columns) {
    const Expr wanted = NORMKILN_CUDA_ARGUMENT(UInt(64), sums) != 0;
    const Expr start = partial_sums(block_ * cast<uint64_t>(block_rows_) + cast<uint64_t>(row_in_block_), sum);
    const auto address = [&](int i) {
      const int known = neighbours_.any() ? i : 0;  // their columns are adjacent, and one address saves registers
      const int bytes = compute_type().bytes();
      return start + cast<uint64_t>(batch.columns[i - known]) * bytes + known * bytes;
    };
    Values old;
    for (int i = 0; i < batch_; i++) {
      const Expr is_written = wanted && batch.inside[i] && turn_ != 0;
      old.push_back(program_.let("old", ptx::load(is_written, address(i), make_zero(compute_type()))));
    }
    for (int i = 0; i < batch_; i++) {
      program_.run(
          ptx::store(wanted && batch.inside[i], address(i), at(column_sums_[sum].value.added_to(old[i]), columns, i)));
    }
  }

  void write_own_columns() override {
    for (const auto &output : outputs_) open(*output.tensor);
    program_.loop("batch", batches(), [&](const Expr &index) {
      const Batch batch = batch_at(index);
      const Columns columns = read_batch(batch, parts_of_outputs());
      for (size_t sum = 0; sum < column_sums_.size(); sum++) add_to_partial_sums(sum, batch, columns);
      for (const auto &output : outputs_) {
        // Outside their branches, the outputs share one call of a routine.
        Values values(batch_);
        for (int i = 0; i < batch_; i++) values[i] = at(output.value, columns, i);
        if (has_long_formula()) values = program_.let("value", values);
        program_.when(TensorArgument(*output.tensor).is_present(),
                      [&] { write_element(*output.tensor, values, batch); });
      }
    });
  }

  struct {
    Expr threads, thread;
  } turn_of_;  // whose columns a sweep visits, among how many
  int batch_;
  Expr shift_;
  std::map<const Tensor *, Expr> rows_of_;
};

// For channels-first data. A warp takes the same column of 32 rows, and the warps of a block are slices of those rows.
class SlicedRows : public GeneralRows {
 public:
  explicit SlicedRows(const KernelSpec &spec)
      : GeneralRows(spec, ptx::special("ntid.y"), Expr(uint32_t{kWarp})),
        slice_sums_(program_.shared("slice_sums", compute_type(), 2 * kMostTerms * kMostPixelSlices * kWarp)) {}

 private:
  // The slices act the parts of the threads of a dense kernel, a warp at a time, so the sums have that kernel's bits.
  Values sum_row(const std::vector<Term> &terms) override {
    const Expr threads = NORMKILN_CUDA_ARGUMENT(UInt(32), row_threads);
    const Values of_warp = emptied(terms);  // each slice keeps that of one
    program_.loop("warp", (threads + (kWarp - 1)) / kWarp, [&](const Expr &warp) {
      const Values pair = emptied(terms);
      program_.loop("half", select(threads < kWarp, 1, 2), [&](const Expr &half) {
        const auto own = std::exchange(turn_of_, {threads, warp * kWarp + half * kMostPixelSlices + thread_});
        const Values sums = sum_own_columns(terms);
        for (size_t i = 0; i < terms.size(); i++) program_.set(pair[i], terms[i].joined(pair[i], sums[i]));
        turn_of_ = own;
      });
      const Values sums = add_slices(terms, pair);
      for (size_t i = 0; i < terms.size(); i++) program_.set(of_warp[i], select(thread_ == warp, sums[i], of_warp[i]));
    });
    return add_slices(terms, of_warp);
  }

  // Variables that change no sum.
  Values emptied(const std::vector<Term> &terms) {
    Values variables = zeroed("sum", terms.size());
    for (size_t i = 0; i < terms.size(); i++) program_.set(variables[i], terms[i].unfused().empty_sum());
    return variables;
  }

  Values add_slices(const std::vector<Term> &terms, const Values &own) {
    Values totals;
    const Expr first = program_.let("first", shared_half_ * (kMostTerms * kMostPixelSlices * kWarp) + row_in_block_);
    const auto place = [&](size_t term, const Expr &slice) {
      return slice_sums_(first + (slice + static_cast<int>(term * kMostPixelSlices)) * kWarp);
    };
    for (size_t i = 0; i < own.size(); i++) program_.set(place(i, thread_), own[i]);
    program_.run(ptx::barrier());
    program_.set(shared_half_, shared_half_ ^ 1);
    for (size_t i = 0; i < own.size(); i++) {
      const Values slices = emptied(std::vector(kMostPixelSlices, terms[i]));
      program_.set(slices[0], place(i, Expr(0U)));
      for (uint32_t half = 1; half < kMostPixelSlices; half *= 2) {
        program_.when(Expr(half) < row_threads_, [&] {
          for (uint32_t slice = half; slice < 2 * half; slice++) program_.set(slices[slice], place(i, Expr(slice)));
        });
      }
      for (int half = kMostPixelSlices / 2; half > 0; half /= 2) {
        for (int slice = 0; slice < half; slice++)
          program_.set(slices[slice], terms[i].joined(slices[slice], slices[slice + half]));
      }
      totals.push_back(program_.let("total", slices[0]));
    }
    return totals;
  }

  // A block has one part of the partial sums. Each warp adds up its rows, and its first thread adds that in.
  void add_to_partial_sums(size_t sum, const Batch &batch, const Columns &columns) override {
    const Expr zero = make_zero(compute_type()), start = partial_sums(block_, sum);
    program_.when(NORMKILN_CUDA_ARGUMENT(UInt(64), sums) != 0, [&] {
      const auto address = [&](int i) { return start + cast<uint64_t>(batch.columns[i]) * compute_type().bytes(); };
      const auto writes = [&](int i) { return row_in_block_ == 0 && batch.inside[i]; };
      Values old;
      for (int i = 0; i < batch_; i++)
        old.push_back(program_.let("old", ptx::load(writes(i) && turn_ != 0, address(i), zero)));
      for (int i = 0; i < batch_; i++) {
        Expr total =
            program_.let("total", select(row_exists_, at(column_sums_[sum].value.added_to(zero), columns, i), zero));
        for (int mask = kWarp / 2; mask > 0; mask /= 2)
          total = program_.let("total", total + ptx::exchange(total, mask));
        program_.run(ptx::store(writes(i), address(i), old[i] + total));
      }
    });
  }

  ThreadProgram::Array slice_sums_;
};

}  // namespace

std::unique_ptr<CudaRows> general_rows(const KernelSpec &spec) {
  if (spec.conditions.form.channels_first != 0) return std::make_unique<SlicedRows>(spec);
  return std::make_unique<GeneralRows>(spec, ptx::special("ntid.x"), ptx::special("ntid.y"));
}

}  // namespace normkiln::compiler

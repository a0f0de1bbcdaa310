// CUDA kernels that read a row once, into registers.
#include "generators/cuda/cuda_chunks.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

// The rows of a block add up their sums in shared memory, this many columns of each thread at a time.
constexpr int kColumnsPerRound = 8;

// What a thread needs beside its rows and its sums over them: addresses, statistics, and a chunk in the making.
constexpr int kWorkingRegisters = 44, kWorkingRegistersOfOpFile = 68;

class ResidentRows : public ChunkedRows {
 public:
  explicit ResidentRows(const KernelSpec &spec)
      : ChunkedRows(spec, spec.conditions.columns_per_thread != 0),
        fetches_next_rows_(spec.cuda.prefetch),
        shared_totals_(shared_sums_per_thread(spec)) {
    const int registers = std::min(65536 / (launch_.row_threads * launch_.rows * launch_.blocks_at_once), 255);
    const int working = is_norm(conditions_.form.op) ? kWorkingRegisters : kWorkingRegistersOfOpFile;
    loads_ahead_ = is_follower(conditions_) || registers_of_rows(spec) - shared_totals_ + working <= registers;
    if (is_follower(conditions_))
      vector_sums_ =
          program_.shared("vector_sums", Float(32), kMostTerms * launch_.rows * launch_.row_threads * chunks_);
  }

 private:
  // ---- Inputs ----

  void before_row() override {
    ChunkedRows::before_row();
    if (is_follower(conditions_)) hold_columns();
  }

  void open(const Rounded &element) override {
    hold(element);
    fetched_.insert(element.operands.begin(), element.operands.end());
  }

  // Whatever the row will need is asked for before its first sum. What the registers cannot hold waits in L2.
  void start_row() {
    for (const Tensor *input : inputs_) {
      if (input->kind != Kind::kElement || fetched_.contains(input) || held_.contains(input->buffer)) continue;
      if (loads_ahead_ && !input->is_extra) {
        hold(*input);
      } else if (!fetches_next_rows_) {
        when_given(*input, [&] { prefetch(row_exists_, *input, row_address(*input)); });
      }
    }
    if (fetches_next_rows_) prefetch_next_rows();
    if (conditions_.pass == Pass::kForward && !is_follower(conditions_)) prefetch_columns();
  }

  void when_given(const Tensor &tensor, const std::function<void()> &body) {
    program_.when(is_given(tensor), [&] {
      if (tensor.is_extra) mark_as_extra();
      body();
    });
  }

  void prefetch_next_rows() {
    const Expr next = program_.let("next", row_ + blocks_ * block_rows_);
    const auto fetch = [&](TensorSet set) {
      Tensors inputs;
      for (const int i : set) inputs.push_back(&tensors()[i]);
      const Values rows = row_addresses(inputs, next);
      for (size_t i = 0; i < inputs.size(); i++) {
        inputs[i]->kind != Kind::kElement ? program_.run(ptx::prefetch(is_given(*inputs[i]), rows[i]))
                                          : prefetch(is_given(*inputs[i]), *inputs[i], rows[i]);
      }
    };
    const TensorSet read = (signature().inputs - signature().columns) & signature().used_in[dtype() - 1];
    program_.when(next < rows_, [&] {
      fetch(read - signature().extras);
      for (const int i : read &signature().extras) when_given(tensors()[i], [&] { fetch({uint32_t{1} << i}); });
    });
  }

  // A call of few rows would otherwise wait for memory twice: for the row, and after the sums for the columns.
  void prefetch_columns() {
    program_.when(block_ == 0 && group_ == 0, [&] {
      mark_as_rare();
      for (const Tensor *input : inputs_) {
        if (input->kind != Kind::kColumn) continue;
        const TensorArgument tensor(*input);
        const Expr bytes = width_ * select(tensor.has_dtype(NORMKILN_F32), Expr(4U), size_of(dtype()));
        program_.loop("sector", (bytes - 1) / (row_threads_ * 32) + 1, [&](const Expr &turn) {
          const Expr offset = (turn * row_threads_ + thread_) * 32;
          program_.run(ptx::prefetch(tensor.is_present() && offset < bytes, ptx::element_at(tensor.data(), offset, 1)));
        });
      }
    });
  }

  // ---- Sweeps ----

  Values sum_own_columns(const std::vector<Term> &terms) override {
    for (const Tensor *input : used(parts_of(terms), Kind::kElement)) hold(*input);
    if (!std::exchange(has_started_, true)) start_row();
    write_held_outputs();
    Values sums = zeroed("sum", terms.size());
    is_follower(conditions_) ? add_terms_as_leader(terms, sums) : add_terms(terms, sums);
    return sums;
  }

  // Gives a thread the sums that the leader's would have. If those are fewer than a warp, all threads repeat them.
  void add_terms_as_leader(const std::vector<Term> &terms, const Values &sums) {
    const Expr first = program_.let("first", row_in_block_ * row_threads_ * chunks_);
    const auto place = [&](size_t term, const Expr &vector) {
      return vector_sums_(first + vector + static_cast<int>(term) * launch_.rows * launch_.row_threads * chunks_);
    };
    if (std::exchange(has_summed_, true)) program_.run(ptx::barrier());
    sum_each_vector(terms, [&](int chunk, const Values &own) {
      for (size_t i = 0; i < terms.size(); i++) program_.set(place(i, thread_ + row_threads_ * chunk), own[i]);
    });
    program_.run(ptx::barrier());
    const Expr own = program_.let("own", select(summing_threads_ > kWarp, thread_, thread_ & (summing_threads_ - 1)));
    const Expr vectors = width_ / per_access_;
    const Expr turns = select(own < min(summing_threads_, vectors), (vectors - 1 - own) / summing_threads_ + 1, 0);
    program_.loop("turn", turns, [&](const Expr &turn) {
      for (size_t i = 0; i < terms.size(); i++)
        program_.set(sums[i], terms[i].joined(sums[i], place(i, own + turn * summing_threads_)));
    });
  }

  // An output that is held needs no sweep, and can go first unless it might lie on an input that the sweep reads.
  void write_held_outputs() {
    for (const Tensor *input : used(parts_of_outputs(), Kind::kElement)) {
      if (!held_.contains(input->buffer)) return;
    }
    std::erase_if(outputs_, [&](const Output<Expr> &output) {
      const auto *name = output.value.as<Internal::Variable>();
      if (name == nullptr || !held_.contains(name->name) || held_[name->name].dtype != output.tensor->stored_as)
        return false;
      when_given(*output.tensor, [&] {
        const Expr row = row_address(*output.tensor);
        const Held &held = held_[name->name];
        for (int chunk = 0; chunk < chunks_; chunk++)
          store_chunk(row_exists_, row, chunk, held.dtype, held.chunks[chunk]);
      });
      return true;
    });
  }

  void write_own_columns() override {
    if (!std::exchange(has_started_, true)) start_row();
    while (totals_.size() < column_sums_.size() * chunks_ * per_access_)
      totals_.push_back(program_.variable("total", 0.0F));
    write_held_outputs();
    write_chunks([&](int chunk, const Columns &columns) {
      for (size_t i = 0; i < column_sums_.size(); i++) {
        const Values places = totals_of(i, chunk), old = program_.let("total", places);
        for (int lane = 0; lane < per_access_; lane++) {
          program_.set(places[lane], at(column_sums_[i].value.added_to(old[lane]), columns, lane));
        }
      }
    });
  }

  // ---- Sums over the rows ----

  Values totals_of(size_t sum, int chunk) const {
    const auto first = totals_.begin() + (((static_cast<int>(sum) * chunks_) + chunk) * per_access_);
    return {first, first + per_access_};
  }

  // In shared memory, neighbouring threads have neighbouring words, or vectors of them.
  void before_rows() override {
    ChunkedRows::before_rows();
    if (shared_totals_ == 0) return;
    const ThreadProgram::Array shared = program_.shared("totals", Float(32), 0);
    for (int i = 0; i < shared_totals_; i++) {
      const int lane = i % floats_per_access_;
      const Expr place = shared(thread_ * floats_per_access_ + ((i - lane) * launch_.row_threads + lane));
      totals_.push_back(place);
      program_.set(place, 0.0F);
    }
  }

  void after_rows() override {
    if (column_sums_.empty()) return;
    ThreadProgram::Array shared;
    const int per_round = std::min(kColumnsPerRound / per_access_, chunks_);
    if (!ptx::is_surely(block_rows_ == 1))
      shared = program_.shared("block_sums", Float(32), launch_.rows * launch_.row_threads * per_round * per_access_);
    program_.when(NORMKILN_CUDA_ARGUMENT(UInt(64), sums) != 0, [&] {
      for (size_t sum = 0; sum < column_sums_.size(); sum++) {
        const Expr part = program_.let("part", partial_sums(block_, sum));
        for (int chunk = 0; chunk < chunks_; chunk += shared ? per_round : 1) {
          shared ? add_rows_of_block(sum, part, chunk, std::min(per_round, chunks_ - chunk), shared)
                 : store_chunk(Internal::const_true(), part, chunk, NORMKILN_F32,
                               program_.let("total", totals_of(sum, chunk)));
        }
      }
    });
  }

  void add_rows_of_block(size_t sum, const Expr &part, int first_chunk, int chunks,
                         const ThreadProgram::Array &shared) {
    const Expr per_chunk = row_threads_ * per_access_, span = per_chunk * chunks, threads = row_threads_ * block_rows_;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const Values totals = totals_of(sum, first_chunk + chunk);
      for (int i = 0; i < per_access_; i++)
        program_.set(shared(row_in_block_ * span + position_of(chunk) + i), totals[i]);
    }
    program_.run(ptx::barrier());
    program_.loop("turn", (block_rows_ + (chunks * per_access_ - 1)) / block_rows_, [&](const Expr &turn) {
      const Expr own = program_.let("own", turn * threads + row_in_block_ * row_threads_ + thread_);
      const Expr position = own + per_chunk * first_chunk;
      program_.when(own < span && position < width_, [&] {
        const Expr total = zeroed("total", 1)[0];
        program_.loop("row", block_rows_,
                      [&](const Expr &row) { program_.set(total, total + shared(own + row * span)); });
        program_.run(ptx::store(Internal::const_true(), ptx::element_at(part, column_at(position), 4), total));
      });
    });
    program_.run(ptx::barrier());
  }

  bool fetches_next_rows_;
  int shared_totals_;
  bool has_started_ = false, has_summed_ = false;
  ThreadProgram::Array vector_sums_;  // of a follower
  std::set<const Tensor *> fetched_;  // the operands of rounded sums
  Values totals_;                     // for each of column_sums_, the place of each of the thread's columns
};

}  // namespace

std::unique_ptr<CudaRows> resident_rows(const KernelSpec &spec) { return std::make_unique<ResidentRows>(spec); }

}  // namespace normkiln::compiler

// CUDA kernels that read a row once, into registers. A thread's part of a row is a few chunks, of one access each.
#include "generators/algorithm/conversions.h"
#include "generators/cuda/cuda_rows.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_zero;
using Internal::Shuffle;

namespace {

constexpr int kWordsPerVector = kVectorBytes / 4;

// The rows of a block add up their sums in shared memory, this many columns of each thread at a time.
constexpr int kColumnsPerRound = 8;

// Of an input that is not held, each thread has this many words in flight at once.
constexpr int kPassingWords = 16;

Expr joined(const Values &values, size_t first, size_t count) {
  return count == 1 ? values[first] : Shuffle::make_concat({values.begin() + first, values.begin() + first + count});
}

Values lanes_of(const Expr &vector) {
  if (vector.type().is_scalar()) return {vector};
  Values lanes;
  for (int i = 0; i < vector.type().lanes(); i++) lanes.push_back(Shuffle::make_extract_element(vector, i));
  return lanes;
}

class ResidentRows : public CudaRows {
 public:
  explicit ResidentRows(const KernelSpec &spec)
      : CudaRows(spec, cast<uint32_t>(launch_of(spec).row_threads), cast<uint32_t>(launch_of(spec).rows)),
        launch_(launch_of(spec)),
        fetches_next_rows_(spec.cuda.prefetch),
        per_access_(columns_per_access(conditions_)),
        floats_per_access_(std::min(per_access_, kWordsPerVector)),
        per_chunk_(per_access_ * launch_.row_threads),
        chunks_(columns_per_thread(spec) / per_access_),
        shared_totals_(shared_sums_per_thread(spec)) {}

 private:
  // ---- Chunks ----

  Expr column_of(int chunk) const { return thread_ * per_access_ + chunk * per_chunk_; }
  Expr is_inside(int chunk) const {
    return (chunk + 1) * per_chunk_ <= conditions_.width.min ? Internal::const_true() : column_of(chunk) < width_;
  }
  Expr address_of(const Expr &row, int chunk, int element_size) const {
    return row + cast<uint64_t>(thread_ * per_access_ * element_size) + chunk * per_chunk_ * element_size;
  }

  // A chunk is held as it is stored: in words of 32 bits or, if an access is scalar, in the one value's bits.
  struct Held {
    normkiln_dtype dtype;
    std::vector<Values> chunks;
  };

  Values filled_with(const Expr &bits) const {
    if (per_access_ == 1) return {bits};
    const uint32_t repeated = UINT32_MAX / static_cast<uint32_t>((uint64_t{1} << bits.type().bits()) - 1);
    return Values(per_access_ * bits.type().bytes() / 4, cast<uint32_t>(bits) * Expr(repeated));
  }

  Values unpacked(const Values &words, normkiln_dtype dtype) const {
    const int bits = 8 * size_of(dtype);
    Values values;
    for (const Expr &word : words) {
      for (int shift = 0; shift < word.type().bits(); shift += bits)
        values.push_back(widened(cast(UInt(bits), shift == 0 ? word : word >> shift), dtype));
    }
    return values;
  }

  Values packed(const Expr &value, normkiln_dtype dtype, const Columns &columns) {
    Values values, words;
    for (int lane = 0; lane < per_access_; lane++) values.push_back(program_.let("value", at(value, columns, lane)));
    const int in_word = std::min(4 / size_of(dtype), per_access_);
    for (int i = 0; i < per_access_; i += in_word) {
      Expr word = in_word == 2 ? ptx::narrow(values[i], values[i + 1], dtype) : bits_of(ptx::narrow(values[i], dtype));
      for (int byte = 1; byte < in_word && in_word == 4; byte++)
        word = word | cast<uint32_t>(ptx::narrow(values[i + byte], dtype)) << (8 * byte);
      words.push_back(program_.let("word", word));
    }
    return words;
  }

  // A chunk of a wider dtype than the op's takes two accesses.
  Values load_chunk(const Expr &when, const Expr &row, int chunk, normkiln_dtype dtype, const Values &otherwise,
                    ptx::Use use) {
    Values words;
    for (size_t i = 0; i < otherwise.size(); i += kWordsPerVector) {
      const Expr address = address_of(row, chunk, size_of(dtype)) + static_cast<int>(4 * i);
      const Expr loaded = ptx::load(when && is_inside(chunk), address,
                                    joined(otherwise, i, std::min<size_t>(otherwise.size(), kWordsPerVector)), use);
      std::ranges::copy(lanes_of(program_.let("chunk", loaded)), std::back_inserter(words));
    }
    return words;
  }

  void store_chunk(const Expr &when, const Expr &row, int chunk, normkiln_dtype dtype, const Values &words) {
    for (size_t i = 0; i < words.size(); i += kWordsPerVector) {
      const Expr address = address_of(row, chunk, size_of(dtype)) + static_cast<int>(4 * i);
      program_.run(ptx::store(when && is_inside(chunk), address,
                              joined(words, i, std::min<size_t>(words.size(), kWordsPerVector))));
    }
  }

  // ---- Inputs ----

  Expr row_address(const Tensor &tensor) override {
    const TensorArgument argument(tensor);
    return program_.let(tensor.buffer + "_row", tensor.kind == Kind::kColumn
                                                    ? argument.row_of_group(group_)
                                                    : argument.row_in_runs(group_start_ + row_));
  }

  // Scalar accesses to one sector come from several instructions, so those want L1.
  Values read_chunk(const Tensor &input, const Expr &row, int chunk) {
    const Expr bits = bits_if_absent(input, input.stored_as);
    return load_chunk(knows_given_ ? row_exists_ : is_given(input) && row_exists_, row, chunk, input.stored_as,
                      filled_with(knows_given_ ? make_zero(bits.type()) : bits),
                      per_access_ == 1 ? ptx::Use::kPlain : ptx::Use::kOnce);
  }

  // What a sum reads stays in registers.
  void hold(const Tensor &input) {
    if (held_.contains(input.buffer)) return;
    const Expr row = row_address(input);
    Held &held = held_[input.buffer] = {input.stored_as, {}};
    for (int chunk = 0; chunk < chunks_; chunk++) held.chunks.push_back(read_chunk(input, row, chunk));
    fetched_.insert(&input);
  }

  // They would not hold the other inputs too, so those wait in L2.
  void fetch(const Tensor &input, int first_chunk = 0) {
    if (input.kind != Kind::kElement || !fetched_.insert(&input).second) return;
    program_.when(is_given(input), [&] {
      const Expr row = row_address(input);
      for (int chunk = first_chunk; chunk < chunks_; chunk++)
        program_.run(ptx::prefetch(row_exists_ && is_inside(chunk), address_of(row, chunk, size_of(input.stored_as))));
    });
  }

  // A rounded value is held in the place of its operands, which pass through a few chunks at a time.
  void open(const Rounded &element) override {
    if (element.otherwise != nullptr) hold(*element.otherwise);
    const Values zeros = filled_with(make_zero(UInt(8 * size_of(dtype()))));
    std::vector<Values> words(chunks_);
    for (int chunk = 0; chunk < chunks_; chunk++) {
      for (const Expr &word : element.otherwise != nullptr ? held_[element.otherwise->buffer].chunks[chunk] : zeros) {
        words[chunk].push_back(program_.variable("word", make_zero(word.type())));
        program_.set(words[chunk].back(), word);
      }
    }
    program_.when(element.is_computed, [&] {
      const int at_once = kPassingWords / floats_per_access_;
      knows_given_ = element.otherwise != nullptr;
      for (const Tensor *input : used({element.value}, Kind::kElement)) fetch(*input, at_once);
      sweep({element.value}, at_once, [&](int chunk, const Columns &columns) {
        const Values rounded = packed(element.value, dtype(), columns);
        for (size_t i = 0; i < rounded.size(); i++) program_.set(words[chunk][i], rounded[i]);
      });
      knows_given_ = false;
    });
    for (Values &chunk : words) chunk = program_.let(element.name, chunk);
    held_[element.name] = {dtype(), words};
  }

  void prefetch_next_rows() {
    const Expr next = program_.let("next", row_ + blocks_ * launch_.rows);
    for (const Tensor *input : inputs_) {
      if (!held_.contains(input->buffer)) continue;
      const Expr row = program_.let("next_row", TensorArgument(*input).row_in_runs(group_start_ + next));
      for (int chunk = 0; chunk < chunks_; chunk++) {
        program_.run(ptx::prefetch(is_given(*input) && next < rows_ && is_inside(chunk),
                                   address_of(row, chunk, size_of(input->stored_as))));
      }
    }
  }

  // A call of one row would otherwise wait for memory twice: for the row, and after the sums for the columns.
  void prefetch_columns() {
    program_.when(block_ == 0 && group_ == 0, [&] {
      for (const Tensor *input : inputs_) {
        const TensorArgument tensor(*input);
        const Expr size = select(tensor.has_dtype(NORMKILN_F32), Expr(4U), size_of(conditions_.dtype));
        for (int chunk = 0; chunk < chunks_ && input->kind == Kind::kColumn; chunk++) {
          program_.run(ptx::prefetch(tensor.is_present() && is_inside(chunk), tensor.data() + column_of(chunk) * size));
        }
      }
    });
  }

  Values read_column(const Tensor &input, const Expr &row, normkiln_dtype dtype, int chunk) {
    const Values if_absent = filled_with(bits_if_absent(input, dtype));
    Values values = unpacked(load_chunk(is_given(input), row, chunk, dtype, if_absent, ptx::Use::kReadOnly), dtype);
    for (Expr &value : values) value = or_default(input, dtype, value);
    return values;
  }

  // ---- Sweeps ----

  // Visits each chunk, with what `users` need. Elements that are not held are read `at_once` chunks at a time. A sweep
  // that reads columns is there once for each dtype that they may have.
  void sweep(const Values &users, int at_once, const std::function<void(int, const Columns &)> &visit) {
    const std::vector<const Tensor *> needed = used(users, Kind::kColumn);
    Values column_rows;
    for (const Tensor *input : needed) column_rows.push_back(row_address(*input));
    std::vector<std::pair<const Tensor *, Expr>> passing;
    for (const Tensor *input : used(users, Kind::kElement)) {
      if (!held_.contains(input->buffer)) passing.emplace_back(input, row_address(*input));
    }
    const auto with_columns_of = [&](normkiln_dtype dtype) {
      std::vector<Columns> chunks(chunks_);
      for (int chunk = 0; chunk < chunks_; chunk++) {
        Columns &columns = chunks[chunk];
        for (const auto &[name, held] : held_) {
          if (uses(users, name)) columns[name] = unpacked(held, chunk);
        }
        for (size_t i = 0; i < needed.size(); i++)
          columns[needed[i]->buffer] = read_column(*needed[i], column_rows[i], dtype, chunk);
        for (int ahead = chunk; chunk % at_once == 0 && ahead < std::min(chunk + at_once, chunks_); ahead++) {
          for (const auto &[input, row] : passing)
            chunks[ahead][input->buffer] = unpacked(read_chunk(*input, row, ahead), input->stored_as);
        }
        visit(chunk, columns);
      }
    };
    if (needed.empty() || conditions_.dtype == NORMKILN_F32) return with_columns_of(NORMKILN_F32);
    Expr wide = Internal::const_false();
    for (const Tensor *input : needed) wide = wide || TensorArgument(*input).has_dtype(NORMKILN_F32);
    program_.when(wide, [&] { with_columns_of(NORMKILN_F32); }, [&] { with_columns_of(conditions_.dtype); });
  }

  // Each sweep unpacks for itself. Left to share that work, the compilers keep the row in twice the registers.
  Values unpacked(const Held &held, int chunk) {
    Values words = held.chunks[chunk];
    if (sweeps_ > 0 && words[0].type().bytes() > size_of(held.dtype)) {
      for (Expr &word : words) word = program_.let("word", ptx::disguised(word));
    }
    return unpacked(words, held.dtype);
  }

  Values sum_own_columns(const std::vector<Term> &terms) override {
    for (const Tensor *input : used(parts_of(terms), Kind::kElement)) hold(*input);
    write_held_outputs();
    for (const Tensor *input : inputs_) fetch(*input);
    if (sweeps_ == 0 && fetches_next_rows_) prefetch_next_rows();
    if (sweeps_ == 0 && conditions_.pass == Pass::kForward) prefetch_columns();
    const Values sums = zeroed("sum", terms.size());
    sweep(parts_of(terms), 1, [&](int chunk, const Columns &columns) {
      for (size_t i = 0; i < terms.size(); i++) {
        Expr sum = sums[i];
        for (int lane = 0; lane < per_access_; lane++) {
          sum = program_.let("sum", at(terms[i].added_to(sum), columns, lane));
        }
        program_.set(sums[i], select(is_inside(chunk), sum, sums[i]));
      }
    });
    sweeps_++;
    return sums;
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
      program_.when(TensorArgument(*output.tensor).is_present(), [&] {
        const Expr row = row_address(*output.tensor);
        const Held &held = held_[name->name];
        for (int chunk = 0; chunk < chunks_; chunk++)
          store_chunk(row_exists_, row, chunk, held.dtype, held.chunks[chunk]);
      });
      return true;
    });
  }

  void write_own_columns() override {
    while (totals_.size() < column_sums_.size() * columns()) totals_.push_back(program_.variable("total", 0.0F));
    write_held_outputs();
    Values rows;
    for (const auto &[output, value] : outputs_) rows.push_back(row_address(*output));
    sweep(parts_of_outputs(), 1, [&](int chunk, const Columns &columns) {
      for (size_t i = 0; i < outputs_.size(); i++) {
        const Tensor &output = *outputs_[i].tensor;
        store_chunk(row_exists_ && TensorArgument(output).is_present(), rows[i], chunk, output.stored_as,
                    packed(outputs_[i].value, output.stored_as, columns));
      }
      for (size_t i = 0; i < column_sums_.size(); i++) {
        const Values places = totals_of(i, chunk), old = program_.let("total", places);
        for (int lane = 0; lane < per_access_; lane++) {
          program_.set(places[lane], at(column_sums_[i].value.added_to(old[lane]), columns, lane));
        }
      }
    });
  }

  // ---- Sums over the rows ----

  int columns() const { return chunks_ * per_access_; }
  Values totals_of(size_t sum, int chunk) const {
    const auto first = totals_.begin() + (((static_cast<int>(sum) * chunks_) + chunk) * per_access_);
    return {first, first + per_access_};
  }

  // In shared memory, neighbouring threads have neighbouring words, or vectors of them.
  void before_rows() override {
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
    if (launch_.rows > 1) {
      shared = program_.shared("block_sums", Float(32), launch_.rows * per_round * per_chunk_);
    }
    program_.when(NORMKILN_CUDA_ARGUMENT(UInt(64), sums) != 0, [&] {
      for (size_t sum = 0; sum < column_sums_.size(); sum++) {
        for (int chunk = 0; chunk < chunks_; chunk += shared ? per_round : 1) {
          shared ? add_rows_of_block(sum, chunk, std::min(per_round, chunks_ - chunk), shared)
                 : store_totals(sum, chunk);
        }
      }
    });
  }

  void store_totals(size_t sum, int chunk) {
    const Values totals = program_.let("total", totals_of(sum, chunk));
    for (int i = 0; i < per_access_; i += floats_per_access_) {
      const Expr address = address_of(partial_sums(block_, sum), chunk, 4) + 4 * i;
      program_.run(ptx::store(is_inside(chunk), address, joined(totals, i, floats_per_access_)));
    }
  }

  void add_rows_of_block(size_t sum, int first_chunk, int chunks, const ThreadProgram::Array &shared) {
    const int span = chunks * per_chunk_, threads = launch_.row_threads * launch_.rows;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const Values totals = totals_of(sum, first_chunk + chunk);
      for (int i = 0; i < per_access_; i++)
        program_.set(shared(row_in_block_ * span + column_of(chunk) + i), totals[i]);
    }
    program_.run(ptx::barrier());
    for (int start = 0; start < span; start += threads) {
      const Expr own = program_.let("own", row_in_block_ * launch_.row_threads + thread_ + start);
      const Expr column = own + first_chunk * per_chunk_;
      program_.when(own < span && column < width_, [&] {
        Expr total = shared(own);
        for (int row = 1; row < launch_.rows; row++) total = program_.let("total", total + shared(own + row * span));
        program_.run(ptx::store(Internal::const_true(), partial_sums(block_, sum) + cast<uint64_t>(column) * 4, total));
      });
    }
    program_.run(ptx::barrier());
  }

  CudaLaunch launch_;
  bool fetches_next_rows_;
  int per_access_;  // these count columns
  int floats_per_access_;
  int per_chunk_;  // of all threads of a row
  int chunks_;
  int shared_totals_;
  bool knows_given_ = false;          // that every input of this sweep is, which saves registers
  int sweeps_ = 0;                    // that have summed so far
  std::map<std::string, Held> held_;  // the elements that stay in registers
  std::set<const Tensor *> fetched_;  // the inputs that are in L2, or on their way
  Values totals_;                     // for each of column_sums_, the place of each of the thread's columns
};

}  // namespace

std::unique_ptr<CudaRows> resident_rows(const KernelSpec &spec) { return std::make_unique<ResidentRows>(spec); }

}  // namespace normkiln::compiler

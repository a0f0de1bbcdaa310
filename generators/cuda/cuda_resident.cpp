// CUDA kernels that read a row once, into registers. A thread's part of a row is a few chunks, of one access each.
#include "generators/cuda/cuda_rows.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_zero;
using Internal::Shuffle;

namespace {

constexpr int kWordsPerVector = kVectorBytes / 4;

// The rows of a block add up their sums in shared memory, this many columns of each thread at a time.
constexpr int kColumnsPerRound = 8;

// Of each thread, in flight at once.
constexpr int kAddendWords = 16;

Expr joined(const Values &values, size_t first, size_t count) {
  return Shuffle::make_concat({values.begin() + first, values.begin() + first + count});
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
      : CudaRows(spec, cast<uint32_t>(spec.cuda.threads_per_row), cast<uint32_t>(spec.cuda.rows_per_block)),
        schedule_(spec.cuda),
        per_access_(columns_per_access(conditions_)),
        floats_per_access_(std::min(per_access_, kWordsPerVector)),
        per_chunk_(per_access_ * schedule_.threads_per_row),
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
  Expr address_of(const Expr &row, int chunk) const { return address_of(row, chunk, size_of(conditions_.dtype)); }

  static bool is_pair(const Expr &word, normkiln_dtype dtype) { return word.type().bytes() > size_of(dtype); }

  Expr filled_with(const Expr &bits) const {
    if (per_access_ == 1) return bits;
    return Shuffle::make_concat(
        Values(kWordsPerVector, bits.type().bits() == 16 ? cast<uint32_t>(bits) * 0x10001 : bits));
  }

  static Values unpacked(const Expr &chunk, normkiln_dtype dtype) {
    Values values;
    for (const Expr &word : lanes_of(chunk)) {
      values.push_back(widened(cast(UInt(8 * size_of(dtype)), word), dtype));
      if (is_pair(word, dtype)) values.push_back(widened(cast<uint16_t>(word >> 16), dtype));
    }
    return values;
  }

  Expr packed(const Values &values) const {
    const bool pairs = per_access_ > kWordsPerVector;
    Values words;
    for (size_t i = 0; i < values.size(); i += pairs ? 2 : 1) {
      words.push_back(pairs ? ptx::narrow(values[i], values[i + 1], conditions_.dtype)
                            : ptx::narrow(values[i], conditions_.dtype));
    }
    return Shuffle::make_concat(words);
  }

  // ---- Inputs ----

  Expr row_address(const std::string &tensor) override {
    return program_.let(tensor + "_row", TensorArgument(tensor).row_in_runs(row_));
  }

  // Scalar accesses to one sector come from several instructions, so those want L1.
  Expr read_chunk(const Expr &row, int chunk, const Expr &wanted, const Expr &otherwise) {
    const ptx::Use use = per_access_ == 1 ? ptx::Use::kPlain : ptx::Use::kOnce;
    return program_.let("chunk", ptx::load(wanted && is_inside(chunk), address_of(row, chunk), otherwise, use));
  }

  void open_element(const std::string &tensor) override {
    const Expr row = row_address(tensor), zeros = filled_with(make_zero(UInt(storage_type().bits())));
    for (int chunk = 0; chunk < chunks_; chunk++) held_[tensor].push_back(read_chunk(row, chunk, row_exists_, zeros));
  }

  // Registers would not hold the addend beside the row. So it waits in L2, and a forward adds a few chunks at a time.
  void open_addend() override {
    const Expr is_given = TensorArgument(kAddend).is_present();
    const int at_once = summed_.empty() ? 0 : kAddendWords / floats_per_access_;
    std::vector<Values> words;
    for (int chunk = 0; chunk < chunks_ && at_once > 0; chunk++) {
      words.emplace_back();
      for (const Expr &word : lanes_of(held_[summed_][chunk])) {
        words[chunk].push_back(program_.variable("word", make_zero(word.type())));
        program_.set(words[chunk].back(), word);
      }
    }
    program_.when(is_given, [&] {
      const Expr row = row_address(kAddend);
      for (int chunk = at_once; chunk < chunks_; chunk++)
        program_.run(ptx::prefetch(row_exists_ && is_inside(chunk), address_of(row, chunk)));
      for (int first = 0; first < chunks_ && at_once > 0; first += at_once)
        add_chunks(row, first, std::min(at_once, chunks_ - first), words);
    });
    for (size_t chunk = 0; chunk < words.size(); chunk++)
      held_[summed_][chunk] = program_.let(summed_, Shuffle::make_concat(words[chunk]));
  }

  void add_chunks(const Expr &row, int first, int count, const std::vector<Values> &words) {
    const Expr zeros = filled_with(make_zero(UInt(storage_type().bits())));
    Values addends;
    for (int i = 0; i < count; i++) addends.push_back(read_chunk(row, first + i, row_exists_, zeros));
    const Expr sum_row = row_address("sum"), wanted = row_exists_ && TensorArgument("sum").is_present();
    for (int chunk = first; chunk < first + count; chunk++) {
      Values sums = unpacked(held_[summed_][chunk], conditions_.dtype);
      const Values others = unpacked(addends[chunk - first], conditions_.dtype);
      for (int lane = 0; lane < per_access_; lane++) sums[lane] += others[lane];
      const Expr bits = program_.let("sum", reinterpret(zeros.type(), packed(sums)));
      program_.run(ptx::store(wanted && is_inside(chunk), address_of(sum_row, chunk), bits));
      const Values lanes = lanes_of(bits);
      for (size_t i = 0; i < lanes.size(); i++) program_.set(words[chunk][i], lanes[i]);
    }
  }

  void prefetch_next_rows() {
    const Expr next = program_.let("next", row_ + blocks_ * schedule_.rows_per_block);
    for (const std::string &tensor : elements_) {
      const Expr row = program_.let("next_row", TensorArgument(tensor).row_in_runs(next));
      for (int chunk = 0; chunk < chunks_; chunk++) {
        program_.run(ptx::prefetch(next < rows_ && is_inside(chunk), address_of(row, chunk)));
      }
    }
  }

  // A call of one row would otherwise wait for memory twice: for x, and after the sums for the parameters.
  void prefetch_parameters() {
    program_.when(block_ == 0, [&] {
      for (const std::string &name : parameters_) {
        const TensorArgument tensor(name);
        const Expr size = select(tensor.has_dtype(NORMKILN_F32), Expr(4U), size_of(conditions_.dtype));
        for (int chunk = 0; chunk < chunks_; chunk++) {
          program_.run(ptx::prefetch(tensor.is_present() && is_inside(chunk), tensor.data() + column_of(chunk) * size));
        }
      }
    });
  }

  Values read_parameter(const std::string &name, normkiln_dtype dtype, int chunk) {
    const TensorArgument tensor(name);
    const Expr if_absent = filled_with(bits_if_absent(name, dtype));
    Values values;
    while (std::ssize(values) < per_access_) {
      const Expr address =
          address_of(tensor.data(), chunk, size_of(dtype)) + static_cast<int>(values.size()) * size_of(dtype);
      const Expr bits = ptx::load(tensor.is_present() && is_inside(chunk), address, if_absent, ptx::Use::kReadOnly);
      std::ranges::copy(unpacked(program_.let(name, bits), dtype), std::back_inserter(values));
    }
    return values;
  }

  // ---- Sweeps ----

  // Visits each chunk, with the columns that `users` need. A sweep that reads parameters is there once for each dtype
  // that they may have.
  void sweep(const Values &users, const std::function<void(int, const Columns &)> &visit) {
    std::vector<std::string> needed;
    std::ranges::copy_if(parameters_, std::back_inserter(needed), [&](const auto &name) { return uses(users, name); });
    const Expr addend_row = uses(users, kAddend) ? row_address(kAddend) : Expr();
    const auto with_parameters_of = [&](normkiln_dtype dtype) {
      for (int chunk = 0; chunk < chunks_; chunk++) {
        Columns columns;
        for (const std::string &name : elements_) columns[name] = unpacked(held(name, chunk), conditions_.dtype);
        for (const std::string &name : needed) columns[name] = read_parameter(name, dtype, chunk);
        if (addend_row.defined()) {
          const Expr absent = filled_with(bits_if_absent(kAddend, conditions_.dtype));
          columns[kAddend] =
              unpacked(read_chunk(addend_row, chunk, row_exists_ && TensorArgument(kAddend).is_present(), absent),
                       conditions_.dtype);
        }
        visit(chunk, columns);
      }
    };
    if (needed.empty() || conditions_.dtype == NORMKILN_F32) {
      with_parameters_of(NORMKILN_F32);
    } else {
      Expr wide = Internal::const_false();
      for (const std::string &name : needed) wide = wide || TensorArgument(name).has_dtype(NORMKILN_F32);
      program_.when(wide, [&] { with_parameters_of(NORMKILN_F32); }, [&] { with_parameters_of(conditions_.dtype); });
    }
    sweeps_++;
  }

  // Each sweep unpacks for itself. Left to share that work, the compilers keep the row in twice the registers.
  Expr held(const std::string &name, int chunk) {
    Values words = lanes_of(held_[name][chunk]);
    if (sweeps_ == 0 || !is_pair(words[0], conditions_.dtype)) return held_[name][chunk];
    for (Expr &word : words) word = program_.let(name, ptx::disguised(word));
    return Shuffle::make_concat(words);
  }

  Values sum_own_columns(const std::vector<Term> &terms) override {
    if (schedule_.prefetch) prefetch_next_rows();
    if (sweeps_ == 0 && conditions_.pass == Pass::kForward) prefetch_parameters();
    const Values sums = zeroed("sum", terms.size());
    sweep(parts_of(terms), [&](int chunk, const Columns &columns) {
      for (size_t i = 0; i < terms.size(); i++) {
        Expr sum = sums[i];
        for (int lane = 0; lane < per_access_; lane++) {
          sum = program_.let("sum", at(terms[i].added_to(sum), columns, lane));
        }
        program_.set(sums[i], select(is_inside(chunk), sum, sums[i]));
      }
    });
    return sums;
  }

  void write_own_columns(const Expr &value) override {
    while (totals_.size() < column_sums_.size() * columns()) totals_.push_back(program_.variable("total", 0.0F));
    const Expr row = row_address("out"), wanted = row_exists_ && TensorArgument("out").is_present();
    sweep(with_column_sums(value), [&](int chunk, const Columns &columns) {
      Values results;
      for (int lane = 0; lane < per_access_; lane++) results.push_back(program_.let("out", at(value, columns, lane)));
      program_.run(ptx::store(wanted && is_inside(chunk), address_of(row, chunk), packed(results)));
      for (size_t i = 0; i < column_sums_.size(); i++) {
        const Values places = totals_of(i, chunk), old = program_.let("total", places);
        for (int lane = 0; lane < per_access_; lane++) {
          program_.set(places[lane], at(column_sums_[i].second.added_to(old[lane]), columns, lane));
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
    if (schedule_.shared_sums == 0) return;
    const ThreadProgram::Array shared = program_.shared("totals", Float(32), 0);
    for (int i = 0; i < shared_totals_; i++) {
      const int lane = i % floats_per_access_;
      const Expr place = shared(thread_ * floats_per_access_ + ((i - lane) * schedule_.threads_per_row + lane));
      totals_.push_back(place);
      program_.set(place, 0.0F);
    }
  }

  void after_rows() override {
    if (column_sums_.empty()) return;
    ThreadProgram::Array shared;
    const int per_round = std::min(kColumnsPerRound / per_access_, chunks_);
    if (schedule_.rows_per_block > 1) {
      shared = program_.shared("block_sums", Float(32), schedule_.rows_per_block * per_round * per_chunk_);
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
    const int span = chunks * per_chunk_, threads = schedule_.threads_per_row * schedule_.rows_per_block;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const Values totals = totals_of(sum, first_chunk + chunk);
      for (int i = 0; i < per_access_; i++)
        program_.set(shared(row_in_block_ * span + column_of(chunk) + i), totals[i]);
    }
    program_.run(ptx::barrier());
    for (int start = 0; start < span; start += threads) {
      const Expr own = program_.let("own", row_in_block_ * schedule_.threads_per_row + thread_ + start);
      const Expr column = own + first_chunk * per_chunk_;
      program_.when(own < span && column < width_, [&] {
        Expr total = shared(own);
        for (int row = 1; row < schedule_.rows_per_block; row++)
          total = program_.let("total", total + shared(own + row * span));
        program_.run(ptx::store(Internal::const_true(), partial_sums(block_, sum) + cast<uint64_t>(column) * 4, total));
      });
    }
    program_.run(ptx::barrier());
  }

  CudaSchedule schedule_;
  int per_access_;  // these count columns
  int floats_per_access_;
  int per_chunk_;  // of all threads of a row
  int chunks_;
  int shared_totals_;
  int sweeps_ = 0;                      // so far
  std::map<std::string, Values> held_;  // the chunks of each tensor, as they were stored
  Values totals_;                       // for each of column_sums_, the place of each of the thread's columns
};

}  // namespace

std::unique_ptr<CudaRows> resident_rows(const KernelSpec &spec) { return std::make_unique<ResidentRows>(spec); }

}  // namespace normkiln::compiler

#include "generators/cuda/cuda_chunks.h"

#include "generators/algorithm/conversions.h"

namespace normkiln::compiler {

using namespace Halide;
using Internal::make_zero;
using Internal::Shuffle;

namespace {

constexpr int kWordsPerVector = kVectorBytes / 4;

// Of the second operand of a rounded sum, each thread has this many words in flight at once.
constexpr int kPassingWords = 20;

Expr joined(const Values &values, size_t first) {
  const size_t count = std::min<size_t>(values.size(), kWordsPerVector);
  return count == 1 ? values[first] : Shuffle::make_concat({values.begin() + first, values.begin() + first + count});
}

Values lanes_of(const Expr &vector) {
  if (vector.type().is_scalar()) return {vector};
  Values lanes;
  for (int i = 0; i < vector.type().lanes(); i++) lanes.push_back(Shuffle::make_extract_element(vector, i));
  return lanes;
}

// Rounding up the threads of a row leaves under half of them idle, unless one is enough.
int most_idle_percent(const Conditions &kernel) {
  return std::min<int>(kernel.max_idle_percent,
                       kernel.width.min > int64_t{kernel.columns_per_thread} * kernel.least_threads ? 50 : 100);
}

}  // namespace

ChunkedRows::ChunkedRows(const KernelSpec &spec, bool threads_vary)
    : CudaRows(spec, threads_vary ? ptx::special("ntid.x") : cast<uint32_t>(launch_of(spec).row_threads),
               threads_vary ? ptx::special("ntid.y") : cast<uint32_t>(launch_of(spec).rows)),
      launch_(launch_of(spec)),
      per_access_(columns_per_access(conditions_)),
      floats_per_access_(std::min(per_access_, kWordsPerVector)),
      chunks_(columns_per_thread(spec) / per_access_),
      first_position_(thread_ * per_access_),
      surely_inside_(threads_vary ? chunks_ * (100 - most_idle_percent(conditions_)) / 100
                                  : static_cast<int>(conditions_.width.min / per_access_ / launch_.row_threads)),
      threads_vary_(threads_vary) {}

// ---- Addresses ----

Expr ChunkedRows::is_inside(int chunk) const {
  return chunk < surely_inside_ ? Internal::const_true() : position_of(chunk) < width_;
}

// A constant offset is free, and any other takes one instruction.
Expr ChunkedRows::address_of(const Expr &row, int chunk, int element_size) const {
  if (threads_vary_) return ptx::element_at(row, column_of(chunk), element_size);
  return ptx::element_at(row, column_at(first_position_), element_size) +
         chunk * turn_columns() * launch_.row_threads * element_size;
}

Expr ChunkedRows::address_of_group(const Tensor &tensor, const Expr &row, int chunk) const {
  return row + cast<uint64_t>(cast<int64_t>(group_of(column_of(chunk))) * TensorArgument(tensor).group_stride());
}

Values ChunkedRows::row_addresses(const Tensors &tensors, const Expr &row) {
  const Expr in_call = program_.let("row", group_start_ + row);
  const auto reciprocal = [](int run) {
    return ptx::argument(UInt(64), static_cast<int>(offsetof(CudaArguments, run_reciprocals)) + (8 * run));
  };
  Values addresses;
  for (const Tensor *tensor : tensors) {
    const TensorArgument argument(*tensor);
    const Expr position = tensor->kind == Kind::kColumn ? group_ : in_call;
    addresses.push_back(program_.variable(tensor->buffer + "_row", cast<uint64_t>(0)));
    program_.set(addresses.back(), argument.data() + cast<uint64_t>(position) * argument.stride());
  }
  const std::function<void(int)> jump_from = [&](int run) {
    program_.when(reciprocal(run) != 0, [&] {
      mark_as_rare();
      const Expr runs = cast<uint64_t>(program_.let("runs", ptx::high_product(in_call, reciprocal(run))));
      for (size_t i = 0; i < tensors.size(); i++)
        program_.set(addresses[i], addresses[i] + runs * TensorArgument(*tensors[i]).jump(run));
      if (run + 1 < kMostRuns) jump_from(run + 1);
    });
  };
  if (!tensors.empty()) jump_from(0);
  return program_.let("address", addresses);
}

Expr ChunkedRows::row_address(const Tensor &tensor) {
  return rows_of_.contains(&tensor) ? rows_of_[&tensor] : row_addresses({&tensor}, row_)[0];
}

void ChunkedRows::before_rows() {
  for (const int i : signature().inputs &signature().columns) {
    const Tensor &column = tensors()[i];
    rows_of_[&column] = column.broadcasts ? row_addresses({&column}, Expr(0U))[0] : TensorArgument(column).data();
  }
}

// All in one go, so that no branch stands between the loads.
void ChunkedRows::before_row() {
  Tensors inputs;
  for (const int i : signature().inputs - signature().columns - signature().extras) inputs.push_back(&tensors()[i]);
  const Values addresses = row_addresses(inputs, row_);
  for (size_t i = 0; i < inputs.size(); i++) rows_of_[inputs[i]] = addresses[i];
}

// ---- Words ----

Values ChunkedRows::filled_with(const Expr &bits) const {
  if (per_access_ == 1) return {bits};
  const uint32_t repeated = UINT32_MAX / static_cast<uint32_t>((uint64_t{1} << bits.type().bits()) - 1);
  return Values(per_access_ * bits.type().bytes() / 4, cast<uint32_t>(bits) * Expr(repeated));
}

Values ChunkedRows::unpacked(const Values &words, normkiln_dtype dtype) const {
  const int bits = 8 * size_of(dtype);
  Values values;
  for (const Expr &word : words) {
    for (int shift = 0; shift < word.type().bits(); shift += bits)
      values.push_back(widened(cast(UInt(bits), shift == 0 ? word : word >> shift), dtype));
  }
  return values;
}

// Each sweep unpacks for itself. Left to share that work, the compilers keep the row in twice the registers.
Values ChunkedRows::unpacked(const Held &held, int chunk) {
  Values words = held.chunks[chunk];
  if (sweeps_ > 0 && words[0].type().bytes() > size_of(held.dtype)) {
    for (Expr &word : words) word = program_.let("word", ptx::disguised(word));
  }
  return unpacked(words, held.dtype);
}

Values ChunkedRows::packed(const Expr &value, normkiln_dtype dtype, const Columns &columns) {
  Values values, words;
  for (int lane = 0; lane < per_access_; lane++) values.push_back(program_.let("value", at(value, columns, lane)));
  const int in_word = std::min(4 / size_of(dtype), per_access_);
  const auto word_at = [&](int i) -> Expr {
    if (dtype == NORMKILN_I8) {
      Values four(values.begin() + i, values.begin() + i + in_word);
      four.resize(4, 0.0F);
      return cast(UInt(in_word == 4 ? 32 : 8), ptx::narrow_to_i8(four));
    }
    if (in_word == 1) return bits_of(narrowed(values[i], dtype));
    if (in_word == 2) return ptx::narrow(values[i], values[i + 1], dtype);
    if (dtype == NORMKILN_F8E4M3 && converts_f8()) {
      const auto two = [&](int first) { return cast<uint32_t>(ptx::narrow_to_f8(values[first], values[first + 1])); };
      return two(i) | two(i + 2) << 16;
    }
    Expr word = bits_of(narrowed(values[i], dtype));
    for (int byte = 1; byte < 4; byte++)
      word = word | cast<uint32_t>(ptx::narrow(values[i + byte], dtype)) << (8 * byte);
    return word;
  };
  for (int i = 0; i < per_access_; i += in_word) words.push_back(program_.let("word", word_at(i)));
  return words;
}

// ---- Memory ----

// A chunk of a wider dtype than the op's takes two accesses.
Values ChunkedRows::load_chunk(const Expr &when, const Expr &row, int chunk, normkiln_dtype dtype,
                               const Values &otherwise, ptx::Use use) {
  Values words;
  for (size_t i = 0; i < otherwise.size(); i += kWordsPerVector) {
    const Expr address = address_of(row, chunk, size_of(dtype)) + static_cast<int>(4 * i);
    const Expr loaded = ptx::load(when && is_inside(chunk), address, joined(otherwise, i), use);
    std::ranges::copy(lanes_of(program_.let("chunk", loaded)), std::back_inserter(words));
  }
  return words;
}

void ChunkedRows::store_chunk(const Expr &when, const Expr &row, int chunk, normkiln_dtype dtype, const Values &words) {
  for (size_t i = 0; i < words.size(); i += kWordsPerVector) {
    const Expr address = address_of(row, chunk, size_of(dtype)) + static_cast<int>(4 * i);
    program_.run(ptx::store(when && is_inside(chunk), address, joined(words, i)));
  }
}

// A scalar kernel's threads reach a sector of 32 bytes together, so each asks for one.
void ChunkedRows::prefetch(const Expr &when, const Tensor &input, const Expr &row, int first_chunk) {
  const int size = size_of(input.stored_as), per_sector = 32 / size;
  const Expr wanted =
      may_repeat_along_columns(signature(), input.index) ? when && !TensorArgument(input).repeats() : when;
  for (int chunk = first_chunk; chunk < chunks_; chunk += per_access_ == 1 ? per_sector : 1) {
    const Expr column = thread_ * per_sector + row_threads_ * chunk;
    program_.run(per_access_ == 1 ? ptx::prefetch(wanted && column < width_, ptx::element_at(row, column, size))
                                  : ptx::prefetch(wanted && is_inside(chunk), address_of(row, chunk, size)));
  }
}

// Scalar accesses to one sector come from several instructions, so those want L1.
std::function<Values(int)> ChunkedRows::reader_of(const Tensor &input, bool is_known_given) {
  const Expr row = row_address(input), absent = bits_if_absent(input, input.stored_as);
  Expr when = is_known_given ? row_exists_ : is_given(input) && row_exists_;
  Expr bits = is_known_given ? make_zero(absent.type()) : absent;
  if (may_repeat_along_columns(signature(), input.index)) {
    const Expr repeats = TensorArgument(input).repeats();
    bits = program_.let("repeated", ptx::load(when && repeats, row, bits));
    when = when && !repeats;
  }
  return [=, this, &input](int chunk) {
    return load_chunk(when, row, chunk, input.stored_as, filled_with(bits),
                      per_access_ == 1 ? ptx::Use::kPlain : ptx::Use::kOnce);
  };
}

Values ChunkedRows::read_column(const Tensor &input, normkiln_dtype dtype, int chunk) {
  const Values if_absent = filled_with(bits_if_absent(input, dtype));
  Values words = held_columns_.contains(&input)
                     ? held_columns_[&input][chunk]
                     : load_chunk(is_given(input), rows_of_[&input], chunk, dtype, if_absent, ptx::Use::kPlain);
  words.resize(if_absent.size());
  Values values = unpacked(words, dtype);
  for (Expr &value : values) value = or_default(input, dtype, value);
  return values;
}

// ---- Holding ----

void ChunkedRows::hold(const Tensor &input) {
  if (held_.contains(input.buffer)) return;
  const auto read = reader_of(input, false);
  Held &held = held_[input.buffer] = {input.stored_as, {}};
  for (int chunk = 0; chunk < chunks_; chunk++) held.chunks.push_back(read(chunk));
}

// The columns of a call have one dtype. It only chooses an address here, since a branch would wait for the load.
void ChunkedRows::hold_columns() {
  const TensorSet columns = signature().inputs & signature().columns & signature().used_in[dtype() - 1];
  Expr is_wide = Internal::const_false();
  for (const int i : size_of(dtype()) == 2 ? columns : TensorSet())
    is_wide = is_wide || TensorArgument(tensors()[i]).has_dtype(NORMKILN_F32);
  has_wide_columns_ = is_wide;
  for (const int i : columns) {
    const Tensor &input = tensors()[i];
    const Values wide = filled_with(bits_if_absent(input, NORMKILN_F32));
    const Values absent(kWordsPerVector, select(is_wide, wide[0], filled_with(bits_if_absent(input, dtype()))[0]));
    for (int chunk = 0; chunk < chunks_; chunk++) {
      const Expr when = is_given(input) && is_inside(chunk);
      const Expr address = program_.let(
          "address", rows_of_[&input] + cast<uint64_t>(column_of(chunk) * select(is_wide, Expr(4U), size_of(dtype()))));
      Values &words = held_columns_[&input].emplace_back(
          lanes_of(program_.let("chunk", ptx::load(when, address, joined(absent, 0)))));
      if (size_of(dtype()) != 2) continue;
      const Expr more = program_.let("chunk", ptx::load(when && is_wide, address + kVectorBytes, joined(wide, 0)));
      std::ranges::copy(lanes_of(more), std::back_inserter(words));
    }
  }
}

Values ChunkedRows::rounded_sum(const Rounded &element, const std::array<Values, 2> &words) {
  if (per_access_ == 8 && element.operands[0]->stored_as == dtype() && element.operands[1]->stored_as == dtype()) {
    Values pairs(kWordsPerVector);
    for (int i = 0; i < kWordsPerVector; i++) pairs[i] = ptx::add_pairs(words[0][i], words[1][i], dtype());
    return pairs;
  }
  Columns columns;
  for (const int i : {0, 1}) columns[element.operands[i]->buffer] = unpacked(words[i], element.operands[i]->stored_as);
  return packed(element.value, dtype(), columns);
}

// A rounded sum is held in the place of its operands, which pass through a few chunks at a time.
void ChunkedRows::hold(const Rounded &element) {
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
    if (element.operands[1]->is_extra) mark_as_extra();
    const int at_once = per_access_ == 1 ? kPassingWords : kPassingWords / kWordsPerVector;
    std::array<std::function<Values(int)>, 2> read;
    for (const int i : {0, 1}) {
      const Tensor &input = *element.operands[i];
      read[i] = [&](int chunk) { return held_[input.buffer].chunks[chunk]; };
      if (held_.contains(input.buffer)) continue;
      read[i] = reader_of(input, element.otherwise != nullptr);
      prefetch(row_exists_ && is_given(input), input, row_address(input), at_once);
    }
    std::vector<std::array<Values, 2>> operands;
    for (int chunk = 0; chunk < chunks_; chunk++) {
      for (int ahead = chunk; chunk % at_once == 0 && ahead < std::min(chunk + at_once, chunks_); ahead++)
        operands.push_back({read[0](ahead), read[1](ahead)});
      const Values sums = rounded_sum(element, operands[chunk]);
      for (size_t i = 0; i < sums.size(); i++) program_.set(words[chunk][i], sums[i]);
    }
  });
  for (Values &chunk : words) chunk = program_.let(element.name, chunk);
  held_[element.name] = {dtype(), words};
}

// ---- Sweeps ----

void ChunkedRows::sweep_with(const Values &users, normkiln_dtype of_columns, bool has_extras, const Visit &visit) {
  std::map<const Tensor *, std::function<Values(int)>> passing;
  for (const Tensor *input : used(users, Kind::kColumn))
    passing[input] = [=, this](int chunk) { return read_column(*input, of_columns, chunk); };
  for (const Tensor *input : used(users, Kind::kGroup)) {
    passing[input] = [=, this](int chunk) {
      const Expr bits =
          ptx::load(is_given(*input) && row_exists_ && is_inside(chunk),
                    address_of_group(*input, rows_of_[input], chunk), bits_if_absent(*input, input->stored_as));
      return Values(per_access_, widened(program_.let(input->buffer, bits), input->stored_as));
    };
  }
  for (const Tensor *input : used(users, Kind::kElement)) {
    if (held_.contains(input->buffer)) continue;
    if (input->is_extra && !has_extras) {
      passing[input] = [=, this](int) {
        return Values(per_access_, Internal::make_const(compute_type(), input->if_absent));
      };
    } else {
      passing[input] = [=, this, read = reader_of(*input, input->is_extra)](int chunk) {
        return unpacked(read(chunk), input->stored_as);
      };
    }
  }
  const int ahead = !loads_ahead_ ? 0 : per_access_ == 1 ? kWordsPerVector : 1;
  std::vector<Columns> chunks;
  for (int chunk = 0; chunk < chunks_; chunk++) {
    for (int next = static_cast<int>(chunks.size()); next <= std::min(chunk + ahead, chunks_ - 1); next++) {
      Columns &columns = chunks.emplace_back();
      for (const auto &[input, read] : passing) columns[input->buffer] = read(next);
    }
    for (const auto &[name, held] : held_) {
      if (uses(users, name)) chunks[chunk][name] = unpacked(held, chunk);
    }
    gather_neighbours(users, chunks[chunk]);
    visit(chunk, chunks[chunk]);
  }
}

// Visits each chunk, with what `users` need. The code is there once for each dtype that the columns may have, and once
// more for the extras.
void ChunkedRows::sweep(const Values &users, const Visit &visit) {
  Expr is_wide = Internal::const_false(), has_extras = Internal::const_false();
  for (const Tensor *input : used(users, Kind::kColumn)) {
    if (dtype() != NORMKILN_F32) is_wide = is_wide || TensorArgument(*input).has_dtype(NORMKILN_F32);
    if (has_wide_columns_.defined()) is_wide = has_wide_columns_;
  }
  for (const Tensor *input : used(users, Kind::kElement)) {
    if (input->is_extra && !held_.contains(input->buffer)) has_extras = has_extras || is_given(*input);
  }
  const auto with_columns_of = [&](normkiln_dtype of_columns) {
    program_.when(
        has_extras,
        [&] {
          mark_as_extra();
          sweep_with(users, of_columns, true, visit);
        },
        [&] { sweep_with(users, of_columns, false, visit); });
  };
  program_.when(
      is_wide,
      [&] {
        mark_as_rare();
        with_columns_of(NORMKILN_F32);
      },
      [&] { with_columns_of(dtype()); });
  sweeps_++;
}

void ChunkedRows::sum_each_vector(const std::vector<Term> &terms,
                                  const std::function<void(int, const Values &)> &take) {
  sweep(parts_of(terms), [&](int chunk, const Columns &columns) {
    Values sums;
    for (const Term &term : terms) {
      Expr &sum = sums.emplace_back(term.empty_sum());
      for (int lane = 0; lane < per_access_; lane++) sum = program_.let("sum", at(term.added_to(sum), columns, lane));
    }
    take(chunk, sums);
  });
}

// Scalars go straight into the thread's sum.
void ChunkedRows::add_terms(const std::vector<Term> &terms, const Values &sums) {
  const auto add = [&](int chunk, size_t i, const Expr &sum) {
    program_.set(sums[i], select(is_inside(chunk), sum, sums[i]));
  };
  if (per_access_ > 1) {
    return sum_each_vector(terms, [&](int chunk, const Values &own) {
      for (size_t i = 0; i < terms.size(); i++) add(chunk, i, terms[i].joined(sums[i], own[i]));
    });
  }
  sweep(parts_of(terms), [&](int chunk, const Columns &columns) {
    for (size_t i = 0; i < terms.size(); i++)
      add(chunk, i, program_.let("sum", at(terms[i].added_to(sums[i]), columns, 0)));
  });
}

void ChunkedRows::write_chunk(const Output<Expr> &output, const Expr &row, int chunk, const Columns &columns) {
  const Tensor &tensor = *output.tensor;
  const Expr when = TensorArgument(tensor).is_present() && row_exists_;
  if (tensor.kind == Kind::kElement)
    return store_chunk(when, row, chunk, tensor.stored_as, packed(output.value, tensor.stored_as, columns));
  program_.run(ptx::store(when && is_inside(chunk) && starts_group(column_of(chunk)),
                          address_of_group(tensor, row, chunk),
                          narrowed(program_.let("value", at(output.value, columns, 0)), tensor.stored_as)));
}

// A row past the end stays out, since its zeros could add NaN to the sums over the rows. It does take part in shuffles.
void ChunkedRows::write_chunks(const Visit &add_up) {
  const Expr exists = row_exists_;
  if (!neighbours_.any()) row_exists_ = Internal::const_true();
  program_.when(neighbours_.any() ? Internal::const_true() : exists, [&] {
    Tensors written;
    for (const auto &output : outputs_) written.push_back(output.tensor);
    const Values rows = row_addresses(written, row_);
    sweep(parts_of_outputs(), [&](int chunk, const Columns &columns) {
      for (size_t i = 0; i < written.size(); i++) write_chunk(outputs_[i], rows[i], chunk, columns);
      program_.when(row_exists_, [&] { add_up(chunk, columns); });
    });
  });
  row_exists_ = exists;
}

}  // namespace normkiln::compiler

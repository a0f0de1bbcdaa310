// CUDA kernels for rows that registers cannot hold. Each sweep reads the row again, a tile of chunks at a time.
#include "generators/cuda/cuda_chunks.h"

namespace normkiln::compiler {

using namespace Halide;

namespace {

class TiledRows : public ChunkedRows {
 public:
  explicit TiledRows(const KernelSpec &spec)
      : ChunkedRows(spec, false), per_tile_(launch_.row_threads * chunks_ * per_access_) {
    surely_inside_ = 0;
    loads_ahead_ = true;
  }

 private:
  Expr tiles() const { return (width_ + (per_tile_ - 1)) / per_tile_; }

  void enter_tile(const Expr &tile, const Values &users) {
    first_position_ = program_.let("position", tile * per_tile_ + thread_ * per_access_);
    held_.clear();
    for (const Tensor *input : used(users, Kind::kElement)) {
      if (!input->is_extra) hold(*input);
    }
    for (const Rounded &element : rounded_) {
      if (uses(users, element.name)) hold(element);
    }
  }

  Values sum_own_columns(const std::vector<Term> &terms) override {
    return sum_in_segments(terms, tiles(), chunks_ * per_access_, [&](const Expr &tile, const Values &sums) {
      enter_tile(tile, parts_of(terms));
      add_terms(terms, sums);
    });
  }

  Expr kept_at(size_t index) const {
    const Expr first = cast<uint64_t>(group_start_ + row_) * conditions_.scratch_rows;
    return NORMKILN_CUDA_ARGUMENT(UInt(64), kept) + (first + static_cast<int>(index)) * 4;
  }

  void write_own_columns() override {
    const auto write_row = [&] {
      const auto sums = std::exchange(column_sums_, {});
      program_.loop("tile", tiles(), [&](const Expr &tile) {
        enter_tile(tile, parts_of_outputs());
        write_chunks([](int, const Columns &) {});
      });
      column_sums_ = sums;
    };
    if (!writes_apart(conditions_)) return write_row();
    kept_ = row_values_in(parts_of_outputs());
    if (std::ssize(kept_) > conditions_.scratch_rows)
      throw std::logic_error("a kernel keeps more values than its table says");
    program_.when(
        NORMKILN_CUDA_ARGUMENT(UInt(64), sums) != 0,
        [&] {
          for (size_t i = 0; i < kept_.size(); i++) program_.run(ptx::store(thread_ == 0, kept_at(i), kept_[i]));
        },
        [&] {
          mark_as_rare();
          write_row();
        });
  }

  // The second launch. A block's turn is one tile of one part, which has every so many rows.
  void after_rows() override {
    if (!writes_apart(conditions_)) return;
    const Expr parts = NORMKILN_CUDA_ARGUMENT(UInt(32), parts), turns = (parts * tiles() - 1 - block_) / blocks_ + 1;
    const Expr writes = NORMKILN_CUDA_ARGUMENT(UInt(32), phase) == static_cast<int>(Phase::kWrite);
    program_.loop("turn", select(writes, turns, 0), [&](const Expr &turn) {
      const Expr own = turn * blocks_ + block_, part = program_.let("part", own / tiles());
      const Expr tile = program_.let("tile", own - part * tiles());
      std::vector<Values> totals(column_sums_.size() * chunks_);
      for (Values &chunk : totals) chunk = zeroed("total", per_access_);
      program_.loop("row", (rows_ - 1 - part) / parts + 1,
                    [&](const Expr &row) { write_tile(row * parts + part, tile, totals); });
      first_position_ = tile * per_tile_ + thread_ * per_access_;
      for (size_t i = 0; i < totals.size(); i++) {
        store_chunk(Internal::const_true(), partial_sums(part, i / chunks_), static_cast<int>(i) % chunks_,
                    NORMKILN_F32, program_.let("total", totals[i]));
      }
    });
  }

  void write_tile(const Expr &row, const Expr &tile, const std::vector<Values> &totals) {
    enter_step(row);
    for (size_t i = 0; i < kept_.size(); i++)
      program_.let_again(kept_[i], ptx::load(Internal::const_true(), kept_at(i), 0.0F));
    enter_tile(tile, parts_of_outputs());
    write_chunks([&](int chunk, const Columns &columns) {
      for (size_t sum = 0; sum < column_sums_.size(); sum++) {
        const Values &places = totals[(sum * chunks_) + chunk];
        for (int lane = 0; lane < per_access_; lane++)
          program_.set(places[lane], at(column_sums_[sum].value.added_to(places[lane]), columns, lane));
      }
    });
  }

  Values kept_;  // the values of a row that pass from the first launch to the second
  int per_tile_;
};

}  // namespace

std::unique_ptr<CudaRows> tiled_rows(const KernelSpec &spec) { return std::make_unique<TiledRows>(spec); }

}  // namespace normkiln::compiler

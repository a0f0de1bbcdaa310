// CUDA kernels for rows that registers cannot hold. Each sweep reads the row again, from L2, a tile of chunks at a
// time.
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

  // A block has one part of the partial sums, and adds to it in place.
  void write_own_columns() override {
    const Expr wanted = NORMKILN_CUDA_ARGUMENT(UInt(64), sums) != 0;
    Values parts;
    for (size_t sum = 0; sum < column_sums_.size(); sum++)
      parts.push_back(program_.let("part", partial_sums(block_, sum)));
    program_.loop("tile", tiles(), [&](const Expr &tile) {
      enter_tile(tile, parts_of_outputs());
      std::vector<std::vector<Values>> old(parts.size());
      for (size_t sum = 0; sum < parts.size(); sum++) {
        for (int chunk = 0; chunk < chunks_; chunk++) {
          old[sum].push_back(load_chunk(wanted && turn_ != 0, parts[sum], chunk, NORMKILN_F32,
                                        Values(per_access_, 0.0F), ptx::Use::kOnce));
        }
      }
      write_chunks([&](int chunk, const Columns &columns) {
        for (size_t sum = 0; sum < parts.size(); sum++) {
          Values totals = old[sum][chunk];
          for (int lane = 0; lane < per_access_; lane++)
            totals[lane] = program_.let("total", at(column_sums_[sum].value.added_to(totals[lane]), columns, lane));
          store_chunk(wanted, parts[sum], chunk, NORMKILN_F32, totals);
        }
      });
    });
  }

  int per_tile_;
};

}  // namespace

std::unique_ptr<CudaRows> tiled_rows(const KernelSpec &spec) { return std::make_unique<TiledRows>(spec); }

}  // namespace normkiln::compiler

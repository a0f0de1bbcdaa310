// The CPU back end of the formulas: the order of the sums, and the loops that a schedule asks for.
//
// Rows are taken a step at a time. Each stage finishes all rows of the step before the next begins, so that what is
// computed once for each row fills a vector. Columns are taken a group at a time, and a group is a few pieces of one
// vector each (two, when paired).
#pragma once

#include <deque>

#include "generators/cpu/cpu_base.h"
#include "generators/cpu/steps.h"

namespace normkiln::compiler {

class CpuRows : public CpuBase {
 public:
  // With a phase, it is that half of a kernel that splits columns.
  explicit CpuRows(const KernelSpec &spec, std::optional<Phase> phase = {});

  Expr spread(const Expr &value) override { return after(value, {column_}); }
  Values sums(const std::string &name, const std::vector<Term> &given) override;
  Expr keep(const Expr &value) override;
  Expr store_and_keep(const std::string &name, const Expr &value) override;
  Rotated rotate(Fn rotation, const Expr &value) override;
  Expr sum_of_groups(const Term &term, bool of_magnitudes) override;
  Expr from_groups(const Expr &value) override;
  Values per_row(const std::string &name, const Values &values) override;
  Values settle(const Values &state, int limit, const std::function<Expr(const Values &)> &unsettled,
                const std::function<Values(const Values &)> &step) override;
  Halide::Func finish() override;

  const std::vector<Repeat> &repeats() const { return repeats_; }

  // In a call without the output of store_and_keep(), the main output stands in for it until it is written.
  Halide::Internal::Stmt with_place_to_keep(const Halide::Internal::Stmt &kernel) const;
  int kept_per_row() const { return static_cast<int>(kept_.size()); }

 private:
  // A row in the scratch memory. A paired one has its even columns first.
  struct Kept {
    int first, rows;  // among Conditions::scratch_rows
    Expr stage = {};  // a use of the Func that fills it
    Expr value = {};
  };

  // An element that the first sweep to need it computes and stores. The formulas see a variable in its place.
  struct Deferred {
    Expr variable, source;
    Kept kept;
    const Tensor *output = nullptr;  // it lies there, and not in the scratch memory
    Expr bits = {};                  // of that
  };
  using Filled = std::vector<Deferred *>;

  Expr read(const Tensor &input) override;
  void store_for_row(const Tensor &output, const Expr &value) override;
  void store_for_groups(const Tensor &output, const Expr &value) override;

  const Halide::Param<int> &stride_of(const Tensor &tensor) const { return strides_[tensor.index]; }
  Expr row() const;
  Expr offset_in_group() const;
  Expr whole_groups() const;
  bool may_be_ragged() const;
  Halide::RDom once_if_ragged() const;
  Expr in_group(const Expr &e, const Expr &group) const;
  Expr in_tail(const Expr &e) const;
  Expr is_new_in_tail(const Expr &lane) const;
  Expr index_in(const Tensor &tensor, const Expr &column, const Expr &rows_ahead) const;
  Expr stride_of_rows(const Tensor &column) const;
  Expr prefetch_distance() const;
  void prefetch_group(Values &effects, const Tensor &tensor, const Expr &column, int columns,
                      const Expr &rows_ahead) const;
  Values prefetches_while_summing(const Expr &group) const;
  Values prefetches_while_writing(const Expr &group) const;

  // In cpu_scratch.cpp.
  Kept reserve(int rows);
  Expr start_of(const Kept &kept) const;
  Values places_in(const Kept &kept, const Expr &column) const;
  Expr piece_start() const { return start_ + piece_index_ * piece_; }
  Expr index_in_kept_output() const;
  Expr load_from(const Kept &kept, const Expr &offset) const;
  const Kept &kept_row(const Expr &value);
  Deferred &defer(const Expr &value, const Kept &kept);
  Expr resolved(const Expr &value, Filled &filled);
  Expr resolved(const Expr &value);
  Values stores_into(const Filled &filled, bool is_tail);
  Expr read_back(const Deferred &deferred);
  Expr for_each_column(const Filled &filled, const Values &effects = {});
  Expr for_each_group(const Expr &effect);
  Kept kept_groups(const Expr &value);

  Values computed_per_row(const std::string &name, Values values);
  Halide::Func finish_measuring();
  Values stores_of(const Values &stored, const Expr &written = {}) const;
  Expr write_tail(const Values &stored, const Values &additions);

  Halide::Func running_sums(const std::string &name, const std::vector<Term> &terms, const Filled &filled,
                            bool segmented);
  Halide::Func folded(const std::string &name, const std::vector<Term> &terms, Halide::Func sums);
  void schedule_per_row(Halide::Func f);
  void vectorize_rows(Halide::Stage stage) const;
  void vectorize_group(Halide::Stage stage) const;
  void unroll_groups(Halide::Stage stage, const Halide::VarOrRVar &group) const;

  std::optional<Phase> phase_;
  Values kept_;  // what passes from one phase to the other
  Halide::Param<int> kept_stride_{stride_name(kKeptBuffer)};
  Halide::ImageParam kept_input_;
  int piece_;        // columns in a piece
  int vector_rows_;  // rows that share a vector

  // The formulas see these two in place of a column. Partial sums and paired parameters are indexed by slot, which
  // differs from the column in the tail: the group that covers the end of a ragged row.
  Halide::Var column_{"column"}, slot_{"slot"};
  Halide::Var start_{"start"}, place_{"place"};  // of the column's group, and within that
  Halide::Var lane_{"lane"}, piece_index_{"piece"}, group_index_{"group"}, segment_{"segment"};
  Halide::Var in_step_{kInStep}, step_{kStep}, together_{"together"}, jammed_{"jammed"};

  Halide::Var of_op_{"group_of_op"};  // the values of an op's groups have this in the place of a column

  // The output that is read back goes by this name, since it may be another tensor.
  static constexpr const char *kKeptOutput = "out.kept";
  Halide::Param<int> kept_output_stride_{stride_name("kept_output")};

  int scratch_used_ = 0;
  std::deque<Deferred> deferred_;
  Halide::Func out_;
  std::vector<Halide::Param<int>> strides_;
  Halide::LoopLevel level_;  // where the values of a step are computed
  Values saves_;
  std::vector<Repeat> repeats_;
};

}  // namespace normkiln::compiler

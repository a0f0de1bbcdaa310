// What the CPU's two back ends share: the dense one, and the one for channels-first data.
#pragma once

#include "generators/algorithm/conversions.h"
#include "generators/cpu/markers.h"

namespace normkiln::compiler {

// Wider rows are summed a segment at a time, so that no running sum takes more than 64 additions.
constexpr int kGroupsPerSegment = 64;

// The names of the members of KernelArguments in a kernel's statement. A tensor's data has its buffer's.
inline std::string stride_name(const std::string &buffer) { return "stride_of_" + buffer; }
constexpr const char *kKeptBuffer = "kept";
inline std::string scalar_name(int index) { return "scalar_" + std::to_string(index); }

class CpuBase : public Rows {
 public:
  Expr width() const override { return width_; }

 protected:
  // With `pairs`, a vector of a paired kernel holds columns in paired order.
  CpuBase(const KernelSpec &spec, bool pairs)
      : Rows(spec.conditions),
        schedule_(spec.schedule),
        target_(row_of(conditions_.target)),
        paired_(is_paired(conditions_.dtype, conditions_.width.min)),
        group_(group_size(conditions_.dtype, conditions_.width.min)),
        lanes_(target_.vector_bytes / compute_type().bytes()),
        converts_pairs_(pairs && paired_) {
    const int narrowest = static_cast<int>(conditions_.width.min), widest = static_cast<int>(conditions_.width.max);
    width_ = narrowest == widest ? Expr(widest) : clamp(Halide::Param<int>("width"), narrowest, widest);
  }

  Expr read_scalar(int index) override { return cast(compute_type(), Halide::Param<double>(scalar_name(index))); }
  Expr is_in_call(const Tensor &input) const override { return (given_ & Expr(uint32_t{1} << input.index)) != 0; }
  Expr inverse_width() const override { return 1 / cast(compute_type(), width_); }

  Expr rounded(const Expr &value) override {
    const Expr bits = narrowed(value, dtype());
    return converts_pairs_ ? known_.emplace_back(Known{round_paired(value), bits, dtype()}).value
                           : widened(bits, dtype());
  }

  Expr widened(const Expr &bits, normkiln_dtype from) {
    Expr value = cast(compute_type(), widen(bits, from, target_.converts_f16));
    if (converts_pairs_) value = from == NORMKILN_BF16 ? widen_paired(bits) : pair(plain_nan(value));
    return known_.emplace_back(Known{value, bits, from}).value;
  }

  Expr narrowed(const Expr &value, normkiln_dtype to) const {
    for (const Known &known : known_) {
      if (known.value.same_as(value) && known.dtype == to) return known.bits;
    }
    if (converts_pairs_ && to == NORMKILN_BF16) return narrow_paired(value);
    const Expr bits = narrow(value, to, target_.converts_f16);
    return converts_pairs_ ? unpair(bits) : bits;
  }

  // Those that most calls have.
  std::vector<const Tensor *> outputs_to_prefetch() const {
    std::vector<const Tensor *> outputs;
    for (const int i : (signature().written & signature().elements) - signature().extras)
      outputs.push_back(&tensors()[i]);
    return outputs;
  }

  std::vector<const Tensor *> element_inputs() const {
    std::vector<const Tensor *> elements = inputs_;
    std::erase_if(elements, [](const Tensor *input) { return input->kind != Kind::kElement; });
    return elements;
  }

  Schedule schedule_;
  TargetRow target_;
  bool paired_;
  int group_;  // columns in a group
  int lanes_;  // of a vector of the compute type
  Expr width_;
  int sweeps_ = 0;  // over the row so far, of which the first fetches ahead

 private:
  // A value that its bits hold exactly.
  struct Known {
    Expr value, bits;
    normkiln_dtype dtype;
  };

  Halide::Param<uint32_t> given_{"given"};
  bool converts_pairs_;
  std::vector<Known> known_;
};

}  // namespace normkiln::compiler

// What the CPU's two back ends share: the dense one, and the one for channels-first data.
#pragma once

#include "generators/algorithm/conversions.h"
#include "generators/cpu/markers.h"

namespace normkiln::compiler {

// Wider rows are summed a segment at a time, so that no running sum takes more than 64 additions.
constexpr int kGroupsPerSegment = 64;

// The names of the members of KernelArguments in a kernel's statement. A tensor's data has its buffer's.
inline std::string stride_name(const std::string &buffer) { return "stride_of_" + buffer; }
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
  Expr rounded(const Expr &value) override { return widened(narrowed(value)); }

  Expr widened(const Expr &bits) {
    const Expr value = converts_pairs_ ? widen_paired(bits) : widen(bits, conditions_.dtype, target_.converts_f16);
    return bits_.emplace_back(value, bits).first;
  }
  Expr narrowed(const Expr &value) const {
    for (const auto &[wide, bits] : bits_) {
      if (wide.same_as(value)) return bits;
    }
    return converts_pairs_ ? narrow_paired(value) : narrow(value, conditions_.dtype, target_.converts_f16);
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
  bool settling_ = false;

 private:
  bool converts_pairs_;
  std::vector<std::pair<Expr, Expr>> bits_;  // the values that came from widened(), and from what
};

}  // namespace normkiln::compiler

// The C++17 interface of normkiln: a thin layer over the C one, with exceptions.
#ifndef NORMKILN_NORMKILN_HPP
#define NORMKILN_NORMKILN_HPP

#include <initializer_list>

#include "normkiln/node.hpp"

namespace normkiln {

namespace detail {

// A dtype converts to double and to bool, so one in the wrong place would silently become an eps or a flag.
template <typename T>
struct NotADtype {
  NotADtype(T given) : value(given) {}
  NotADtype(normkiln_dtype) = delete;
  operator T() const { return value; }
  T value;
};

// What the modules share. They are the same in training and inference.
template <normkiln_op Op>
class Module {
  using Node = BasicBackward<Op>;

 public:
  NORMKILN_API Tensor forward(const View &x, const normkiln_context *context = nullptr) const {
    Tensor y = empty_like(Op, x, context);
    forward(x, y, context);
    return y;
  }
  // y may be x.
  NORMKILN_API void forward(const View &x, const MutableView &y, const normkiln_context *context = nullptr) const {
    forward_add(x, {}, y, {}, context);
  }
  // Normalises x + residual, which goes to `sum` unless that is absent. y and sum may each be x or the residual.
  NORMKILN_API void forward_add(const View &x, const View &residual, const MutableView &y, const MutableView &sum = {},
                                const normkiln_context *context = nullptr) const {
    normkiln_forward_args args = forward_args(Op, x, residual, y, sum, checked_rank(x, context), eps_for(Op, x, eps_));
    args.weight = owned_to_c<normkiln_input>(weight_);
    args.bias = owned_to_c<normkiln_input>(bias_);
    check(normkiln_forward(&args, context));
  }

  // Also give the node, which borrows this module's parameters, and x or the sum.
  NORMKILN_API typename Node::Result forward_with_node(const BorrowedView &x,
                                                       const normkiln_context *context = nullptr) const & {
    Tensor y = empty_like(Op, x, context);
    Node node = forward_with_node(x, y, context);
    return {std::move(y), std::move(node)};
  }
  NORMKILN_API Node forward_with_node(const BorrowedView &x, const MutableView &y,
                                      const normkiln_context *context = nullptr) const & {
    return forward_add_with_node(x, {}, y, {}, context);
  }
  NORMKILN_API Node forward_add_with_node(const View &x, const View &residual, const MutableView &y,
                                          const MutableView &sum, const normkiln_context *context = nullptr) const & {
    return {x, residual, weight_, bias_, checked_rank(x, context), eps_for(Op, x, eps_), y, sum, {}, {}, context};
  }
  void forward_with_node(const BorrowedView &, const normkiln_context * = nullptr) const && = delete;
  void forward_with_node(const BorrowedView &, const MutableView &,
                         const normkiln_context * = nullptr) const && = delete;
  void forward_add_with_node(const View &, const View &, const MutableView &, const MutableView &,
                             const normkiln_context * = nullptr) const && = delete;

  const Shape &normalized_shape() const { return normalized_shape_; }
  Tensor &weight() { return weight_; }  // absent if the module has none
  const Tensor &weight() const { return weight_; }

 protected:
  Module(Shape normalized_shape, std::optional<double> eps, bool has_weight, normkiln_dtype dtype)
      : normalized_shape_(std::move(normalized_shape)), eps_(eps) {
    if (normalized_shape_.empty()) refuse(Op, "normalized_shape is empty");
    const int64_t width = count_elements(normalized_shape_);
    if (!has_weight) return;
    if (element_size(dtype) == 1) refuse(Op, "dtype is i8 or f8e4m3; expected f32, f16, bf16 or f64");
    weight_ = Tensor(normalized_shape_, dtype);
    if (dtype == NORMKILN_F32) std::fill_n(weight_.data<float>(), width, 1.0F);
    if (dtype == NORMKILN_F64) std::fill_n(weight_.data<double>(), width, 1.0);
    if (dtype == NORMKILN_F16) std::fill_n(weight_.data<uint16_t>(), width, uint16_t{0x3c00});
    if (dtype == NORMKILN_BF16) std::fill_n(weight_.data<uint16_t>(), width, uint16_t{0x3f80});
  }

  Shape normalized_shape_;
  std::optional<double> eps_;
  Tensor weight_, bias_;

 private:
  int32_t checked_rank(const View &x, const normkiln_context *context) const {
    if (weight_ || bias_) refuse_on_cuda(Op, context, "the module's parameters");
    const Shape &shape = x.shape();
    if (x && (shape.size() < normalized_shape_.size() ||
              !std::equal(normalized_shape_.rbegin(), normalized_shape_.rend(), shape.rbegin()))) {
      throw ShapeMismatch(name_of(Op) + (": x has shape " + to_string(shape)) +
                          ", which does not end in normalized_shape " + to_string(normalized_shape_));
    }
    return rank_of(normalized_shape_);
  }
};

}  // namespace detail

// As torch.nn.LayerNorm.
class LayerNorm : public detail::Module<NORMKILN_LAYER_NORM> {
  using Eps = detail::NotADtype<double>;
  using Flag = detail::NotADtype<bool>;

 public:
  explicit LayerNorm(Shape normalized_shape, Eps eps = 1e-5, Flag elementwise_affine = true, Flag bias = true,
                     normkiln_dtype dtype = NORMKILN_F32)
      : Module(std::move(normalized_shape), eps.value, elementwise_affine, dtype) {
    if (elementwise_affine && bias) bias_ = Tensor(normalized_shape_, dtype);
  }
  explicit LayerNorm(std::initializer_list<int64_t> normalized_shape, Eps eps = 1e-5, Flag elementwise_affine = true,
                     Flag bias = true, normkiln_dtype dtype = NORMKILN_F32)
      : LayerNorm(Shape(normalized_shape), eps, elementwise_affine, bias, dtype) {}
  explicit LayerNorm(int64_t width, Eps eps = 1e-5, Flag elementwise_affine = true, Flag bias = true,
                     normkiln_dtype dtype = NORMKILN_F32)
      : LayerNorm(Shape{width}, eps, elementwise_affine, bias, dtype) {}

  double eps() const { return detail::eps_for(NORMKILN_LAYER_NORM, {}, eps_); }
  Tensor &bias() { return bias_; }  // absent if the module has none
  const Tensor &bias() const { return bias_; }
};

// As torch.nn.RMSNorm. Without an eps, it takes the machine epsilon of its arithmetic: f32's, or f64's for f64.
class RMSNorm : public detail::Module<NORMKILN_RMS_NORM> {
  using Eps = detail::OptionalEps;
  using Flag = detail::NotADtype<bool>;

 public:
  explicit RMSNorm(Shape normalized_shape, Eps eps = {}, Flag elementwise_affine = true,
                   normkiln_dtype dtype = NORMKILN_F32)
      : Module(std::move(normalized_shape), eps, elementwise_affine, dtype) {}
  explicit RMSNorm(std::initializer_list<int64_t> normalized_shape, Eps eps = {}, Flag elementwise_affine = true,
                   normkiln_dtype dtype = NORMKILN_F32)
      : RMSNorm(Shape(normalized_shape), eps, elementwise_affine, dtype) {}
  explicit RMSNorm(int64_t width, Eps eps = {}, Flag elementwise_affine = true, normkiln_dtype dtype = NORMKILN_F32)
      : RMSNorm(Shape{width}, eps, elementwise_affine, dtype) {}

  std::optional<double> eps() const { return eps_; }
};

}  // namespace normkiln

#endif

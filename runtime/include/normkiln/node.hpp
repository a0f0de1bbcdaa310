// The autograd nodes of the C++ interface. Include <normkiln/normkiln.hpp>.
#ifndef NORMKILN_NODE_HPP
#define NORMKILN_NODE_HPP

#include <limits>
#include <optional>
#include <string_view>

#include "normkiln/normkiln.h"
#include "normkiln/tensor.hpp"

// Whatever reaches the C functions is hidden as they are, so that one shared object cannot lend its copy to another.

namespace normkiln {

namespace detail {

NORMKILN_API inline void check(normkiln_status status) {
  if (status == NORMKILN_SHAPE_MISMATCH) throw ShapeMismatch(normkiln_last_error());
  if (status != NORMKILN_OK) throw Error(status, normkiln_last_error());
}

template <normkiln_op Op>
class Module;

constexpr const char *name_of(normkiln_op op) { return op == NORMKILN_RMS_NORM ? "rms_norm" : "layer_norm"; }

[[noreturn]] inline void refuse(normkiln_op op, const std::string &problem) {
  throw Error(NORMKILN_INVALID_ARGUMENT, name_of(op) + (": " + problem));
}

struct OptionalEps : std::optional<double> {
  OptionalEps(std::nullopt_t /*none*/ = std::nullopt) {}
  OptionalEps(double given) : optional(given) {}
  OptionalEps(std::optional<double> given) : optional(given) {}
  OptionalEps(normkiln_dtype) = delete;
};

// The defaults are PyTorch's.
inline double eps_for(normkiln_op op, const View &x, std::optional<double> eps) {
  const double machine =
      x.dtype() == NORMKILN_F64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  return eps.value_or(op == NORMKILN_RMS_NORM ? machine : 1e-5);
}

inline int32_t rank_of(const Shape &shape) { return static_cast<int32_t>(shape.size()); }

template <typename Struct, typename Void>
Struct to_c(const BasicView<Void> &view) {
  return {view.data(), view.dtype(), rank_of(view.shape()), view.shape().data(),
          view.strides().empty() ? nullptr : view.strides().data()};
}

template <typename Struct, typename Owner>
Struct owned_to_c(Owner &tensor) {
  return {tensor.data(), tensor.dtype(), rank_of(tensor.shape()), tensor.shape().data(), nullptr};
}

inline normkiln_forward_args forward_args(normkiln_op op, const View &x, const View &residual, const MutableView &y,
                                          const MutableView &sum, int32_t normalized_rank, double eps) {
  normkiln_forward_args args{};
  args.struct_size = sizeof(args);
  args.normalized_rank = normalized_rank;
  args.eps = eps;
  args.op = op;
  args.x = to_c<normkiln_input>(x);
  args.residual = to_c<normkiln_input>(residual);
  args.sum = to_c<normkiln_output>(sum);
  args.y = to_c<normkiln_output>(y);
  return args;
}

inline bool is_cuda(const normkiln_context *context) { return context != nullptr && context->device == NORMKILN_CUDA; }

// A Tensor is CPU memory, which would fault on a GPU and take the whole CUDA context with it.
inline void refuse_on_cuda(normkiln_op op, const normkiln_context *context, const std::string &what) {
  if (!is_cuda(context)) return;
  refuse(
      op,
      what + " would be CPU memory; on CUDA, expected views of device memory, given to the node's forward and apply");
}

inline Tensor empty_like(normkiln_op op, const View &view, const normkiln_context *context) {
  refuse_on_cuda(op, context, "a result");
  return view ? Tensor(Uninitialized(), view.shape(), view.dtype()) : Tensor();
}

}  // namespace detail

// It borrows x and the parameters, which must outlive it unchanged, and owns the mean and rstd. On CUDA it borrows
// those too, or else keeps none, and apply() computes them again. For RMSNorm, bias, mean and dbias are absent.
template <normkiln_op Op>
class BasicBackward {
 public:
  struct Schema {
    std::string_view op;
    int version;
    bool produces_gradients;
    normkiln_dtype mixed_precision_dtype;  // what the op is forced to under mixed precision
  };
  struct Result;  // {y, node}
  struct Gradients {
    Tensor dx, dweight, dbias;  // that of an absent parameter is absent
  };

  static constexpr Schema schema() { return {detail::name_of(Op), 1, true, NORMKILN_F32}; }

  // Normalises over as many trailing dimensions as the weight has; without one, as the bias has; without both, one.
  NORMKILN_API static Result forward(const BorrowedView &x, const BorrowedView &weight, const BorrowedView &bias,
                                     detail::OptionalEps eps = {}, const normkiln_context *context = nullptr) {
    Tensor y = detail::empty_like(Op, x, context);
    BasicBackward node = forward(x, weight, bias, detail::eps_for(Op, x, eps), y, context);
    return {std::move(y), std::move(node)};
  }
  NORMKILN_API static BasicBackward forward(const BorrowedView &x, const BorrowedView &weight, const BorrowedView &bias,
                                            double eps, const MutableView &y,
                                            const normkiln_context *context = nullptr) {
    return forward(x, weight, bias, eps, y, {}, {}, context);
  }
  // The node borrows the mean and rstd that are given, and has none of its own.
  NORMKILN_API static BasicBackward forward(const BorrowedView &x, const BorrowedView &weight, const BorrowedView &bias,
                                            double eps, const MutableView &y, const MutableView &mean,
                                            const MutableView &rstd, const normkiln_context *context = nullptr) {
    return forward_add(x, {}, weight, bias, eps, y, {}, mean, rstd, context);
  }
  // Normalises x + residual. The node borrows `sum` in place of x.
  NORMKILN_API static BasicBackward forward_add(const View &x, const View &residual, const BorrowedView &weight,
                                                const BorrowedView &bias, double eps, const MutableView &y,
                                                const MutableView &sum, const MutableView &mean = {},
                                                const MutableView &rstd = {},
                                                const normkiln_context *context = nullptr) {
    const int32_t rank = std::max(detail::rank_of((weight ? weight : bias).shape()), 1);
    return {x, residual, weight, bias, rank, eps, y, sum, mean, rstd, context};
  }

  NORMKILN_API Gradients apply(const View &grad_out, const normkiln_context *context = nullptr) const {
    return apply_add(grad_out, {}, context);
  }
  // Each output may be absent.
  NORMKILN_API void apply(const View &grad_out, const MutableView &dx, const MutableView &dweight,
                          const MutableView &dbias, const normkiln_context *context = nullptr) const {
    apply_add(grad_out, {}, dx, dweight, dbias, context);
  }

  // These add `grad_sum`, the gradient that arrives through the sum, into dx.
  NORMKILN_API Gradients apply_add(const View &grad_out, const View &grad_sum,
                                   const normkiln_context *context = nullptr) const {
    Gradients gradients{detail::empty_like(Op, x_, context), detail::empty_like(Op, weight_, context),
                        detail::empty_like(Op, bias_, context)};
    apply_add(grad_out, grad_sum, gradients.dx, gradients.dweight, gradients.dbias, context);
    return gradients;
  }
  NORMKILN_API void apply_add(const View &grad_out, const View &grad_sum, const MutableView &dx,
                              const MutableView &dweight, const MutableView &dbias,
                              const normkiln_context *context = nullptr) const {
    const normkiln_backward_args args = backward_args(grad_out, grad_sum, dx, dweight, dbias);
    detail::check(normkiln_backward(&args, context));
  }

  // Of the workspace for apply_add(), or for apply() if `grad_sum` is absent. CUDA cannot do without one.
  NORMKILN_API size_t workspace_size(const View &grad_out, const View &grad_sum, const MutableView &dx,
                                     const MutableView &dweight, const MutableView &dbias,
                                     const normkiln_context *context) const {
    const normkiln_backward_args args = backward_args(grad_out, grad_sum, dx, dweight, dbias);
    size_t size = 0;
    detail::check(normkiln_backward_workspace_size(&args, context, &size));
    return size;
  }

  // The number of rows, and of columns.
  int64_t outer() const { return detail::count_elements({x_.shape().begin(), x_.shape().end() - normalized_rank_}); }
  int64_t width() const { return detail::count_elements({x_.shape().end() - normalized_rank_, x_.shape().end()}); }
  const Tensor &mean() const { return mean_; }
  const Tensor &rstd() const { return rstd_; }

 private:
  friend class detail::Module<Op>;

  NORMKILN_API BasicBackward(const View &x, const View &residual, View weight, View bias, int32_t normalized_rank,
                             double eps, const MutableView &y, const MutableView &sum, MutableView mean,
                             MutableView rstd, const normkiln_context *context)
      : x_(residual ? View(sum) : x),
        weight_(std::move(weight)),
        bias_(std::move(bias)),
        given_mean_(std::move(mean)),
        given_rstd_(std::move(rstd)),
        normalized_rank_(normalized_rank),
        eps_(eps) {
    normkiln_forward_args args = detail::forward_args(Op, x, residual, y, sum, normalized_rank, eps);
    args.weight = detail::to_c<normkiln_input>(weight_);
    args.bias = detail::to_c<normkiln_input>(bias_);
    size_t unused = 0;
    detail::check(normkiln_forward_workspace_size(&args, context, &unused));  // checks the shapes that size the rest
    if (!x_) detail::refuse(Op, "sum is absent, but the backward needs it");
    if (!residual && y.data() == x.data() && detail::count_elements(x.shape()) > 0) {
      detail::refuse(Op, "y is x, but the backward needs x; expected separate memory");
    }
    if (!given_mean_ && !given_rstd_ && !detail::is_cuda(context)) {
      const Shape rows(x.shape().begin(), x.shape().end() - normalized_rank);
      const normkiln_dtype dtype = x.dtype() == NORMKILN_F64 ? NORMKILN_F64 : NORMKILN_F32;
      if (Op == NORMKILN_LAYER_NORM) mean_ = Tensor(detail::Uninitialized(), rows, dtype);
      rstd_ = Tensor(detail::Uninitialized(), rows, dtype);
    }
    args.mean = mean_ ? detail::owned_to_c<normkiln_output>(mean_) : detail::to_c<normkiln_output>(given_mean_);
    args.rstd = rstd_ ? detail::owned_to_c<normkiln_output>(rstd_) : detail::to_c<normkiln_output>(given_rstd_);
    detail::check(normkiln_forward(&args, context));
  }

  normkiln_backward_args backward_args(const View &grad_out, const View &grad_sum, const MutableView &dx,
                                       const MutableView &dweight, const MutableView &dbias) const {
    normkiln_backward_args args{};
    args.struct_size = sizeof(args);
    args.op = Op;
    args.normalized_rank = normalized_rank_;
    args.eps = eps_;
    args.dy = detail::to_c<normkiln_input>(grad_out);
    args.dsum = detail::to_c<normkiln_input>(grad_sum);
    args.x = detail::to_c<normkiln_input>(x_);
    args.weight = detail::to_c<normkiln_input>(weight_);
    args.mean = mean_ ? detail::owned_to_c<normkiln_input>(mean_) : detail::to_c<normkiln_input>(given_mean_);
    args.rstd = rstd_ ? detail::owned_to_c<normkiln_input>(rstd_) : detail::to_c<normkiln_input>(given_rstd_);
    args.dx = detail::to_c<normkiln_output>(dx);
    args.dweight = detail::to_c<normkiln_output>(dweight);
    args.dbias = detail::to_c<normkiln_output>(dbias);
    return args;
  }

  View x_, weight_, bias_;
  MutableView given_mean_, given_rstd_;
  int32_t normalized_rank_;
  double eps_;
  Tensor mean_, rstd_;
};

template <normkiln_op Op>
struct BasicBackward<Op>::Result {
  Tensor y;
  BasicBackward node;
};

using LayerNormBackward = BasicBackward<NORMKILN_LAYER_NORM>;
using RMSNormBackward = BasicBackward<NORMKILN_RMS_NORM>;

}  // namespace normkiln

#endif

// The errors, views and tensors of the C++ interface. Include <normkiln/normkiln.hpp>.
#ifndef NORMKILN_TENSOR_HPP
#define NORMKILN_TENSOR_HPP

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "normkiln/normkiln.h"

namespace normkiln {

using Shape = std::vector<int64_t>;

class Error : public std::runtime_error {
 public:
  Error(normkiln_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
  normkiln_status status() const { return status_; }

 private:
  normkiln_status status_;
};

class ShapeMismatch : public Error {
 public:
  explicit ShapeMismatch(const std::string &message) : Error(NORMKILN_SHAPE_MISMATCH, message) {}
};

// Not part of the interface.
namespace detail {

inline size_t element_size(normkiln_dtype dtype) {
  if (dtype >= NORMKILN_I8 && dtype <= NORMKILN_E8M0) return 1;
  if (dtype == NORMKILN_F16 || dtype == NORMKILN_BF16) return 2;
  if (dtype == NORMKILN_F32) return 4;
  if (dtype == NORMKILN_F64) return 8;
  throw Error(NORMKILN_INVALID_ARGUMENT,
              "unknown dtype " + std::to_string(dtype) + "; expected f32, f16, bf16, f64, i8, f8e4m3, bool or e8m0");
}

inline std::string to_string(const Shape &shape) {
  std::string text = "(";
  for (const int64_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + ")";
}

inline int64_t count_elements(const Shape &shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > PTRDIFF_MAX / 8) {
      throw Error(NORMKILN_INVALID_ARGUMENT, "shape " + to_string(shape) + " has a negative size, or overflows");
    }
  }
  return count;
}

struct Uninitialized {};

}  // namespace detail

// Memory that someone else owns. Strides count elements; none means dense and row-major. A default view is absent.
template <typename Void>
class BasicView {
  template <typename T>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const T *, T *>;

 public:
  BasicView() = default;
  BasicView(Void *data, normkiln_dtype dtype, Shape shape, Shape strides = {})
      : data_(data), dtype_(dtype), shape_(std::move(shape)), strides_(std::move(strides)) {
    if (strides_.empty() || strides_.size() == shape_.size()) return;
    throw Error(NORMKILN_INVALID_ARGUMENT, "strides " + detail::to_string(strides_) +
                                               " do not have the rank of shape " + detail::to_string(shape_));
  }
  BasicView(Pointer<float> data, Shape shape, Shape strides = {})
      : BasicView(data, NORMKILN_F32, std::move(shape), std::move(strides)) {}
  BasicView(Pointer<double> data, Shape shape, Shape strides = {})
      : BasicView(data, NORMKILN_F64, std::move(shape), std::move(strides)) {}
  BasicView(Pointer<int8_t> data, Shape shape, Shape strides = {})
      : BasicView(data, NORMKILN_I8, std::move(shape), std::move(strides)) {}
  BasicView(Pointer<bool> data, Shape shape, Shape strides = {})
      : BasicView(data, NORMKILN_BOOL, std::move(shape), std::move(strides)) {}
  template <typename Other, typename = std::enable_if_t<std::is_const_v<Void> && !std::is_const_v<Other>>>
  BasicView(const BasicView<Other> &other) : BasicView(other.data(), other.dtype(), other.shape(), other.strides()) {}

  explicit operator bool() const { return dtype_ != 0; }
  Void *data() const { return data_; }
  normkiln_dtype dtype() const { return dtype_; }
  const Shape &shape() const { return shape_; }
  const Shape &strides() const { return strides_; }

 private:
  Void *data_ = nullptr;
  normkiln_dtype dtype_{};
  Shape shape_, strides_;
};

using View = BasicView<const void>;
using MutableView = BasicView<void>;

// A dense tensor on the CPU that owns its elements, so a copy copies them. A default tensor is absent.
class Tensor {
 public:
  Tensor() = default;
  // Filled with zeros.
  explicit Tensor(Shape shape, normkiln_dtype dtype = NORMKILN_F32)
      : Tensor(detail::Uninitialized(), std::move(shape), dtype) {
    std::memset(data(), 0, bytes());
  }
  Tensor(detail::Uninitialized /*tag*/, Shape shape, normkiln_dtype dtype) : shape_(std::move(shape)), dtype_(dtype) {
    data_.reset(::operator new(bytes(), kAlignment));
  }
  Tensor(const Tensor &other) {
    if (!other) return;
    *this = Tensor(detail::Uninitialized(), other.shape_, other.dtype_);
    std::memcpy(data(), other.data(), bytes());
  }
  Tensor(Tensor &&) noexcept = default;
  Tensor &operator=(const Tensor &other) {
    if (this != &other) *this = Tensor(other);
    return *this;
  }
  Tensor &operator=(Tensor &&) noexcept = default;
  ~Tensor() = default;

  explicit operator bool() const { return data_ != nullptr; }
  normkiln_dtype dtype() const { return data_ ? dtype_ : normkiln_dtype{}; }
  const Shape &shape() const { return shape_; }
  int64_t size() const { return data_ ? detail::count_elements(shape_) : 0; }

  // T is void, or the type of an element: float, double, or for the other dtypes any type of their size.
  template <typename T = void>
  const T *data() const {
    if constexpr (!std::is_void_v<T>) {
      if (data_ && (sizeof(T) != detail::element_size(dtype_) || (sizeof(T) > 2 && !std::is_floating_point_v<T>))) {
        throw Error(NORMKILN_INVALID_ARGUMENT, "data<T>(): T is not the type of the tensor's elements");
      }
    }
    return static_cast<const T *>(data_.get());
  }
  template <typename T = void>
  T *data() {
    return const_cast<T *>(std::as_const(*this).data<T>());
  }

  operator View() const { return {data(), dtype(), shape_}; }
  operator MutableView() & { return {data(), dtype(), shape_}; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void *memory) const { ::operator delete(memory, kAlignment); }
  };

  size_t bytes() const { return static_cast<size_t>(detail::count_elements(shape_)) * detail::element_size(dtype_); }

  Shape shape_;
  normkiln_dtype dtype_{};
  std::unique_ptr<void, Free> data_;
};

// A view that is kept after the call, and so cannot be made from a temporary Tensor.
class BorrowedView : public View {
 public:
  using View::View;
  BorrowedView() = default;
  BorrowedView(View view) : View(std::move(view)) {}
  BorrowedView(const Tensor &tensor) : View(tensor.data(), tensor.dtype(), tensor.shape()) {}
  BorrowedView(Tensor &&) = delete;
};

}  // namespace normkiln

#endif

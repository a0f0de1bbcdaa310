// One call of any entry on torch's tensors, with torch's memory, threads and stream.
#pragma once

#include <memory>

#include "python/native/registry.h"
#include "python/native/torch/tensor.h"

namespace normkiln::python {

struct Refusal {
  normkiln_status status = NORMKILN_OK;
  const char *why = nullptr;

  explicit operator bool() const { return status != NORMKILN_OK; }
};

// Tensors and scalars go by their indices in the entry's signature.
class Call {
 public:
  explicit Call(KnownEntry &op) : op_(op), entry_(op.entry), args_(entry_) {}
  Call(const Call &) = delete;
  Call &operator=(const Call &) = delete;
  ~Call();

  // An input, or for an output the tensor whose shape and dtype it takes. A column output needs one, or a shape_like.
  void set_tensor(int index, const View &tensor);
  void set_scalar(int index, double value) { args_.set_scalar(index, value); }

  // The first element tensor that has the op's dtype. A backward may go without x.
  normkiln_input first() const { return args_.tensor(first_); }
  bool on_cpu() const { return device_.type == torch.cpu; }
  bool has_column_of_other_dtype() const;
  const char *parameters() const;  // as a shape file says it

  // Allocates the wanted outputs, computes them, and counts the call. Those `in_place` are written where set_tensor()
  // has them. Throws if the device fails.
  Refusal run(TensorSet wanted, TensorSet in_place = {});

  // After run().
  int64_t rows() const { return rows_; }
  int64_t width() const { return width_; }
  TensorHandle output(int index) const { return handles_[index]; }
  Value release(int output);  // an undefined tensor if it was not wanted

  Shape normalized_shape;
  Order order;               // of the element outputs
  bool narrow_rows = false;  // row outputs have the op's dtype, and not the arithmetic's

 private:
  const char *check() const;
  Refusal allocate_output(int index);
  bool make(int index, normkiln_input &tensor, Order in_memory = {});
  void align(int input);
  void spread(int element);
  void flatten(int row);
  std::span<float> copy_of(int row);
  Refusal launch();

  KnownEntry &op_;
  const Entry &entry_;
  Args args_;
  int first_ = 0;
  Device device_;
  bool devices_differ_ = false;
  int64_t rows_ = 0, width_ = 0;

  TensorSet given_, strided_, misaligned_;
  TensorSet owned_;   // outputs, and the copies that stand in for inputs
  TensorSet copied_;  // rows in 16 bits
  std::array<TensorHandle, internal::kMostTensors> handles_;
  TensorHandle workspace_ = nullptr;

  std::array<int64_t, NORMKILN_MAX_RANK> row_shape_, grouped_shape_, spread_strides_;
  std::array<normkiln_input, internal::kMostTensors> originals_;  // of the copied rows
  std::array<float, 512> few_copies_;
  std::unique_ptr<float[]> many_copies_;
};

}  // namespace normkiln::python

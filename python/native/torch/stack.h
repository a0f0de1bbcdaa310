// The arguments of a boxed operator. Reading them takes nothing, so that they can still go to another operator.
#pragma once

#include <array>
#include <bit>

#include "python/native/torch/tensor.h"

namespace normkiln::python {

class Stack {
 public:
  explicit Stack(Value *values) : next_(values), values_(values) {}

  // Each of these reads the next argument.
  View tensor() { return View(own(tensors_, *next_++)); }
  View optional_tensor() {
    const Value *value = own(optionals_, *next_++);
    return value != nullptr ? View(own(tensors_, *value)) : View();
  }
  double number() { return std::bit_cast<double>(*next_++); }
  double optional_number(double otherwise) {
    const Value *value = own(optionals_, *next_++);
    return value != nullptr ? std::bit_cast<double>(*value) : otherwise;
  }

  // Empty if it is longer than any shape that we take.
  Shape shape() {
    const size_t size = read_list(sizes_);
    return {sizes_.data(), size};
  }

  // A list of bools, the first in the lowest bit.
  uint32_t mask() {
    std::array<int64_t, 32> items;
    uint32_t bits = 0;
    for (size_t i = read_list(items); i-- > 0;) bits = (bits << 1) | ((items[i] & 0xff) != 0 ? 1 : 0);
    return bits;
  }

  // Takes the next result. The arguments cannot be handed on after that.
  void give(Value result) { *values_++ = result; }

  // Ends the call with an operator of the same signature, which takes over the arguments. Returns whether it ran.
  bool hand_to(const char *name) {
    tensors_.forget();
    optionals_.forget();
    lists_.forget();
    return torch.call_dispatcher(name, "", values_, kTorchVersion) == 0;
  }

 private:
  template <typename Handle>
  static Handle own(Owned<Handle> &owned, Value value) {
    return owned.add(std::bit_cast<Handle>(value));
  }

  size_t read_list(std::span<int64_t> items) {
    const auto list = own(lists_, *next_++);
    size_t size = 0;
    if (torch.list_size(list, &size) != 0 || size > items.size()) return 0;
    for (size_t i = 0; i < size; i++) torch.list_get_item(list, i, reinterpret_cast<Value *>(&items[i]));
    return size;
  }

  Value *next_, *values_;
  Owned<TensorHandle> tensors_{torch.delete_tensor_object};
  Owned<Value *> optionals_{torch.delete_stable_ivalue};
  Owned<ListHandle> lists_{torch.delete_list};
  std::array<int64_t, NORMKILN_MAX_RANK> sizes_;
};

}  // namespace normkiln::python

#include "python/native/torch/operators.h"

#include <cfloat>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "python/native/torch/call.h"
#include "python/native/torch/schemas.h"
#include "python/native/torch/stock.h"

namespace normkiln::python {
namespace {

// Returns whether each tensor that the schema requires is there.
bool read_arguments(const Operator &op, Stack &stack, Call &call, TensorSet &wanted) {
  bool complete = true;
  uint32_t mask = ~0U;
#pragma GCC unroll 8
  for (const Argument &argument : op.arguments()) {
    switch (argument.type) {
      case Type::kTensor:
      case Type::kOptionalTensor: {
        const View tensor = argument.type == Type::kTensor ? stack.tensor() : stack.optional_tensor();
        complete &= tensor.present() || argument.type == Type::kOptionalTensor;
        if (argument.index >= 0) call.set_tensor(argument.index, tensor);
        if (argument.gradient >= 0) call.set_tensor(argument.gradient, tensor);
        break;
      }
      case Type::kShape:
        call.normalized_shape = stack.shape();
        break;
      case Type::kNumber:
        call.set_scalar(0, stack.number());
        break;
      case Type::kOptionalNumber:
        call.set_scalar(0, stack.optional_number(call.first().dtype == NORMKILN_F64 ? DBL_EPSILON : FLT_EPSILON));
        break;
      case Type::kMask:
        mask = stack.mask();
    }
  }
  for (size_t i = 0; i < op.result_count; i++) wanted.add(op.results()[i], (mask >> i & 1) != 0);
  return complete;
}

// Flattened, so that the compiler unrolls the loop over the schema.
template <size_t kIndex>
[[gnu::flatten]] void boxed(Value *values, uint64_t /*arguments*/, uint64_t /*results*/) {
  constexpr const Operator &op = kOperators[kIndex];
  constexpr const Signature &signature = kNormEntries[op.entry].signature;
  Stack stack(values);
  Call call(known_entry(op.entry));
  TensorSet wanted;
  // Torch gives a backward no eps, so absent statistics could not be computed again. It has its own ideas of those of
  // empty tensors.
  const bool is_usual = read_arguments(op, stack, call, wanted) && product(sizes_of(call.first())) > 0;
  // It mixes dtypes only in LayerNorm on the CPU, and keeps its statistics in the parameters' dtype there.
  const bool may_mix = signature.op == NORMKILN_LAYER_NORM && call.on_cpu(), mixed = call.has_column_of_other_dtype();
  call.narrow_rows = may_mix && !mixed && internal::size_of(call.first().dtype) == 2;
  const normkiln_status status = is_usual && (may_mix || !mixed) ? call.run(wanted).status : NORMKILN_INVALID_ARGUMENT;
  if (status != NORMKILN_OK) return run_stock(op.name, stack, status);
  for (const int result : op.results()) stack.give(call.release(result));
  if (signature.op == NORMKILN_LAYER_NORM && signature.pass == Pass::kBackward && torch.grad_mode_is_enabled())
    torch.call_dispatcher("normkiln::mend_third_derivative", "", nullptr, kTorchVersion);
}

}  // namespace

PyObject *set_kernel(PyObject * /*module*/, PyObject *arguments) {
  constexpr std::array<BoxedKernel, kOperators.size()> kKernels = {boxed<0>, boxed<1>, boxed<2>, boxed<3>};
  static std::map<std::pair<std::string, std::string>, LibraryHandle> libraries;
  const char *name = nullptr, *key = nullptr;
  int registered = 0;
  if (PyArg_ParseTuple(arguments, "ssp", &name, &key, &registered) == 0) return nullptr;
  const size_t index = std::ranges::find(kOperators, std::string_view(name), &Operator::name) - kOperators.begin();
  LibraryHandle &library = libraries[{name, key}];
  if (library != nullptr) torch.delete_library_object(std::exchange(library, nullptr));
  if (registered != 0 && (torch.library_init_impl("aten", key, "normkiln", 0, &library) != 0 ||
                          torch.library_impl(library, name, kKernels.at(index), kTorchVersion) != 0)) {
    throw std::runtime_error(std::string("torch refuses a ") + key + " kernel for aten::" + name);
  }
  Py_RETURN_NONE;
}

}  // namespace normkiln::python

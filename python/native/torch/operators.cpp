#include "python/native/torch/operators.h"

#include <cfloat>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "python/native/lists.h"
#include "python/native/torch/call.h"
#include "python/native/torch/op_file.h"
#include "python/native/torch/schemas.h"
#include "python/native/torch/stock.h"

namespace normkiln::python {
namespace {

// Returns whether each tensor that the schema requires is there.
bool read_arguments(const Operator &op, Stack &stack, Call &call, TensorSet &wanted) {
  bool complete = true;
#pragma GCC unroll 10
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
        call.set_scalar(argument.index, stack.number());
        break;
      case Type::kOptionalNumber:
        call.set_scalar(argument.index,
                        stack.optional_number(call.first().dtype == NORMKILN_F64 ? DBL_EPSILON : FLT_EPSILON));
        break;
      case Type::kMask:
        wanted = {};
        for (uint32_t mask = stack.mask(); const int result : op.results()) {
          wanted.add(result, (mask & 1) != 0);
          mask >>= 1;
        }
    }
  }
  return complete;
}

// Returns null, or why it did not run.
const char *run_operator(const Operator &op, Stack &stack) {
  Call call(op.entry);
  TensorSet wanted = op.outputs;
  // Torch gives a backward no eps, so absent statistics could not be computed again.
  if (!read_arguments(op, stack, call, wanted)) return "a required tensor is absent";
  const normkiln_input x = call.first();
  call.channels_first = op.form == Form::kLayerNorm2d;

  // Torch mixes dtypes only in LayerNorm on the CPU, and keeps its statistics in the parameters' dtype there.
  if (op.stock != nullptr) {
    const bool may_mix = op.form == Form::kLayerNorm && call.on_cpu(), mixed = call.has_column_of_other_dtype();
    if (mixed && !may_mix) return "torch decides on mixed dtypes";
    if (product(sizes_of(x)) == 0) return "torch has its own ideas of the statistics of empty tensors";
    call.narrow_rows = may_mix && !mixed && x.dtype != internal::compute_dtype(x.dtype);
  }
  if (const char *why = call.run(wanted)) return why;

  const Shape leading = sizes_of(x).first(x.rank - call.normalized_shape.size());
  note({op.form, op.entry.signature.pass == Pass::kBackward, x.dtype, call.rows(), call.width(),
        call.channels_first && !leading.empty() ? product(leading.subspan(1)) : 0, call.parameters(),
        op.entry.signature.pass == Pass::kForward && (wanted & op.entry.signature.rows).empty()});
  for (const int result : op.results()) stack.give(call.release(result));
  return nullptr;
}

// Flattened, so that the compiler unrolls the loop over the schema.
template <size_t kIndex>
[[gnu::flatten]] void boxed(Value *values, uint64_t /*arguments*/, uint64_t /*results*/) {
  constexpr const Operator &op = kOperators[kIndex];
  Stack stack(values);
  const char *why = run_operator(op, stack);
  if (why == nullptr) {
    if (op.form == Form::kLayerNorm && op.entry.signature.pass == Pass::kBackward && torch.grad_mode_is_enabled())
      torch.call_dispatcher("normkiln::mend_third_derivative", "", nullptr, kTorchVersion);
    return;
  }
  if (op.stock == nullptr) throw std::runtime_error(std::string("normkiln: ") + why);
  run_stock(op.stock, stack);
}

template <size_t... kIndices>
std::map<std::string, BoxedKernel> kernels_by_name(std::index_sequence<kIndices...> /*indices*/) {
  return {{kOperators[kIndices].name, boxed<kIndices>}...};
}

PyObject *describe_operator(const Operator &op) {
  const auto argument = [](const Argument &a) { return Py_BuildValue("ss", name_of(a.type), a.name); };
  const auto result = [&](int index) { return PyUnicode_FromString(op.entry.signature.tensors[index].name); };
  return Py_BuildValue("sNN", op.name, list_of(op.arguments(), argument), list_of(op.results(), result));
}

}  // namespace

PyObject *describe_operators(PyObject * /*module*/, PyObject * /*unused*/) {
  return list_of(kOperators, describe_operator);
}

void set_kernel(const char *name, const char *key, bool registered) {
  static const std::map kernels = kernels_by_name(std::make_index_sequence<kOperators.size()>());
  static std::map<std::pair<std::string, std::string>, LibraryHandle> libraries;

  LibraryHandle &library = libraries[{name, key}];
  if (registered == (library != nullptr)) return;
  if (!registered) {
    torch.delete_library_object(std::exchange(library, nullptr));
    return;
  }
  const std::string space(name, std::string_view(name).find(':'));
  if ((key == std::string_view("CUDA") && torch.get_current_cuda_stream == nullptr) ||
      torch.library_init_impl(space.c_str(), key, "normkiln", 0, &library) != 0 ||
      torch.library_impl(library, name, kernels.contains(name) ? kernels.at(name) : run_op_file, kTorchVersion) != 0) {
    throw std::runtime_error(std::string("torch refuses a ") + key + " kernel for " + name);
  }
}

}  // namespace normkiln::python

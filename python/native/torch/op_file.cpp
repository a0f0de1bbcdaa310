#include "python/native/torch/op_file.h"

#include <stdexcept>
#include <string>

#include "python/native/registry.h"
#include "python/native/torch/call.h"
#include "python/native/torch/stack.h"
#include "python/native/torch/usage.h"

namespace normkiln::python {

void run_op_file(Value *values, uint64_t arguments, uint64_t results) {
  Stack stack(values);
  const int64_t number = stack.integer(), rank = stack.integer(), mask = stack.integer();
  KnownEntry &op = known_entry(number);
  const Signature &signature = op.entry.signature;
  const bool backward = signature.pass == Pass::kBackward;
  if (arguments != 3 + op.inputs.size() || results != op.outputs.size()) {
    throw std::runtime_error(std::string("normkiln: this is not the operator of ") + signature.name);
  }

  Call call(op.entry);
  for (const auto &[operand, index] : op.inputs) {
    if (operand->kind == Kind::kScalar) {
      call.set_scalar(index, stack.number());
    } else {
      call.set_tensor(index, backward || operand->optional ? stack.optional_tensor() : stack.tensor());
    }
  }
  TensorSet wanted;
  for (size_t i = 0; i < results; i++) wanted.add(op.outputs[i].index, (mask >> i & 1) != 0);
  const normkiln_input x = call.first();
  if (rank > 0 && rank <= x.rank) call.normalized_shape = sizes_of(x).last(rank);
  if (const char *why = call.run(wanted)) throw std::runtime_error(std::string("normkiln: ") + why);

  note({Form::kOpFile, backward, x.dtype, call.rows(), call.width(), 0, call.parameters(), false, number});
  for (const Field &output : op.outputs) stack.give(call.release(output.index));
}

}  // namespace normkiln::python

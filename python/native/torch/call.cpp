#include "python/native/torch/call.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "python/native/torch/huge_pages.h"
#include "python/native/torch/statistics.h"
#include "python/native/torch/usage.h"
#include "runtime/call/error.h"

namespace normkiln::python {
namespace {

constexpr Refusal kNoMemory = {NORMKILN_OUT_OF_MEMORY, "cannot allocate the results"};

void run_on_torch_threads(void * /*pool*/, int32_t tasks, normkiln_task task, void *closure) {
  auto each = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) task(closure, static_cast<int32_t>(i));
  };
  torch.parallel_for(
      0, tasks, 1, [](int64_t begin, int64_t end, void *f) { (*static_cast<decltype(each) *>(f))(begin, end); }, &each);
}

Refusal refusal(normkiln_status status) {
  if (status == NORMKILN_DEVICE_ERROR) throw std::runtime_error(std::string("normkiln: ") + internal::own_error());
  return {status, status == NORMKILN_OK ? nullptr : internal::own_error()};
}

}  // namespace

Call::~Call() {
  for (const int i : owned_) torch.delete_tensor_object(handles_[i]);
  if (workspace_ != nullptr) torch.delete_tensor_object(workspace_);
}

void Call::set_tensor(int index, const View &tensor) {
  if (!tensor.present()) return;
  if (given_.empty()) device_ = tensor.device;
  devices_differ_ |= tensor.device != device_;
  const Operand &operand = entry_.signature.tensors[index];
  if ((index == 0 || !given_.has(first_)) && operand.kind == Kind::kElement && operand.dtype == DtypeRule::kOp)
    first_ = index;
  given_.add(index);
  strided_.add(index, tensor.strides != nullptr);
  misaligned_.add(index, (reinterpret_cast<uintptr_t>(tensor.data) & (internal::size_of(tensor.dtype) - 1)) != 0);
  args_.set_tensor(index, tensor);
}

bool Call::has_column_of_other_dtype() const {
  bool found = false;
  for (const int i : entry_.signature.columns &given_) found |= args_.tensor(i).dtype != first().dtype;
  return found;
}

const char *Call::parameters() const {
  const TensorSet columns = entry_.signature.columns & entry_.signature.inputs;
  if (!columns.empty() && (columns & given_).empty()) return "none";
  return internal::size_of(first().dtype) > 2 || has_column_of_other_dtype() ? "f32" : "same";
}

Refusal Call::run(TensorSet wanted, TensorSet in_place) {
  if (const char *why = check()) return {NORMKILN_INVALID_ARGUMENT, why};
  const Signature &signature = entry_.signature;
  const Shape leading = sizes_of(first()).first(first().rank - normalized_shape.size());
  rows_ = product(leading);
  width_ = product(normalized_shape);
  args_.set_normalized_rank(static_cast<int32_t>(normalized_shape.size()));
  if (!(signature.rows & wanted).empty()) {
    for (int d = 0; d < first().rank; d++) row_shape_[d] = d < std::ssize(leading) ? leading[d] : 1;
  }

  for (const int i : (signature.outputs() & given_) - wanted - in_place) args_.set_tensor(i, {});
  for (const int i : wanted) {
    if (const Refusal why = allocate_output(i)) return why;
  }
  const TensorSet inputs = signature.inputs & given_ & signature.used_in[first().dtype - 1];
  if (on_cpu()) {
    for (const int i : inputs &misaligned_) align(i);
    for (const int i : (signature.elements & inputs & strided_) - misaligned_) spread(i);
  }
  if (entry_.table == nullptr) {
    for (const int i : signature.rows &((inputs - strided_) | wanted)) flatten(i);
  }

  for (const int i : copied_ &inputs) widen(originals_[i], copy_of(i));
  HugePages huge_pages;
  for (const int i : on_cpu() ? signature.elements &wanted : TensorSet()) huge_pages.request(args_.tensor(i));
  if (const Refusal why = launch()) return why;
  for (const int i : copied_ &wanted) narrow(copy_of(i), originals_[i]);
  note(op_, *this, wanted | in_place);
  return {};
}

Value Call::release(int output) {
  if (!owned_.has(output)) torch.new_uninitialized_tensor(&handles_[output]);
  owned_ = owned_ - TensorSet{uint32_t{1} << output};
  return std::bit_cast<Value>(handles_[output]);
}

// What normkiln itself cannot know to check.
const char *Call::check() const {
  const normkiln_input x = first();
  if (!given_.has(first_) || x.dtype > NORMKILN_F64) return "x is not float32, float16, bfloat16 or float64";
  if (x.rank > NORMKILN_MAX_RANK) return "x has more than 64 dimensions";
  const size_t rank = normalized_shape.size();
  if (rank == 0 || rank > sizes_of(x).size() || !std::ranges::equal(normalized_shape, sizes_of(x).last(rank))) {
    return "normalized_shape is not the end of x's shape";
  }
  return devices_differ_ ? "the tensors are on different devices" : nullptr;
}

Refusal Call::allocate_output(int index) {
  const Operand &operand = entry_.signature.tensors[index];
  const int like = given_.has(index) ? index : operand.shape_like;
  const bool has_like = like >= 0 && given_.has(like);
  normkiln_input tensor = has_like ? args_.tensor(like) : first();
  if (!has_like) {
    if (operand.kind == Kind::kColumn) return {NORMKILN_INVALID_ARGUMENT, "an absent parameter has no gradient"};
    const bool is_row = operand.kind == Kind::kRow;
    if (is_row) tensor.shape = row_shape_.data();
    if (operand.kind == Kind::kGroup) {
      tensor.rank -= static_cast<int32_t>(normalized_shape.size()) - 1;
      std::copy_n(tensor.shape, tensor.rank, grouped_shape_.begin());
      grouped_shape_[tensor.rank - 1] = entry_.signature.width_of(index, width_);
      tensor.shape = grouped_shape_.data();
    }
    if (!(is_row && narrow_rows)) tensor.dtype = operand.dtype_in_kernel(tensor.dtype);
  }
  if (!make(index, tensor, operand.kind == Kind::kElement ? order : Order())) return kNoMemory;
  args_.set_tensor(index, tensor);
  return {};
}

bool Call::make(int index, normkiln_input &tensor, Order in_memory) {
  handles_[index] = allocate(tensor, device_, in_memory);
  owned_.add(index, handles_[index] != nullptr);
  return handles_[index] != nullptr;
}

// Parameters that are mapped from a file can lie at any address, as those of GPT-2's safetensors do.
[[gnu::noinline]] void Call::align(int input) {
  normkiln_input tensor = args_.tensor(input);
  int64_t reach = product(sizes_of(tensor));
  if (reach == 0) return;
  if (tensor.strides != nullptr) {  // torch's are never negative
    reach = 1;
    for (int d = 0; d < tensor.rank; d++) reach += (tensor.shape[d] - 1) * tensor.strides[d];
  }
  normkiln_input copy = {nullptr, tensor.dtype, 1, &reach, nullptr};
  if (!make(input, copy)) return;
  std::memcpy(const_cast<void *>(copy.data), tensor.data, reach * internal::size_of(tensor.dtype));
  tensor.data = copy.data;
  args_.set_tensor(input, tensor);
}

// The dy of y.sum() is one value with strides of 0. As one dense row that is repeated, it needs no copy for each block.
[[gnu::noinline]] void Call::spread(int element) {
  const normkiln_input given = args_.tensor(element);
  const Shape sizes = sizes_of(given);
  if (std::count(given.strides, given.strides + given.rank, 0) != given.rank) return;
  if (given.data == nullptr || rows_ == 0 || !std::ranges::equal(sizes, sizes_of(first()))) return;
  normkiln_input row = {nullptr, given.dtype, 1, &width_, nullptr};
  if (!make(element, row)) return;
  auto *bytes = static_cast<std::byte *>(const_cast<void *>(row.data));
  const int size = internal::size_of(given.dtype);
  for (int64_t i = 0; i < width_; i++) std::memcpy(bytes + (i * size), given.data, size);
  for (int d = 0; d < given.rank; d++) {
    spread_strides_[d] = d < given.rank - std::ssize(normalized_shape) ? 0 : product(sizes.subspan(d + 1));
  }
  args_.set_tensor(element, {row.data, given.dtype, given.rank, given.shape, spread_strides_.data()});
}

// Torch takes a value for each row in any shape, and on the CPU in 16 bits too.
void Call::flatten(int row) {
  const normkiln_input given = args_.tensor(row);
  if (given_.has(row) && product(sizes_of(given)) != rows_) return;
  if (on_cpu() && can_widen(given.dtype)) {
    copied_.add(row);
    originals_[row] = given;
    args_.set_tensor(row, {copy_of(row).data(), NORMKILN_F32, 1, &rows_, nullptr});
  } else {
    args_.set_tensor(row, {given.data, given.dtype, 1, &rows_, nullptr});
  }
}

// Each copied row has its place after those before it. There is room for all of the signature's.
std::span<float> Call::copy_of(int row) {
  if (row == *copied_ && !many_copies_) {
    const int64_t floats = rows_ * entry_.signature.rows.size();
    if (floats > std::ssize(few_copies_)) many_copies_ = std::make_unique_for_overwrite<float[]>(floats);
  }
  float *place = many_copies_ ? many_copies_.get() : few_copies_.data();
  for ([[maybe_unused]] const int earlier : copied_.before(row)) place += rows_;
  return {place, static_cast<size_t>(rows_)};
}

Refusal Call::launch() {
  normkiln_context context{};
  context.struct_size = sizeof(context);
  if (on_cpu()) {
    uint32_t threads = 1;
    torch.get_num_threads(&threads);
    context.threads = threads;
    context.parallel_for = run_on_torch_threads;
  } else {
    context.device = NORMKILN_CUDA;
    context.device_index = device_.index;
    if (device_.type != torch.cuda || torch.get_current_cuda_stream == nullptr ||
        torch.get_current_cuda_stream(device_.index, &context.stream) != 0)
      return {NORMKILN_UNSUPPORTED, "torch has no CUDA stream for this device"};
    if (const Refusal why = refusal(entry_.workspace_size(args_.data(), &context, &context.workspace_size))) return why;
    // Torch reuses this memory only behind the work of the current stream.
    const auto floats = static_cast<int64_t>((context.workspace_size + sizeof(float) - 1) / sizeof(float));
    normkiln_input workspace = {nullptr, NORMKILN_F32, 1, &floats, nullptr};
    if (floats > 0) workspace_ = allocate(workspace, device_);
    if (floats > 0 && workspace_ == nullptr) return kNoMemory;
    context.workspace = const_cast<void *>(workspace.data);
  }
  return refusal(entry_.run(args_.data(), &context));
}

}  // namespace normkiln::python

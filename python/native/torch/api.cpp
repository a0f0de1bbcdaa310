#include "python/native/torch/api.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace normkiln::python {

TorchApi torch;

PyObject *load_torch(PyObject * /*module*/, PyObject *file) {
  const char *path = PyBytes_AsString(file);
  if (path == nullptr) return nullptr;
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) throw std::runtime_error(std::string(path) + " is not a loaded shared object");
  const auto try_find = [&]<typename Function>(Function &function, const char *name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  const auto find = [&](auto &function, const char *name) {
    if (!try_find(function, name)) throw std::runtime_error(std::string("this torch has no ") + name);
  };
  const auto constant = [&](const char *name) {
    int32_t (*function)() = nullptr;
    find(function, name);
    return function();
  };

  find(torch.is_defined, "aoti_torch_is_defined");
  find(torch.get_dim, "aoti_torch_get_dim");
  find(torch.get_sizes, "aoti_torch_get_sizes");
  find(torch.get_strides, "aoti_torch_get_strides");
  find(torch.get_dtype, "aoti_torch_get_dtype");
  find(torch.get_device_type, "aoti_torch_get_device_type");
  find(torch.get_device_index, "aoti_torch_get_device_index");
  find(torch.get_const_data_ptr, "torch_get_const_data_ptr");
  find(torch.empty_strided, "aoti_torch_empty_strided");
  find(torch.new_uninitialized_tensor, "aoti_torch_new_uninitialized_tensor");
  find(torch.new_tensor_handle, "aoti_torch_new_tensor_handle");
  find(torch.grad_mode_is_enabled, "aoti_torch_grad_mode_is_enabled");
  find(torch.delete_tensor_object, "aoti_torch_delete_tensor_object");
  find(torch.list_size, "torch_list_size");
  find(torch.list_get_item, "torch_list_get_item");
  find(torch.delete_list, "torch_delete_list");
  find(torch.get_num_threads, "torch_get_num_threads");
  find(torch.parallel_for, "torch_parallel_for");
  find(torch.call_dispatcher, "torch_call_dispatcher");
  find(torch.library_init_impl, "aoti_torch_library_init_impl");
  find(torch.library_impl, "torch_library_impl");
  find(torch.delete_library_object, "aoti_torch_delete_library_object");
  try_find(torch.get_current_cuda_stream, "aoti_torch_get_current_cuda_stream");
  try_find(torch.tensor_from_pyobject, "torch_tensor_from_pyobject");
  if (!try_find(torch.tensor_to_pyobject, "torch_tensor_to_pyobject"))
    find(torch.private_wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE");
  // Before 2.13, an optional's value came from plain `new`.
  if (!try_find(torch.delete_stable_ivalue, "torch_delete_stable_ivalue")) {
    torch.delete_stable_ivalue = [](Value *value) {
      delete value;
      return 0;
    };
  }
  const std::array names = {"float32", "float16", "bfloat16", "float64", "int8", "float8_e4m3fn", "bool"};
  for (size_t i = 0; i < names.size(); i++)
    torch.dtypes[i] = constant((std::string("aoti_torch_dtype_") + names[i]).c_str());
  torch.dtypes.back() = 44;  // float8_e8m0fnu, for which 2.10 has no function. Saved models fix these numbers
  torch.cpu = constant("aoti_torch_device_type_cpu");
  torch.cuda = constant("aoti_torch_device_type_cuda");
  Py_RETURN_NONE;
}

}  // namespace normkiln::python

#include "python/native/torch/usage.h"

#include <map>
#include <mutex>
#include <tuple>

#include "python/native/lists.h"

namespace normkiln::python {
namespace {

// As _native.pyi has it.
using Use = std::tuple<int64_t, const char *, int64_t, int64_t, int64_t, const char *, int>;

thread_local bool is_unnoted = false;
std::atomic<int> watchers;
std::mutex uses_mutex;
std::map<Use, int64_t> uses;

[[gnu::noinline]] void keep(const KnownEntry &op, const Call &call, TensorSet written) {
  const normkiln_input x = call.first();
  const Signature &signature = op.entry.signature;
  const bool is_norm = op.entry.table == nullptr;
  const int64_t step = is_norm && x.strides != nullptr ? x.strides[x.rank - 1] : 0;
  const bool lacks_statistics = is_norm && signature.pass == Pass::kForward && (written & signature.rows).empty();
  const std::scoped_lock lock(uses_mutex);
  uses[{op.number, internal::name_of(x.dtype), call.rows(), call.width(),
        step > 1 && call.rows() % step == 0 ? step : 0, call.parameters(), lacks_statistics}]++;
}

}  // namespace

void note(KnownEntry &op, const Call &call, TensorSet written) {
  if (is_unnoted) return;
  op.torch_calls.fetch_add(1, std::memory_order_relaxed);
  if (watchers.load(std::memory_order_relaxed) != 0) keep(op, call, written);
}

PyObject *stop_noting(PyObject * /*module*/, PyObject * /*unused*/) {
  is_unnoted = true;
  Py_RETURN_NONE;
}

PyObject *entry_calls(PyObject * /*module*/, PyObject *number) {
  return PyLong_FromLong(known_entry(PyLong_AsLong(number)).torch_calls);
}

PyObject *watch_shapes(PyObject * /*module*/, PyObject *change) {
  std::unique_lock lock(uses_mutex);
  const std::map so_far = uses;
  watchers += change == Py_True ? 1 : -1;
  if (watchers == 0) uses.clear();
  lock.unlock();
  return list_of(so_far, [](const auto &seen) {
    return std::apply([&](auto... parts) { return Py_BuildValue("(lslllsi)l", parts..., seen.second); }, seen.first);
  });
}

}  // namespace normkiln::python

#include "python/native/torch/usage.h"

#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "python/native/lists.h"
#include "python/native/registry.h"

namespace normkiln::python {
namespace {

thread_local bool is_unnoted = false;
std::array<std::atomic<int64_t>, 2 * static_cast<size_t>(Form::kOpFile)> counts;
std::atomic<int> watchers;
std::mutex uses_mutex;
std::map<Use, int64_t> uses;

[[gnu::noinline]] void keep(const Use &use) {
  const std::scoped_lock lock(uses_mutex);
  uses[use]++;
}

}  // namespace

void note(const Use &use) {
  if (is_unnoted) return;
  std::atomic<int64_t> &count = use.form == Form::kOpFile
                                    ? known_entry(use.entry).torch_calls
                                    : counts[(2 * static_cast<int>(use.form)) + (use.backward ? 1 : 0)];
  count.fetch_add(1, std::memory_order_relaxed);
  if (watchers.load(std::memory_order_relaxed) != 0) keep(use);
}

PyObject *stop_noting(PyObject * /*module*/, PyObject * /*unused*/) {
  is_unnoted = true;
  Py_RETURN_NONE;
}

PyObject *call_counts(PyObject * /*module*/, PyObject * /*unused*/) { return list_of(counts, PyLong_FromLong); }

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
    const auto &[u, count] = seen;
    return Py_BuildValue("(iiillliil)l", u.form, u.backward, u.dtype, u.rows, u.width, u.pixels, u.parameters,
                         u.lacks_statistics, u.entry, count);
  });
}

}  // namespace normkiln::python

#include "generators/spec/kernel_list.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace normkiln::compiler {
namespace {

using std::ranges::count;
using KernelsByFamily = std::map<int64_t, std::vector<KernelSpec>>;

// Whether `a` takes every call that `b` does.
bool covers(const Conditions &a, const Conditions &b) {
  const bool are_leaders = a.target == Target::kCuda && !is_follower(a) && !is_follower(b);  // a width has only one
  return family_of(a) == family_of(b) && (a.gpus & b.gpus) == b.gpus && a.width.contains(b.width.min) &&
         a.width.contains(b.width.max) &&
         (are_leaders || (a.rows.contains(b.rows.min) && a.rows.contains(b.rows.max))) &&
         a.row_multiple <= b.row_multiple && (a.footprint == Footprint::kAny || a.footprint == b.footprint) &&
         (a.vendor == Vendor::kAny || a.vendor == b.vendor) && a.splits_columns == b.splits_columns &&
         a.streams <= b.streams && (a.streams != kStaged || b.streams == kStaged) &&
         a.reads_in_place <= b.reads_in_place && columns_per_access(a) <= columns_per_access(b) &&
         (a.max_idle_percent == 100 ||
          (a.columns_per_thread == b.columns_per_thread && a.max_idle_percent >= b.max_idle_percent));
}

const KernelSpec *find_cover(const std::vector<KernelSpec> &kernels, const Conditions &conditions) {
  const auto found =
      std::ranges::find_if(kernels, [&](const KernelSpec &k) { return covers(k.conditions, conditions); });
  return found == kernels.end() ? nullptr : &*found;
}

// Whether the kernels take all of its widths between them.
bool are_covering(const std::vector<KernelSpec> &kernels, Conditions c) {
  const int64_t multiple = columns_per_access(c), last = c.width.max;
  for (int64_t width = c.width.min; (width = (width + multiple - 1) / multiple * multiple) <= last;) {
    c.width = {width, width};
    const KernelSpec *cover = find_cover(kernels, c);
    if (cover == nullptr) return false;
    width = cover->conditions.width.max + 1;
  }
  return true;
}

void require_reachable(const Entry &entry, const Conditions &kernel, std::vector<KernelSpec> earlier) {
  // One with a shorter step may be meant for the rows that the other leaves over, and is dropped if there are none.
  std::erase_if(earlier, [&](const KernelSpec &other) { return other.conditions.step > kernel.step; });
  const KernelSpec *cover = compiler::find_cover(entry, family_of(kernel), earlier);
  if (cover == nullptr) return;
  throw std::runtime_error(entry.kernels[0].file + ": " + entry.kernels[0].entry + ": would never be chosen for " +
                           name_of(kernel.dtype) + ", because " + cover->entry + " of " + cover->file +
                           " comes first and takes the same calls; move it up, or remove one");
}

// The kernels of some files, in the order of selection.
std::vector<KernelSpec> in_order(const std::vector<ScheduleFile> &files, bool only_general) {
  std::vector<Entry> entries;
  for (const ScheduleFile &file : files) entries.insert(entries.end(), file.entries.begin(), file.entries.end());
  std::ranges::stable_sort(entries, {}, &Entry::reach);
  std::vector<KernelSpec> kernels;
  KernelsByFamily earlier, earlier_for_every_op;
  for (const Entry &entry : entries) {
    if (only_general && entry.reach != Entry::Reach::kGeneral) continue;
    // An entry for "*" is still of use to other ops when one has an entry of its own.
    const auto is_for_every_op = [&](const Conditions &c) { return entry.is_for_every_op_file && !is_norm(c.form.op); };
    for (const KernelSpec &kernel : entry.kernels) {
      const Conditions &c = kernel.conditions;
      require_reachable(entry, c, (is_for_every_op(c) ? earlier_for_every_op : earlier)[family_of(c)]);
    }
    for (const KernelSpec &kernel : entry.kernels) {
      earlier[family_of(kernel.conditions)].push_back(kernel);
      if (is_for_every_op(kernel.conditions)) earlier_for_every_op[family_of(kernel.conditions)].push_back(kernel);
    }
    kernels.insert(kernels.end(), entry.kernels.begin(), entry.kernels.end());
  }
  return kernels;
}

void require_general_kernels(const std::vector<KernelSpec> &kernels, Conditions c) {
  if (!has_pass(c.form.op, c.pass)) return;
  const int16_t last = architecture_of(c.target) == Architecture::kGpu || !is_norm(c.form.op) ? 0 : 1;
  for (; c.form.extras <= last; c.form.extras++) {
    for (const Range width : kWidthClasses) {
      c.width = width;
      if (!has_a_width(c) || find_cover(kernels, c) != nullptr) continue;
      throw std::runtime_error(std::string(file_name_of(c.target)) + ".json: kernels: " + name_of(c.form.op) + " " +
                               name_of(c.pass) + " in " + name_of(c.dtype) +
                               (c.form.extras != 0 ? " with a residual" : "") +
                               " needs a general entry, with no conditions and no rows that share a loop");
    }
  }
}

}  // namespace

const KernelSpec *find_cover(const Entry &entry, int64_t family, const std::vector<KernelSpec> &earlier) {
  const KernelSpec *cover = nullptr;
  for (const KernelSpec &kernel : entry.kernels) {
    if (family_of(kernel.conditions) != family) continue;
    cover = find_cover(earlier, kernel.conditions);
    if (cover == nullptr) break;
  }
  return cover;
}

std::vector<KernelSpec> order_kernels(const LibraryContents &contents) {
  std::vector<KernelSpec> kernels;
  KernelsByFamily earlier;
  std::vector<KernelSpec> shipped = in_order(contents.shipped, !contents.all_shipped);
  // A thread has its own code for each column that it holds, and a long formula has no use for the saved traffic.
  std::erase_if(shipped, [](const KernelSpec &kernel) {
    return kernel.conditions.access != Access::kGeneral && is_long(kernel.conditions.form.op);
  });
  for (const bool is_own : {true, false}) {
    for (KernelSpec kernel : is_own ? in_order(contents.own, false) : shipped) {
      const Conditions &c = kernel.conditions;
      kernel.conditions.gpus &= contents.gpus;
      const bool wanted = (c.target != Target::kCuda || c.gpus != 0) && count(contents.targets, c.target) > 0 &&
                          count(contents.passes, c.pass) > 0 && count(contents.dtypes, c.dtype) > 0 &&
                          count(contents.ops, c.form.op) > 0;
      if (!wanted || find_cover(earlier[family_of(c)], c) != nullptr) continue;
      if (!is_own && c.access != Access::kGeneral && are_covering(earlier[family_of(c)], c)) continue;
      earlier[family_of(c)].push_back(kernel);
      kernels.push_back(kernel);
    }
  }
  return kernels;
}

std::vector<KernelSpec> list_kernels(const LibraryContents &contents) {
  std::vector<KernelSpec> kernels = order_kernels(contents);
  for (const Target target : contents.targets) {
    for (const Pass pass : contents.passes) {
      for (const normkiln_dtype dtype : contents.dtypes) {
        for (const normkiln_op op : contents.ops)
          require_general_kernels(kernels, {.target = target, .pass = pass, .dtype = dtype, .form = {op}});
      }
    }
  }
  std::ranges::stable_sort(kernels, {}, [](const KernelSpec &kernel) { return family_of(kernel.conditions); });
  return kernels;
}

}  // namespace normkiln::compiler

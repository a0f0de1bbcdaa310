// The knobs of a schedule, as one table. The parser, the kernel cache and the tuner know none by name.
#pragma once

#include <functional>
#include <vector>

#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler {

class JsonPlace;

// Integers from `min` to `max`. A file spells them as such, as words, or as false and true.
struct KnobValues {
  int min, max;
  std::vector<int> tried = {};  // by the tuner, after the default, with similar ones side by side; none: all
  const char *only = nullptr;   // says which of them `allows` does
  bool (*allows)(int) = [](int) { return true; };
  std::vector<std::string> words = {};
  bool is_flag = false;

  int read(const JsonPlace &place) const;
};

// The member of a KernelSpec that holds a knob: an integer, a bool or an enum.
struct KnobMember {
  template <typename T>
  explicit KnobMember(T *member)
      : get([=] { return static_cast<int>(*member); }), set([=](int value) { *member = static_cast<T>(value); }) {}
  std::function<int()> get;
  std::function<void(int)> set;
};

struct Knob {
  const char *name;
  KnobMember member;
  const char *not_here;  // why this kernel has no such knob; null if it has
  KnobValues values;
  std::function<std::string()> conflict = {};  // of a value other than the default with the rest of the kernel, or ""
  std::function<int()> computed_default = {};  // from earlier rows; without it, the default is values.min
};

// Every knob, in the order that files have, for a kernel whose conditions are known. The rows refer to `spec`.
std::vector<Knob> knobs_of(KernelSpec &spec);

void read_knobs(const JsonPlace &schedule, KernelSpec &spec);

// Differs between two kernels of one target if any knob does.
std::string knob_text(const KernelSpec &spec);

}  // namespace normkiln::compiler

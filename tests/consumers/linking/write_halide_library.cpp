// Writes a library that holds Halide's whole runtime, and uses its threads.
#include "Halide.h"

int main() {
  const Halide::Var i;
  Halide::Func ramp;
  ramp(i) = Halide::cast<float>(i);
  ramp.parallel(i).compile_to_static_library("ramp", {}, "ramp");
}

// Each shared object has kernels for one dtype, and must not reach those of the other.
extern "C" int status_in_f32_plugin(int dtype);
extern "C" int status_in_f64_plugin(int dtype);

int main() {
  constexpr int kF32 = 1, kF64 = 4, kOk = 0, kUnsupported = 3;
  const bool own_run = status_in_f32_plugin(kF32) == kOk && status_in_f64_plugin(kF64) == kOk;
  const bool others_do_not = status_in_f32_plugin(kF64) == kUnsupported && status_in_f64_plugin(kF32) == kUnsupported;
  return own_run && others_do_not ? 0 : 1;
}

#include "tools/bench/plain_loop.h"

#include <dlfcn.h>

#include <cmath>
#include <sstream>

#include "tools/bench/loop_source.h"
#include "tools/os/child.h"
#include "tools/os/files.h"

namespace normkiln::tools {

using namespace normkiln::verify;

namespace {

constexpr double kCompileLimit = 60;

// Without the freedom to reorder sums, a compiler leaves them scalar. Linking goes without it, since the library would
// then flush subnormals to zero for the whole process.
PlainLoop compiled(const std::string &text, const TargetRow &target) {
  const os::TemporaryFolder folder;
  const std::string source = folder.path() / "loop.c", object = folder.path() / "loop.o",
                    library = folder.path() / (os::fingerprint(text) + ".so");
  os::replace_file(source, text);
  std::vector<std::string> compile = {"cc", "-O3", "-ffast-math", "-fPIC", "-c", source, "-o", object};
  if (target.architecture == Architecture::kX86) {
    std::istringstream features(target.llvm_features);
    for (std::string feature; std::getline(features, feature, ',');) compile.push_back("-m" + feature.substr(1));
    compile.push_back("-mprefer-vector-width=" + std::to_string(8 * target.vector_bytes));
  }
  for (const auto &command : {compile, {"cc", "-shared", object, "-o", library, "-lm"}}) {
    const os::Ending ending = os::run_program(command, kCompileLimit, INFINITY);
    if (ending.kind != os::Ending::Kind::kDone) throw std::runtime_error(ending.text);
  }
  void *handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<PlainLoop>(dlsym(handle, kPlainLoopName));
}

}  // namespace

std::optional<Peer> plain_loop(const Problem &problem, Pass pass, Target target) {
  if (pass != Pass::kForward || problem.variant.pixels != 0) return std::nullopt;
  if (problem.dtype() != NORMKILN_F32 && problem.dtype() != NORMKILN_BF16) return std::nullopt;
  static std::map<std::pair<std::string, Target>, PlainLoop> loops;
  const LoopSource source = loop_source(problem);
  const auto [found, is_new] = loops.emplace(std::pair{source.text, target}, nullptr);
  try {
    if (is_new) found->second = compiled(source.text, row_of(target));
  } catch (const std::runtime_error &error) {
    std::fprintf(stderr, "the plain loop of %s is not timed, since cc cannot compile it: %s\n",
                 name_of(problem.variant.op), error.what());
  }
  if (found->second == nullptr) return std::nullopt;

  const Signature &signature = problem.signature(pass);
  std::vector<void *> tensors;
  std::vector<double> scalars;
  for (const int i : signature.all()) tensors.push_back(problem.tensor(pass, i).data());
  for (const Operand &scalar : signature.scalars) scalars.push_back(problem.scalar(scalar.name));
  const auto scratch =
      std::make_shared<Array>(NORMKILN_F32, (source.kept_rows + 1) * problem.width(), Placement::kStartsAtGuard);
  const auto run = [=, loop = found->second, rows = problem.rows(), width = problem.width()] {
    loop(tensors.data(), scalars.data(), reinterpret_cast<float *>(scratch->data()), rows, width);
  };
  return Peer{run, name_of(target)};
}

}  // namespace normkiln::tools

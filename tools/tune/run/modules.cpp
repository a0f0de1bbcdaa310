#include "tools/tune/run/modules.h"

#include "tools/os/child.h"

namespace normkiln::tune {
namespace {

constexpr double kCompileLimit = 20, kLinkLimit = 60;

fs::path with_extension(fs::path path, const char *extension) { return path.replace_extension(extension); }

}  // namespace

std::string description_of(normkiln_op op) { return is_norm(op) ? "" : compiler::find_op(op)->description(); }

Modules::Modules(const fs::path &folder, Target target, fs::path compiler, bool is_for_arm)
    : folder_(fs::absolute(folder)), target_(target), compiler_(std::move(compiler)), is_for_arm_(is_for_arm) {}

fs::path Modules::path_of(const Part &part) const {
  return folder_ / (fingerprint(part.recipe.dump() + description_of(part.conditions.form.op)) + ".so");
}

bool Modules::compile(const std::vector<fs::path> &modules, double deadline) {
  std::vector<std::string> words = {compiler_, "--modules", is_for_arm_ ? "arm" : "x86"};
  words.insert(words.end(), op_files_.begin(), op_files_.end());
  for (const fs::path &module : modules) words.push_back(with_extension(module, ".json"));
  const Ending compiled = run_program(words, kCompileLimit + static_cast<double>(modules.size()), deadline);
  if (compiled.kind == Ending::Kind::kStopped) return false;
  for (const fs::path &module : modules) {
    const fs::path archive = with_extension(module, ".a"), part = with_extension(module, ".part");
    if (!fs::exists(archive)) {
      // The compiler stops at its first failure, so the rest get a run each.
      if (modules.size() == 1) failures_[module] = "did not compile: " + compiled.text;
      if (modules.size() > 1 && !compile({module}, deadline)) return false;
      continue;
    }
    const Ending linked = run_program({is_for_arm_ ? "aarch64-linux-gnu-ld" : "ld", "-shared", "-s", "-z",
                                       "noexecstack", "-o", part, "--whole-archive", archive},
                                      kLinkLimit, deadline);
    if (linked.kind == Ending::Kind::kStopped) return false;
    if (linked.kind == Ending::Kind::kFailed)
      throw std::runtime_error("cannot link a candidate, which takes GNU ld (Debian: binutils): " + linked.text);
    fs::rename(part, module);
    // Those of a long run would take seconds to remove at its end.
    for (const char *extension : {"", ".a", ".json"}) fs::remove_all(with_extension(module, extension));
  }
  return true;
}

bool Modules::build(const std::vector<Plan> &plans, double deadline) {
  std::set<fs::path> missing;
  for (const Plan &plan : plans) {
    for (const Part &part : plan) {
      const fs::path module = path_of(part);
      if (compiler_.empty() || fs::exists(module) || failures_.contains(module)) continue;
      if (must_stop(deadline)) return false;
      if (!missing.insert(module).second) continue;
      replace_file(with_extension(module, ".json"), document_of({part.recipe}, target_).dump());
      const normkiln_op op = part.conditions.form.op;
      const fs::path op_file = folder_ / (std::string(signature_of(op, Pass::kForward).name) + ".op.json");
      if (!is_norm(op) && op_files_.insert(op_file).second)
        replace_file(op_file, nlohmann::ordered_json::parse(description_of(op))["file"].dump());
    }
  }
  return missing.empty() || compile({missing.begin(), missing.end()}, deadline);
}

std::string Modules::failure_of(const Plan &plan) const {
  for (const Part &part : plan) {
    const fs::path module = path_of(part);
    if (failures_.contains(module)) return failures_.at(module);
    if (!fs::exists(module)) return "no kernel was packed for " + part.recipe.dump();
  }
  return "";
}

}  // namespace normkiln::tune

// Takes the place of a candidate X.so, which becomes X.so.real, and misbehaves as X.so.mode says.
#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>

#include "normkiln/normkiln.h"

// A library hides its table, and a module exports it.
#undef NORMKILN_API
#define NORMKILN_API
#include "runtime/abi/kernel.h"
#include "tools/tune/search/rounds.h"

namespace {

using namespace normkiln::internal;

int run(const KernelArguments *arguments);

std::string own_path() {
  Dl_info info{};
  dladdr(reinterpret_cast<const void *>(&run), &info);
  return info.dli_fname;
}

std::string read_mode() {
  std::string mode;
  std::ifstream(own_path() + ".mode") >> mode;
  return mode;
}

// Presses Ctrl-C for the tuner that has loaded this module, in its last round, until it has done so `presses` times.
bool interrupt_last_round(uintmax_t presses) {
  size_t rounds = 0;
  std::ifstream journal("my.json.journal");
  for (std::string line; std::getline(journal, line);) rounds += line.find("finalists") != std::string::npos ? 1 : 0;
  if (rounds + 1 != normkiln::tune::kMostRounds) return false;
  if (std::filesystem::exists("presses") && std::filesystem::file_size("presses") >= presses) return false;
  std::ofstream("presses", std::ios::app) << '.';
  return kill(getppid(), SIGINT) == 0;
}

int run(const KernelArguments *arguments) {
  static const std::string kMode = read_mode();
  static const bool kHasInterrupted =
      kMode.starts_with("ctrl-c") && interrupt_last_round(kMode.ends_with("twice") ? 2 : 1);
  static const auto *real =
      static_cast<const KernelTable *>(dlsym(dlopen((own_path() + ".real").c_str(), RTLD_NOW), NORMKILN_TABLE_SYMBOL));
  static std::set<int32_t> logged;
  if (logged.insert(arguments->rows).second)
    std::ofstream(own_path() + ".rows", std::ios::app) << arguments->rows << "\n";
  if (kMode == "crash") std::raise(SIGSEGV);
  while (kMode == "hang" || kHasInterrupted) pause();
  if (kMode == "slow") usleep(200 * arguments->rows);
  real->kernels->run(arguments);
  // One last bit, which is within the promised accuracy, and only past the rows that the check of a kernel has.
  if (kMode == "wrong" && arguments->rows >= 64)
    *static_cast<uint8_t *>(
        arguments
            ->data[norm_signature(real->kernels->conditions.form.op, real->kernels->conditions.pass).main_output()]) ^=
        1;
  return 0;
}

constexpr Kernel meddling_kernel() {
  Kernel kernel{};
  kernel.run = run;
  kernel.name = kernel.origin = "meddling";
  return kernel;
}
constexpr Kernel kKernel = meddling_kernel();

}  // namespace

const KernelTable normkiln_kernel_table = []() noexcept {
  KernelTable table{};
  table.kernels = &kKernel;
  return table;
}();

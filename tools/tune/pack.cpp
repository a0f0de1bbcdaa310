#include "tools/tune/pack.h"

#include <elf.h>

#include <cstring>
#include <iostream>

#include "tools/tune/output.h"
#include "tools/tune/search/tune_job.h"

namespace normkiln::tune {
namespace {

constexpr int kPackVersion = 1;
constexpr uintmax_t kMostPackBytes = 45'000'000;
constexpr size_t kPackBatch = 4, kMostPackedForJob = 200;
constexpr double kPackEndingSeconds = 0.1, kPackEndingSecondsOfCall = 2e-4;  // for writing the folder

// With the byte that ends it, since one version's symbol may be the start of another's.
bool has_our_table(const std::string &binary) {
  return binary.find(std::string_view(NORMKILN_TABLE_SYMBOL, sizeof(NORMKILN_TABLE_SYMBOL))) != std::string::npos;
}

// One compiler made all of a pack's modules, so one of them tells.
void require_loadable(const fs::path &pack) {
  for (const fs::path &file : fs::directory_iterator(pack / "candidates")) {
    if (file.extension() != ".so") continue;
    if (has_our_table(read_text(file))) return;
    throw std::runtime_error(pack.string() +
                             " was packed by another version of normkiln, and this command cannot run its kernels; "
                             "run the pack's own ./normkiln inside it, or pack again with this one");
  }
}

bool is_for_arm(const fs::path &runner, Target target) {
  const std::string bytes = read_text(runner);
  Elf64_Ehdr header{};
  std::memcpy(&header, bytes.data(), std::min(bytes.size(), sizeof(header)));
  if (!bytes.starts_with(ELFMAG) || !has_our_table(bytes)) {
    throw std::runtime_error(runner.string() + ": expected the normkiln command of this version");
  }
  const bool arm = header.e_machine == EM_AARCH64;
  const Architecture wanted = architecture_of(target);
  if (wanted != Architecture::kGpu && arm != (wanted == Architecture::kArm)) {
    throw std::runtime_error(runner.string() + " does not run on " + name_of(target) +
                             "; give --runner the normkiln of a build for that architecture");
  }
  return arm;
}

// The wheel's command asks the loader for the shared library, and looks for it beside itself first. Gives the bytes.
uintmax_t copy_runner(const fs::path &runner, const fs::path &pack) {
  fs::copy_file(runner, pack / "normkiln");
  const std::string bytes = read_text(runner), library = "libnormkiln_shared.so";
  const size_t needed = bytes.find(library + '.');
  if (needed == std::string::npos) return bytes.size();
  const fs::path folder = fs::canonical(runner).parent_path(), soname = &bytes[needed];
  fs::copy_file(fs::exists(folder / soname) ? folder / soname : folder.parent_path() / "lib" / library, pack / soname);
  return bytes.size() + fs::file_size(pack / soname);
}

std::string for_shell(const std::string &word) {
  if (std::ranges::all_of(word,
                          [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("-+./_", c) != nullptr; }))
    return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

// Copies the modules of plans into the pack, and counts their bytes.
class Packer {
 public:
  Packer(Modules &modules, fs::path folder, uintmax_t bytes)
      : modules_(modules), folder_(std::move(folder)), bytes_(bytes) {}

  bool is_full() const { return bytes_ > kMostPackBytes; }

  // Says why not, or nothing.
  std::string add(const Plan &plan) {
    if (std::string failure = modules_.failure_of(plan); !failure.empty()) return failure;
    for (const Part &part : plan) {
      const fs::path module = modules_.path_of(part);
      if (fs::copy_file(module, folder_ / module.filename(), fs::copy_options::skip_existing)) {
        bytes_ += fs::file_size(module);
      }
    }
    return "";
  }

 private:
  Modules &modules_;
  fs::path folder_;
  uintmax_t bytes_;
};

// Each call, as if it fitted the cache and as if it did not.
std::vector<Job> jobs_for_any_cache(const Workload &workload) {
  const std::vector<Range> ranges = parse_width_ranges(workload.width_ranges);
  const Target target = workload.shipped.target();
  std::vector<Job> jobs = jobs_of(workload.calls, ranges, {target, INT64_MAX});
  may_stop();
  for (Job &job : jobs_of(workload.calls, ranges, {target, 1})) {
    if (job.conditions.footprint == Footprint::kExceedsCache) jobs.push_back(std::move(job));
  }
  return jobs;
}

// What stands in for the library on the other machine. Checks compare with the general dense kernels.
Plan library_plan(Job job, const Document &shipped) {
  const Document empty(document_of({}, shipped.target()), "");
  Plan plan = empty.plan(job, shipped, /*with_general=*/true);
  if (std::exchange(job.conditions.form.channels_first, 0) == 0) return plan;
  job.shapes.clear();
  std::ranges::copy(empty.plan(job, shipped, /*with_general=*/true), std::back_inserter(plan));
  return plan;
}

// A job, and how far its search has come.
struct PackedJob {
  PackedJob(const Job &job, const Document &output, const Document &shipped)
      : key(pool_key(job.entry)), candidates(job, output, shipped), search(candidates.search()) {}

  json key;
  Candidates candidates;
  Search search;
};

// What the other machine needs before it can try any candidate, whoever made its CPU.
struct Groundwork {
  std::deque<PackedJob> jobs;
  std::vector<Plan> plans;
  std::set<std::string> op_files;

  void add(Job job, const Document &output, const Document &shipped) {
    const Document empty(document_of({}, shipped.target()), "");
    for (const Vendor vendor : kVendors) {
      job.vendor = vendor;
      const bool is_first = vendor == kVendors[0];
      if (!is_norm(job.conditions.form.op)) add(library_plan(job, shipped));
      if (!is_first && empty.plan(job, shipped) == empty.plan(jobs.back().candidates.job(), shipped) &&
          output.plan(job, shipped) == output.plan(jobs.back().candidates.job(), shipped)) {
        continue;
      }
      add(jobs.emplace_back(job, output, shipped).candidates.current());
      // For another --out on the other machine.
      if (!output.contents()["kernels"].empty()) add(empty.completed(job, shipped, "").plan(job, shipped));
    }
    if (!is_norm(job.conditions.form.op)) op_files.insert(description_of(job.conditions.form.op));
  }

 private:
  void add(const Plan &plan) {
    for (const Part &part : plan) {
      if (recipes_.insert(part.recipe).second) plans.push_back({part});
    }
  }

  std::set<json> recipes_;
};

// With no times to go by, the search spreads out from the shipped schedules. False if nothing more can be packed.
bool pack_batch(PackedJob &job, Modules &modules, Packer &packer, json &pool, double deadline) {
  if (job.search.tried() >= kMostPackedForJob / 2 || pool.size() >= kMostPackedForJob || packer.is_full()) return false;
  std::vector<json> batch;
  std::vector<Plan> plans;
  const auto propose = [&] {
    batch = job.search.next(kPackBatch);
    std::ranges::transform(batch, std::back_inserter(plans), [&](const json &s) { return job.candidates.plan_of(s); });
  };
  if (!run_until(deadline, propose) || batch.empty() || !modules.build(plans, deadline)) return false;
  for (size_t i = 0; i < batch.size(); i++) {
    const std::string failure = packer.add(plans[i]);
    job.search.record(batch[i], failure.empty() ? 0 : INFINITY);
    if (!failure.empty()) std::cerr << "  skipped " << batch[i] << ": " << failure << "\n";
    if (failure.empty() && std::count(pool.begin(), pool.end(), batch[i]) == 0) pool.push_back(batch[i]);
  }
  return true;
}

}  // namespace

void write_pack(const Workload &workload, const Options &options, double deadline) {
  const Target target = workload.shipped.target();
  fs::path folder = fs::absolute(options.pack).lexically_normal();
  if (!folder.has_filename()) folder = folder.parent_path();
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder))) {
    throw std::runtime_error("--pack: " + options.pack + " exists; choose a new or an empty folder");
  }
  const fs::path runner =
      options.pack_command.empty() ? fs::read_symlink("/proc/self/exe") : fs::path(options.pack_command);
  const Document output = open_output(options.out, target);
  const TemporaryFolder work, staging(folder.parent_path());
  Modules modules(work.path(), target, workload.compiler, is_for_arm(runner, target));
  const fs::path pack = staging.path() / "pack";
  fs::create_directories(pack / "candidates");
  Packer packer(modules, pack / "candidates", copy_runner(runner, pack));

  deadline -= kPackEndingSeconds + (kPackEndingSecondsOfCall * static_cast<double>(workload.calls.size()));
  Groundwork ground;
  const auto lay_ground = [&] {
    for (const Job &job : jobs_for_any_cache(workload)) ground.add(job, output, workload.shipped);
  };
  if (!run_until(deadline, lay_ground) || !modules.build(ground.plans, deadline)) {
    if (interrupts() > 0) throw std::runtime_error("interrupted before the current schedules were compiled");
    throw std::runtime_error("the budget ended before the current schedules were compiled; give a larger --budget");
  }
  for (const Plan &plan : ground.plans) {
    if (const std::string failure = packer.add(plan); !failure.empty()) throw std::runtime_error(failure);
  }
  if (packer.is_full())
    throw std::runtime_error("the runner and the current schedules alone exceed 45 MB; give fewer shapes");

  std::map<json, json> pools;
  for (const PackedJob &job : ground.jobs) pools[job.key] = json::array();
  for (bool grew = true; std::exchange(grew, false);) {
    size_t count = 0;
    for (PackedJob &job : ground.jobs) {
      if (!must_stop(deadline)) grew = pack_batch(job, modules, packer, pools[job.key], deadline) || grew;
    }
    for (const auto &[key, pool] : pools) count += pool.size();
    if (grew) std::cerr << count << " candidates compiled\n";
  }

  const json manifest = {{"version", kPackVersion},
                         {"compiler", workload.compiler_id},
                         {"ops", ground.op_files},
                         {"shapes", workload.calls},
                         {"width_ranges", workload.width_ranges},
                         {"candidates", std::vector<std::pair<json, json>>(pools.begin(), pools.end())}};
  replace_file(pack / "candidates/pack.json", manifest.dump() + "\n");
  replace_file(pack / "candidates/shipped.json", workload.shipped.contents().dump() + "\n");
  const fs::path name = fs::path(options.out).filename();
  if (fs::exists(options.out)) fs::copy_file(options.out, pack / name);
  fs::rename(pack, folder);
  std::cout << "Copy " << for_shell(options.pack) << " to the machine, run this inside it, and bring "
            << for_shell(name) << " back:\n  ./normkiln tune --from . --out"
            << (name.string().starts_with('-') ? "=" : " ") << for_shell(name) << "\n";
}

Workload read_pack(const fs::path &folder) {
  const json manifest = compiler::read_json_file(folder / "candidates/pack.json");
  const compiler::JsonPlace top(manifest, folder / "candidates/pack.json");
  top.expect_version(kPackVersion);
  require_loadable(folder);
  library_tables();  // first, so that the pack's op files replace the linked ones of their names
  for (const json &description : manifest.value("ops", json::array())) compiler::read_op_description(description);
  const fs::path shipped = folder / "candidates/shipped.json";
  const std::vector<std::pair<json, std::vector<json>>> pools = manifest.at("candidates");
  return {read_shapes(top["shapes"]),
          manifest.at("width_ranges"),
          {compiler::read_json_file(shipped), shipped},
          top["compiler"].text(),
          {},
          folder / "candidates",
          {pools.begin(), pools.end()}};
}

void use_packed_kernels(const Job &job, const Workload &workload, const Modules &modules) {
  const normkiln_op op = job.conditions.form.op;
  if (is_norm(op)) return;
  struct Packed {
    KernelTable table;
    std::string description;
    std::vector<Kernel> kernels;
  };
  static std::deque<Packed> all;
  // The small kernels around the main ones are the runner's.
  Packed &packed = all.emplace_back(Packed{*library_tables().front(), description_of(op), {}});
  for (const Part &part : library_plan(job, workload.shipped))
    packed.kernels.push_back(load_module(modules.path_of(part), part.conditions));
  fill_table(packed.table, packed.kernels);
  packed.table.description = packed.description.c_str();
  packed.table.wide = nullptr;
  packed.table.signatures = {};
  for (const Pass pass : passes_of(op)) packed.table.signatures[static_cast<int>(pass)] = &signature_of(op, pass);
  use_table(packed.table);
}

}  // namespace normkiln::tune

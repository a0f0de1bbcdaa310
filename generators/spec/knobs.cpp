#include "generators/spec/knobs.h"

#include <bit>

#include "generators/spec/json_file.h"

namespace normkiln::compiler {
namespace {

using std::to_string;

KnobValues powers_of_two(int min, int max) {
  return {min, max, {}, "a power of two", [](int n) { return std::has_single_bit(static_cast<unsigned>(n)); }};
}

KnobValues words(const std::vector<std::string> &names) {
  return {.min = 0, .max = static_cast<int>(names.size()) - 1, .words = names};
}

std::string refuse_if(bool wrong, const std::string &problem) { return wrong ? problem : ""; }

bool has_multiple(Range widths, int64_t multiple) { return widths.max / multiple * multiple >= widths.min; }

std::string in_place_conflict(const Conditions &c) {
  if (c.width.max < kLargestGroup || c.dtype == NORMKILN_F64)
    return "needs f32, f16 or bf16, and a width of 32 or more";
  return refuse_if(c.row_multiple > 1 || c.streams > kStaged,
                   R"(needs sum_rows and write_rows of 1, no whole_steps, and "normal" or "staged" stores)");
}

std::string streaming_conflict(const KernelSpec &spec) {
  const Conditions &c = spec.conditions;
  if (c.width.max < kLargestGroup) return "streaming needs a width of 32 or more";
  if (c.streams == kStaged) return refuse_if(spec.schedule.write_rows > 1, "staging needs a write_rows of 1");
  const int64_t multiple = c.streams / size_of(c.dtype);
  const bool across = c.form.channels_first != 0;
  return refuse_if(across ? c.step < multiple : !has_multiple(c.width, multiple),
                   std::string("streaming ") + name_of(c.dtype) + " needs a " + (across ? "rows_per_step" : "width") +
                       " that is a multiple of " + to_string(multiple) +
                       (!across && c.streams == kCacheLine ? ", or a write_rows of 1" : ""));
}

int most_threads(const Conditions &c) { return is_follower(c) ? kMostThreadsOfFollower : kMostThreadsPerRow; }

std::vector<int> threads_to_try(const Conditions &c) {
  if (is_follower(c)) return {8, 16, 32, 64, 128, 256, 512, 1024};
  return {1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512};
}

std::vector<int> columns_to_try(const Conditions &c) {
  const int vector = kVectorBytes / size_of(c.dtype);
  return is_follower(c) ? std::vector{vector, 2 * vector} : std::vector{16, 24, 32, 40};
}

int usual_threads(const Conditions &c) {
  const int64_t threads = c.columns_per_thread != 0
                              ? threads_for(c.width.max, c.columns_per_thread)
                              : static_cast<int64_t>(std::bit_ceil<uint64_t>((c.width.max + 15) / 16));
  return static_cast<int>(std::min<int64_t>(threads, most_threads(c)));
}

std::string columns_conflict(const KernelSpec &spec) {
  const Conditions &c = spec.conditions;
  if (c.columns_per_thread % columns_per_access(c) != 0)
    return std::string("vectors of ") + name_of(c.dtype) + " need a multiple of " + to_string(columns_per_access(c));
  if (holds_a_row(c, spec.cuda.threads_per_row)) return "";
  return refuse_if(
      kMostColumnsPerThread % c.columns_per_thread != 0 || spec.cuda.rows_per_block > 1 || spec.cuda.prefetch,
      "leaves the widest row to be read in tiles, which needs a power of two, one row a block, and no prefetch");
}

// Only long calls stream, and they gain nothing from a shorter last step.
int usual_whole_steps(const Conditions &c) {
  return needs_whole_steps(c) || (c.streams != 0 && c.reads_in_place == 0) ? 1 : 0;
}

}  // namespace

std::vector<Knob> knobs_of(KernelSpec &spec) {
  Conditions &c = spec.conditions;
  Schedule &s = spec.schedule;
  CudaSchedule &g = spec.cuda;
  const bool gpu = architecture_of(c.target) == Architecture::kGpu, across = !gpu && c.form.channels_first != 0;
  const char *cpu = gpu ? "is not for CUDA" : nullptr, *dense = across ? "is not for a channels-first kernel" : cpu;
  const char *unsplit = dense == nullptr && c.splits_columns != 0 ? "is not for split_columns" : dense;
  const char *cuda = gpu ? nullptr : "is for CUDA alone";
  if (gpu && c.width == kAnyWidth) cuda = "needs a width; the general CUDA kernel has no knobs";
  const char *cuda_backward = gpu && c.pass == Pass::kForward ? "is for the backward alone" : cuda;

  const int vector = kVectorBytes / size_of(c.dtype), scalar = static_cast<int>(Access::kScalar);
  const auto block = [&g] { return g.threads_per_row * g.rows_per_block; };
  // clang-format off
  const auto needs_prefetch = [&s] { return refuse_if(s.prefetch == Prefetch::kNone, R"(needs "prefetch": "l1" or "l2")"); };
  const auto within_step = [&c](int rows) {
    return refuse_if(rows > c.step, to_string(rows) + " is more than rows_per_step, which is " + to_string(c.step));
  };
  using M = KnobMember;
  using List = std::vector<int>;
  return {
      {"access", M(&c.access), cuda, {.min = scalar, .max = scalar + 1, .tried = {scalar}, .words = {"scalar", "vector"}},
       [&c, vector] { return refuse_if(c.access == Access::kVector, std::string("vectors of ") + name_of(c.dtype) +
                                       " need a width that is a multiple of " + to_string(vector)); },
       [&c, vector] { return static_cast<int>(has_multiple(c.width, vector) ? Access::kVector : Access::kScalar); }},
      {"columns_per_thread", M(&c.columns_per_thread), cuda, {0, kMostColumnsPerThread, columns_to_try(c)},
       [&] { return columns_conflict(spec); }},
      {"max_idle_percent", M(&c.max_idle_percent), cuda, {0, 100, {100}},
       [&] { return refuse_if(c.columns_per_thread == 0 || !holds_a_row(c, g.threads_per_row),
                              "needs a columns_per_thread with which threads_per_row hold the widest row"); },
       [] { return 100; }},
      {"threads_per_row", M(&g.threads_per_row), cuda,
       {1, most_threads(c), threads_to_try(c),
        "1, 2, 4, 8, 16 or a multiple of 32", [](int n) { return n % kWarp == 0 || kWarp % n == 0; }},
       [&] { return refuse_if(columns_per_thread(spec) > kMostColumnsPerThread, "leaves a thread " +
                 to_string(columns_per_thread(spec)) + " columns; the limit is " + to_string(kMostColumnsPerThread)); },
       [&c] { return usual_threads(c); }},
      {"rows_per_block", M(&g.rows_per_block), cuda, {1, 128, {1, 2, 4, 8, 16, 32, 64, 128}},
       [=] { return refuse_if(block() % kWarp != 0 || block() > 1024,
                              "makes a block of " + to_string(block()) + " threads; expected a multiple of 32, up to 1024"); },
       [&] { return std::max(128 / g.threads_per_row, 1); }},
      {"blocks_per_sm", M(&g.blocks_per_sm), cuda, {1, 32, {1, 2, 3, 4, 5, 6, 8, 12, 16}},
       [&g, block] { return refuse_if(block() * g.blocks_per_sm > 2048, "makes " + to_string(block() * g.blocks_per_sm) +
                                      " threads on a multiprocessor; the limit is 2048"); },
       [=] { return std::max(kMostThreadsPerRow / block(), 1); }},
      {"shared_sums", M(&g.shared_sums), cuda_backward, {0, 2},
       [&] { return refuse_if(g.rows_per_block > 1 || c.columns_per_thread != 0,
                              R"(needs "rows_per_block": 1, and no columns_per_thread)"); }},
      {"release_early", M(&g.releases_early), cuda, {.min = 0, .max = 1, .tried = {0, 1}, .is_flag = true}, {},
       [&c, gpu] { return gpu && (c.pass == Pass::kBackward || is_follower(c)) ? 1 : 0; }},
      {"rows_per_step", M(&c.step), cpu,
       across ? powers_of_two(kLeastPixelsPerStep, kMostPixelsPerStep) : powers_of_two(1, kMaxRowsPerStep),
       [&] { return refuse_if(c.step / 2 >= c.rows.max || c.row_multiple > c.rows.max, "the entry takes at most " + to_string(c.rows.max) + " rows"); }},
      {"sum_rows", M(&s.sum_rows), dense, powers_of_two(1, 8), [=, &s] { return within_step(s.sum_rows); }},
      {"sum_sweeps", M(&s.sum_sweeps), dense, {1, 2}},
      {"write_rows", M(&s.write_rows), dense, powers_of_two(1, 8), [=, &s] { return within_step(s.write_rows); }},
      {"unroll", M(&s.unroll), dense, {1, 32, {2, 3, 4, 8}},
       [&] { return refuse_if(s.unroll * std::max(s.sum_rows, s.write_rows) > 64, "times sum_rows or write_rows is more than 64"); }},
      {"sums_ahead", M(&s.sums_ahead), unsplit, {.min = 0, .max = 1, .is_flag = true}},
      {"prefetch", gpu ? M(&g.prefetch) : M(&s.prefetch), gpu ? cuda_backward : cpu,
       gpu ? words({"none", "l2"}) : words({"none", "l1", "l2"})},
      {"prefetch_rows", M(&s.prefetch_rows), cpu, {1, 256, across ? List{32, 64, 128, 256} : List{2, 4, 8, 16, 32, 64}},
       needs_prefetch, [&] { return int{c.step}; }},
      {"prefetch_bytes", M(&s.prefetch_bytes), dense, {0, 65536, {2048, 4096, 8192, 16384}}, needs_prefetch},
      {"prefetch_early", M(&s.prefetch_early), cpu, {0, kLargestGroup, across ? List{16, 32} : List{8, 12, 16, 32}}, needs_prefetch},
      {"prefetch_output", M(&s.prefetch_output), cpu, {.min = 0, .max = 1, .is_flag = true},
       [&] { return refuse_if(c.streams != 0, "streaming stores go around the cache that this fills"); }},
      {"stores", M(&c.streams), cpu, across ? words({"normal", "streaming"}) : words({"normal", "streaming", "staged"}),
       [&] { return streaming_conflict(spec); }},
      {"parameters", M(&c.reads_in_place), dense == nullptr && c.pass != Pass::kForward ? "is for the forward alone" : dense,
       words({"converted", "in_place"}), [&] { return in_place_conflict(c); }},
      {"whole_steps", M(&s.whole_steps), unsplit, {.min = 0, .max = 1, .is_flag = true},
       [&] { return refuse_if(c.step == std::max(s.sum_rows, s.write_rows), "needs a rows_per_step of more than sum_rows and write_rows"); },
       [&c] { return usual_whole_steps(c); }}};
  // clang-format on
}

int KnobValues::read(const JsonPlace &place) const {
  if (is_flag) return place.boolean() ? 1 : 0;
  if (!words.empty()) return min + static_cast<int>(place.choice(words));
  const auto value = static_cast<int>(place.integer(min, max));
  if (!allows(value)) place.refuse(std::string("expected ") + only + ", but got " + to_string(value));
  return value;
}

void read_knobs(const JsonPlace &schedule, KernelSpec &spec) {
  const std::vector<Knob> knobs = knobs_of(spec);
  std::vector<std::string> names(knobs.size());
  std::ranges::transform(knobs, names.begin(), &Knob::name);
  schedule.expect_keys(names);
  std::vector<std::pair<const Knob *, int>> absent;
  std::vector<const Knob *> changed;
  for (const Knob &knob : knobs) {
    const int usual = knob.computed_default ? knob.computed_default() : knob.values.min;
    const int value = schedule.has(knob.name) ? knob.values.read(schedule[knob.name]) : usual;
    if (value != usual && knob.not_here != nullptr) schedule[knob.name].refuse(knob.not_here);
    if (value != usual && knob.conflict) changed.push_back(&knob);
    if (knob.not_here != nullptr) absent.emplace_back(&knob, knob.member.get());
    knob.member.set(value);  // even an absent knob, since later defaults follow from it
  }
  for (const auto &[knob, unset] : absent) knob->member.set(unset);

  Conditions &c = spec.conditions;
  spec.cuda.shared_sums = std::min(spec.cuda.shared_sums, signature_of(c).summed.size());
  const bool takes_whole_steps = needs_whole_steps(c) || spec.schedule.whole_steps;
  c.row_multiple = static_cast<int16_t>(takes_whole_steps ? int{c.step}
                                                          : std::max(spec.schedule.sum_rows, spec.schedule.write_rows));
  const int streaming = spec.schedule.write_rows > 1 || c.form.channels_first != 0 ? kCacheLine : kStreamedBlock;
  c.streams = static_cast<int16_t>(std::array{0, streaming, kStaged}[c.streams]);
  if (c.streams != 0 || c.reads_in_place != 0) c.width.min = std::max<int64_t>(c.width.min, kLargestGroup);
  for (const Knob *knob : changed) {
    if (const std::string problem = knob->conflict(); !problem.empty()) schedule[knob->name].refuse(problem);
  }
}

std::string knob_text(const KernelSpec &spec) {
  KernelSpec copy = spec;
  std::string text;
  for (const Knob &knob : knobs_of(copy)) text += knob.name + ("=" + to_string(knob.member.get())) + " ";
  return text;
}

}  // namespace normkiln::compiler

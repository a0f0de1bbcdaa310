#include "tools/bench/bench.h"

#include <cmath>
#include <cstdio>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>

#include "normkiln/openmp.h"
#include "shapes_json.h"
#include "tools/bench/gpu_race.h"
#include "tools/bench/onednn.h"
#include "tools/bench/plain_loop.h"

namespace normkiln::tools {
namespace {

using Json = nlohmann::ordered_json;

// A peer need not keep our promises, and separate steps round in between. One that is this far off is not computing the
// op.
constexpr double kMostPeerError = 1000, kMostLoopDistance = 0.01;

std::vector<Shape> suite_of(normkiln_device device) {
  std::vector<Shape> shapes;
  const Json suites = Json::parse(kShapesJson);
  for (const Json &shape : suites[device == NORMKILN_CUDA ? "cuda" : "cpu"])
    shapes.push_back({shape["rows"], shape["width"]});
  return shapes;
}

// Kernels that return at once leave what a call adds to them.
void empty_out(std::vector<Kernel> &kernels) {
  for (Kernel &kernel : kernels) kernel.run = [](const KernelArguments *) { return 0; };
}

double verified_error(const Problem &problem, Pass pass, const Contender &contender, const std::string &name) {
  problem.erase_outputs(pass);
  contender();
  const Worst worst = compare(problem, pass);
  if (!worst.within_promise()) throw std::runtime_error(name + " is wrong, so nothing is timed: " + worst.where);
  return worst.error;
}

// A peer keeps its own statistics, so ours stand in for them.
double peer_error(Problem &problem, Pass pass, const Peer &peer) {
  problem.erase_outputs(pass);
  set_statistics(problem);
  peer.run();
  return compare(problem, pass).error;
}

// An op file's bounds are for its own order of roundings, so a loop is only compared with our outputs, as a whole.
bool resembles_ours(const Problem &problem, const Peer &peer) {
  const std::vector<const Array *> outputs = problem.outputs(Pass::kForward);
  std::vector<double> ours;
  run(problem, Pass::kForward, library_dispatch(problem.variant.op));
  for (const Array *output : outputs) {
    for (int64_t i = 0; i < output->size(); i++) ours.push_back((*output)[i]);
  }
  problem.erase_outputs(Pass::kForward);
  peer.run();
  size_t next = 0;
  return std::ranges::all_of(outputs, [&](const Array *output) {
    double size = 0, distance = 0;
    for (int64_t i = 0; i < output->size(); i++, next++) {
      if (std::isfinite(ours[next])) size += std::abs(ours[next]), distance += std::abs((*output)[i] - ours[next]);
    }
    return distance <= kMostLoopDistance * size;
  });
}

// Judged on a few centred rows, since hard ones are timed to show how far off it is there. The gradients that arrive
// are not centred, so that a missing or a surplus average of them shows.
bool computes_the_op(const std::function<std::optional<Peer>(const Problem &)> &peer_for, const Problem &like,
                     Pass pass) {
  Problem easy(like.dtype(), like.variant.pixels == 0 ? 8 : like.variant.pixels, like.width(), {},
               Placement::kStartsAtGuard, like.variant);
  const Signature &signature = easy.signature(pass);
  for (const int i : pass == Pass::kBackward ? signature.inputs : TensorSet()) {
    Array &array = easy[signature.tensors[i].name];
    for (int64_t at = 0; at < array.size() && signature.in_forward[i] < 0; at++) array.set(at, array[at] + 1);
  }
  const std::optional<Peer> peer = peer_for(easy);
  if (!peer) return false;
  return is_norm(easy.variant.op) ? peer_error(easy, pass, *peer) <= kMostPeerError : resembles_ours(easy, *peer);
}

// oneDNN has no residual, and no fast kernel for channels-first, so those run against separate steps.
std::vector<std::string> peers_of(const BenchOptions &options) {
  if (options.read_after) return {"unstreamed"};
  if (options.device != NORMKILN_CPU) return {};
  const bool has_norm = std::ranges::any_of(options.ops, is_norm);
  if (!options.shapes.empty() && options.shapes[0].pixels != 0)
    return std::vector<std::string>(has_norm ? 1 : 0, "separate");
  if (!has_norm) return {"loop"};
  return {options.residual ? "separate" : "onednn", "loop"};
}

const Kernel &kernel_of(const Problem &problem, Pass pass, const BenchOptions &options) {
  const Variant &variant = problem.variant;
  const Shape shape = {problem.rows(), problem.width(), variant.pixels, options.habits};
  Case call = {shape, problem.dtype(), pass, variant.op, variant.residual, options.device, options.threads};
  if (options.device == NORMKILN_CUDA) call.capability = gpu_capability();
  return *shares_of(call)[0].kernel;
}

std::optional<Peer> make_peer(const std::string &name, const Problem &problem, Pass pass, Target target,
                              const normkiln_context &context) {
  if (name == "unstreamed") {
    Dispatch never_streams = library_dispatch(problem.variant.op);
    never_streams.machine.cache_bytes = INT64_MAX;
    const Contender call = calling(never_streams, problem.arguments(pass), context);
    return Peer{then_reading(call, problem.outputs(pass).back()->bytes()), "normkiln"};
  }
  if (name == "loop") return context.threads > 1 ? std::nullopt : plain_loop(problem, pass, target);
  if (!is_norm(problem.variant.op)) return std::nullopt;
  return name == "onednn" ? onednn_peer(problem, pass) : separate_steps(problem, pass, context);
}

Json name_line(const Problem &problem, Pass pass, const BenchOptions &options) {
  const Variant &variant = problem.variant;
  return {{"op", name_of(variant.op)},         {"residual", variant.residual},
          {"pixels", variant.pixels},          {"pass", name_of(pass)},
          {"dtype", name_of(problem.dtype())}, {"rows", problem.rows()},
          {"width", problem.width()},          {"kernel", kernel_of(problem, pass, options).name}};
}

void add_times(Json &result, int64_t bytes, double ours, double copy) {
  result["microseconds"] = ours * 1e6;
  result["gigabytes_per_second"] = static_cast<double>(bytes) / ours * 1e-9;
  result["copy_microseconds"] = copy * 1e6;
  result["time_over_copy"] = ours / copy;
}

Json measure_on_gpu(const Problem &problem, Pass pass, const BenchOptions &options) {
  const Gpu gpu;
  const OnGpu call(gpu, problem.arguments(pass), library_dispatch(problem.variant.op));
  Json result = name_line(problem, pass, options);
  result["error"] = verified_error(problem, pass, [&] { call.launch(), call.download(); }, result["kernel"]);
  const int64_t bytes = problem.bytes_moved(pass);
  const std::vector<double> times = race(
      gpu, {calling(gpu, problem.arguments(pass), library_dispatch(problem.variant.op), bytes), copy_on(gpu, bytes)},
      options.seconds);
  add_times(result, bytes, times[0], times[1]);
  return result;
}

// One line of the table on the CPU. Making it verifies normkiln and the peer, and adds them and the copies to the
// contenders.
class Line {
 public:
  Line(Problem &problem, Pass pass, const BenchOptions &options, std::vector<Contender> &contenders)
      : bytes_(problem.bytes_moved(pass)),
        // A copy reads half of the bytes and writes half.
        from_(NORMKILN_F16, (bytes_ + 3) / 4, Placement::kStartsAtGuard),
        to_(NORMKILN_F16, (bytes_ + 3) / 4, Placement::kStartsAtGuard) {
    result_ = name_line(problem, pass, options);
    const auto enter = [&](const Contender &contender) {
      contenders.push_back(contender);
      return contenders.size() - 1;
    };
    normkiln_context context{};
    normkiln_use_openmp(&context, options.threads);
    const Arguments args = problem.arguments(pass);
    const KernelTable *table = &table_of(problem.variant.op);
    ours_ = enter([=] { expect_ok(args.call(&context, *table)); });
    result_["error"] = verified_error(problem, pass, contenders[ours_], result_["kernel"]);
    if (options.read_after) contenders[ours_] = then_reading(contenders[ours_], problem.outputs(pass).back()->bytes());
    const Target target = kernel_of(problem, pass, options).conditions.target;
    for (const std::string &name : peers_of(options)) {
      const auto peer_for = [&](const Problem &p) { return make_peer(name, p, pass, target, context); };
      const std::optional<Peer> peer = peer_for(problem);
      if (!peer) continue;
      if (is_norm(problem.variant.op)) result_[name + "_error"] = peer_error(problem, pass, *peer);
      result_[name + "_implementation"] = peer->implementation;
      if (computes_the_op(peer_for, problem, pass)) {
        peers_.emplace_back(name, enter(peer->run));
      } else {
        std::fprintf(stderr, "the peer of %s is wrong, and is not timed\n",
                     result_["kernel"].get<std::string>().c_str());
      }
    }
    if (problem.rows() == 1) {
      idle_.emplace(empty_out, machine_for(), problem.variant.op);
      overhead_ = enter(calling(idle_->dispatch(), args, context));
    }
    for (const Contender &copy : copies(from_.data(), to_.data(), bytes_ / 2, options.threads))
      copies_.push_back(enter(copy));
  }

  Json result(const std::vector<double> &times) const {
    const double ours = times[ours_], copy = times[std::ranges::min(copies_, {}, [&](size_t i) { return times[i]; })];
    Json result = result_;
    add_times(result, bytes_, ours, copy);
    for (const auto &[name, place] : peers_) {
      result[name + "_microseconds"] = times[place] * 1e6;
      result["speedup_over_" + name] = times[place] / ours;
    }
    if (overhead_) result["overhead_nanoseconds"] = times[*overhead_] * 1e9;
    return result;
  }

 private:
  int64_t bytes_;
  Array from_, to_;
  Json result_;
  std::optional<EditedLibrary> idle_;
  size_t ours_;  // these are places among the contenders
  std::vector<std::pair<std::string, size_t>> peers_;
  std::optional<size_t> overhead_;
  std::vector<size_t> copies_;
};

// The ops and dtypes run in one race, so that they can be compared with each other too.
std::vector<Json> measure(std::deque<Problem> &all, Pass pass, const BenchOptions &options) {
  std::vector<Json> results;
  std::vector<std::reference_wrapper<Problem>> problems(all.begin(), all.end());
  std::erase_if(problems, [&](const Problem &problem) { return !has_pass(problem.variant.op, pass); });
  if (problems.empty()) return results;
  for (Problem &problem : problems) {
    if (pass == Pass::kBackward) set_statistics(problem);
    if (options.device == NORMKILN_CUDA) results.push_back(measure_on_gpu(problem, pass, options));
  }
  if (options.device == NORMKILN_CUDA) return results;
  std::vector<Contender> contenders;
  std::deque<Line> lines;
  for (Problem &problem : problems) lines.emplace_back(problem, pass, options, contenders);
  const std::vector<double> times = race(contenders, options.seconds * static_cast<double>(lines.size()));
  std::ranges::transform(lines, std::back_inserter(results), [&](const Line &line) { return line.result(times); });
  return results;
}

// One for each op, pass and dtype that has a peer.
void summarise(const Json &results, const std::string &peer, Json &summaries) {
  std::map<std::tuple<Json, Json, Json>, std::vector<double>> groups;
  for (const Json &result : results) {
    if (result["rows"] == 1 || !result.contains("speedup_over_" + peer)) continue;
    groups[{result["op"], result["dtype"], result["pass"]}].push_back(result["speedup_over_" + peer]);
  }
  for (const auto &[key, speedups] : groups) {
    double logs = 0;
    for (const double speedup : speedups) logs += std::log(speedup);
    const auto &[op, dtype, pass] = key;
    summaries.push_back({{"peer", peer},
                         {"op", op},
                         {"pass", pass},
                         {"dtype", dtype},
                         {"shapes", speedups.size()},
                         {"geometric_mean", std::exp(logs / static_cast<double>(speedups.size()))},
                         {"least", std::ranges::min(speedups)}});
  }
}

const char *text_of(const Json &object, const char *key) { return object[key].get_ref<const std::string &>().c_str(); }

void print_result(FILE *table, const Json &result, const std::vector<std::string> &peers) {
  std::fprintf(table, "%-8s %-5s %12s %10.2f %7.1f %8.2fx", text_of(result, "pass"), text_of(result, "dtype"),
               Shape{result["rows"], result["width"], result["pixels"]}.text().c_str(),
               result.value("microseconds", 0.0), result.value("gigabytes_per_second", 0.0),
               result.value("time_over_copy", 0.0));
  for (const std::string &peer : peers) {
    if (result.contains("speedup_over_" + peer)) {
      std::fprintf(table, " %13.2f %7.2fx", result.value(peer + "_microseconds", 0.0),
                   result.value("speedup_over_" + peer, 0.0));
    } else {
      std::fprintf(table, " %13s %8s", "-", "-");
    }
  }
  std::fprintf(table, "  %s", text_of(result, "kernel"));
  if (result.contains("overhead_nanoseconds")) {
    std::fprintf(table, " (%.0f ns outside it)", result.value("overhead_nanoseconds", 0.0));
  }
  std::fprintf(table, "\n");
  std::fflush(table);
}

Json print_summaries(FILE *table, const Json &results, const std::vector<std::string> &peers) {
  Json summaries = Json::array();
  for (const std::string &peer : peers) summarise(results, peer, summaries);
  for (const Json &summary : summaries) {
    const std::string peer = summary["peer"];
    std::fprintf(table, "%s %s %s against %s, over %d shapes of more than one row: geometric mean %.2fx, least %.2fx\n",
                 text_of(summary, "op"), text_of(summary, "pass"), text_of(summary, "dtype"),
                 peer == "onednn" ? "oneDNN"
                 : peer == "loop" ? "the plain loop"
                                  : (peer + " calls").c_str(),
                 summary.value("shapes", 0), summary.value("geometric_mean", 0.0), summary.value("least", 0.0));
  }
  return summaries;
}

// Each prints what the times belong to, and gives the same as the start of the report.
Json introduce_cpu(FILE *table, int threads) {
  const Target target = machine_for().best_target;
  const std::string cpu = cpu_name(), onednn = start_onednn(target, threads);
  std::fprintf(table, "%s; %s; %d thread%s; %s\n", cpu.c_str(), name_of(target), threads, threads == 1 ? "" : "s",
               onednn.empty() ? "built without oneDNN" : ("oneDNN " + onednn).c_str());
  return {{"cpu", cpu},
          {"target", name_of(target)},
          {"threads", threads},
          {"onednn", onednn.empty() ? Json() : Json(onednn)}};
}

Json introduce_gpu(FILE *table) {
  const Gpu gpu;
  std::fprintf(table, "%s; in a CUDA graph, with a cold L2 cache\n", gpu.name.c_str());
  return {{"gpu", gpu.name}, {"target", name_of(Target::kCuda)}};
}

}  // namespace

int bench(const BenchOptions &options) {
  for (const normkiln_op op : options.ops)
    require_form(op, options.residual, options.ops.size() == 1 ? options.passes : std::vector{Pass::kForward});
  FILE *table = options.json ? stderr : stdout;
  Json report = options.device == NORMKILN_CUDA ? introduce_gpu(table) : introduce_cpu(table, options.threads);
  const std::vector<std::string> peers = peers_of(options);
  std::fprintf(table, "%-8s %-5s %12s %10s %7s %9s", "pass", "dtype", "shape", "us", "GB/s", "time/copy");
  for (const std::string &peer : peers) std::fprintf(table, " %10s us speed-up", peer.c_str());
  std::fprintf(table, "  kernel\n");

  Json results = Json::array();
  for (Shape shape : options.shapes.empty() ? suite_of(options.device) : options.shapes) {
    const auto takes_it = [&](normkiln_op op) { return width_for(op, shape.width) == shape.width; };
    if (options.shapes.empty() && !std::ranges::all_of(options.ops, takes_it)) continue;
    shape.habits = options.habits;
    std::deque<Problem> problems;
    for (const normkiln_dtype dtype : options.dtypes) {
      for (const normkiln_op op : options.ops) {
        Problem &problem = problems.emplace_back(problem_for({shape, dtype, {}, op, options.residual, options.device}));
        for (int64_t row = 0; row < shape.rows && options.mean != 0; row++) problem.fill_row(row, options.mean, 1);
      }
    }
    for (const Pass pass : options.passes) {
      for (const Json &result : measure(problems, pass, options)) {
        results.push_back(result);
        print_result(table, result, peers);
      }
    }
  }
  const Json summaries = print_summaries(table, results, peers);
  if (!options.json) return 0;
  for (const Habit &habit : all_habits()) report[habit.name] = habit.values[options.habits.*habit.member];
  report.update({{"mean", options.mean}, {"results", results}, {"summary", summaries}});
  std::printf("%s\n", report.dump(1).c_str());
  return 0;
}

}  // namespace normkiln::tools

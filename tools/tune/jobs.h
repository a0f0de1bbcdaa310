// From the user's shapes to the entries that will serve them.
#pragma once

#include "generators/spec/json_file.h"
#include "runtime/call/machine.h"
#include "tools/os/files.h"
#include "tools/verify/shape.h"

namespace normkiln::tune {

using namespace normkiln::internal;
using namespace normkiln::os;
using nlohmann::json;
using tools::Shape;

// Says what kind of call a shape is for. It is a key in a file of shapes and in an entry, and a flag.
struct CallKey {
  std::string name;
  std::vector<std::string> values;
  std::string usually;
};
std::vector<CallKey> call_keys();

constexpr size_t kMostShapes = 4096;
constexpr size_t kMostShapesOfJob = 16;
// A call of so few rows waits for each row's sums, and does not repay converting its parameters.
constexpr int64_t kFewRows = 7;

// On CUDA, a forward of so few leaves most of the GPU idle.
constexpr int64_t kFewCudaRows = 64;

// A call is an object with "rows", "width" and every call key, and it may have "residual" and "pixels". A shape may
// lack call keys, and then stands for a call with each of the values that `choices` lists for them. A backward that
// does not exist is left out, unless nothing else is left. Throws if there are over kMostShapes calls.
std::vector<json> calls_of(const std::vector<json> &shapes, const json &choices);

std::vector<json> read_shapes(const compiler::JsonPlace &list);
std::vector<json> read_shapes_file(const std::string &path);

// Such as 256-511, or 2049- for no end.
std::vector<Range> parse_width_ranges(const std::vector<std::string> &texts);

// The shapes that one entry would serve.
struct Job {
  json entry;             // all of it but the schedule
  Conditions conditions;  // the same, as the compiler reads it
  std::vector<Shape> shapes;
  size_t shapes_left_out = 0;  // beyond kMostShapesOfJob
  Vendor vendor = Vendor::kIntel;

  // By the runtime's rule, in a dense call.
  bool takes(const Conditions &kernel, Shape shape, int64_t rows_at_hand) const;
  std::string op_text() const;
  std::string title() const;
  std::string shapes_text() const;
};

// The entry has the range that holds the shape's width, or else that very width.
std::vector<Job> jobs_of(const std::vector<json> &calls, const std::vector<Range> &ranges, const Machine &machine);

}  // namespace normkiln::tune

// Runs one LayerNorm of GPT-2 forward and backward on real activations, and compares with PyTorch's float64 results.
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <normkiln/normkiln.hpp>

namespace {

namespace fs = std::filesystem;

constexpr double kTolerance = 2e-6;

normkiln::Tensor load(const fs::path &folder, const nlohmann::json &shapes, const std::string &name) {
  normkiln::Tensor tensor(shapes.at(name).get<normkiln::Shape>());
  const fs::path path = folder / (name + ".f32");
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char *>(tensor.data()), tensor.size() * static_cast<std::streamsize>(sizeof(float)))) {
    throw std::runtime_error(path.string() + " is missing or too short");
  }
  return tensor;
}

// The largest error, relative to the largest expected value. A NaN stays.
double error_of(const normkiln::Tensor &result, const normkiln::Tensor &expected) {
  double error = 0, largest = 0;
  for (int64_t i = 0; i < expected.size(); i++) {
    const double want = expected.data<float>()[i], difference = std::abs(result.data<float>()[i] - want);
    if (std::isnan(difference) || difference > error) error = difference;
    largest = std::max(largest, std::abs(want));
  }
  return error / largest;
}

bool run(const fs::path &folder) {
  std::ifstream manifest_file(folder / "manifest.json");
  if (!manifest_file) throw std::runtime_error(folder.string() + " has no manifest.json");
  const nlohmann::json manifest = nlohmann::json::parse(manifest_file);
  const auto input = [&](const char *name) { return load(folder, manifest.at("inputs"), name); };
  const normkiln::Tensor x = input("x");

  normkiln::LayerNorm norm(x.shape().back(), manifest.at("eps").get<double>());
  norm.weight() = input("weight");
  norm.bias() = input("bias");
  const auto [y, node] = norm.forward_with_node(x);
  const auto [dx, dweight, dbias] = node.apply(input("dy"));

  std::printf("%s\n", manifest.at("source").get<std::string>().c_str());
  std::printf("Largest error against float64, relative to the largest value:\n");
  bool right = true;
  for (const auto &[name, result] : {std::pair{"y", &y},
                                     {"mean", &node.mean()},
                                     {"rstd", &node.rstd()},
                                     {"dx", &dx},
                                     {"dweight", &dweight},
                                     {"dbias", &dbias}}) {
    const double error = error_of(*result, load(folder, manifest.at("expected"), name));
    std::printf("  %-8s %.1e%s\n", name, error, error <= kTolerance ? "" : "  TOO LARGE");
    right = right && error <= kTolerance;
  }
  return right;
}

}  // namespace

int main(int argc, char **argv) {
  try {
    return run(argc > 1 ? argv[1] : "examples/gpt2") ? 0 : 1;
  } catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

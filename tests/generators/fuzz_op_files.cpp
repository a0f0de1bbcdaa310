// Mutates the shipped op files. Each mutant has to be read, with a sound backward, or be refused with its file's name.
// Usage: fuzz_op_files ROUNDS SEED
#include <filesystem>
#include <iostream>
#include <random>
#include <set>

#include "generators/spec/json_file.h"
#include "generators/spec/op.h"

namespace normkiln::tests {
namespace {

using namespace normkiln::compiler;

void require(bool holds, const char *promise) {
  if (!holds) throw std::logic_error(promise);
}

void check_graph(const Formula &formula, const Signature &signature, normkiln_dtype dtype) {
  std::set<int> used;
  for (int i = 0; i < std::ssize(formula.nodes); i++) {
    const Node &node = formula.nodes[i];
    require(std::ranges::all_of(node.args, [=](int arg) { return 0 <= arg && arg < i; }), "arguments come first");
    used.insert(node.args.begin(), node.args.end());
    if (node.fn == Fn::kNormGradient)
      require(formula.nodes[node.args[0]].args.size() == 2, "a norm's gradient has its norm");
    if (node.fn != Fn::kInput || node.kind == Kind::kScalar) continue;
    const int index = signature.index_of(node.name);
    require(index >= 0 && (signature.inputs & signature.used_in[dtype - 1]).has(index), "what is read is declared");
  }
  for (const Result &result : formula.results) {
    const int index = signature.index_of(result.name);
    require(index >= 0 && signature.outputs().has(index), "what is written is declared");
    require(!signature.rows.has(index) || formula.nodes[result.node].kind >= Kind::kRow, "a row has one value");
    require(!signature.grouped.has(index) || formula.nodes[result.node].kind >= Kind::kGroup, "and so has a group");
    for (const int node : result.nodes()) used.insert(node);
  }
  require(used.size() == formula.nodes.size(), "no node is dead");
}

bool is_read_soundly(std::string_view text) {
  const Op *op = nullptr;
  try {
    op = &read_op_text(text, "my_op.json");
  } catch (const std::runtime_error &error) {
    require(std::string_view(error.what()).starts_with("my_op.json: "), "an error names the file");
    return false;
  }
  for (const Pass pass : kPasses) {
    if (!has_pass(op->id(), pass)) continue;
    for (const normkiln_dtype dtype : kDtypes) check_graph(op->formula(pass, dtype), op->signature(pass), dtype);
  }
  require(read_op_description(op->description()).description() == op->description(), "a description can be read");
  return true;
}

// Most mutations hit the formula, since few of the others leave JSON.
void mutate(std::string &text, std::mt19937 &random) {
  static const std::vector<std::string> kPieces = {
      "(", ")",   ",",  "-",       "*",      "=",          " ",    ".",  "1e",     "1e38", "0", "x",
      "y", "eps", "\"", "\\u0000", "\u201c", "\", \"z = ", "max(", "<=", "where(", "{",    "]", "/*"};
  static const std::vector<std::string> kTerms = {" -",
                                                  " x / ",
                                                  " weight - ",
                                                  " row_mean(x) * ",
                                                  " row_sum(eps) + ",
                                                  " layer_norm(x, 1) * ",
                                                  " min(x, 0) + ",
                                                  " abs(relu(x)) * ",
                                                  " fma(x, x, eps) - ",
                                                  " stored(sqrt(x)) / ",
                                                  " where(x < weight, log(x), row_max(x)) * ",
                                                  " rotate_half(clamp(x, 0, eps)) + ",
                                                  " group_max(rotate_pairs(x), 128) * ",
                                                  " pow2_ceil(group_sum(eps, 128)) - "};
  const size_t start = random() % 4 == 0 ? 0 : text.find("\"formula\"");
  if (start >= text.size()) return;
  const size_t at = start + (random() % (text.size() - start));
  switch (random() % 8) {
    case 0:
      text.erase(at, 1 + (random() % 8));
      break;
    case 1:
      text[at] = static_cast<char>(random());
      break;
    case 2:
      text.insert(at, text.substr(random() % text.size(), 16));
      break;
    case 3:
    case 4:
      text.insert(at, kPieces[random() % kPieces.size()]);
      break;
    default:
      if (const size_t sign = text.find_last_of("=(*+", at); sign != std::string::npos)
        text.insert(sign + 1, kTerms[random() % kTerms.size()]);
  }
}

int fuzz(int rounds, int seed) {
  std::set<std::string> sorted;
  for (const auto &file : std::filesystem::directory_iterator(SOURCE_DIR "/ops")) {
    if (!file.is_directory()) sorted.insert(read_json_text(file.path()));
  }
  const std::vector seeds(sorted.begin(), sorted.end());
  std::mt19937 random(seed);
  int read = 0;
  for (int round = 0; round < rounds; round++) {
    std::string text = seeds[random() % seeds.size()];
    for (size_t left = 1 + (random() % 4); left > 0; left--) mutate(text, random);
    try {
      read += is_read_soundly(text) ? 1 : 0;
    } catch (const std::exception &error) {
      std::cerr << "Failed: " << error.what() << "\n" << text << "\n";
      return 1;
    }
  }
  std::cout << read << " of " << rounds << " mutants were read\n";
  return read > rounds / 20 && read < rounds ? 0 : 1;
}

}  // namespace
}  // namespace normkiln::tests

int main(int argc, char **argv) {
  return argc == 3 ? normkiln::tests::fuzz(std::stoi(argv[1]), std::stoi(argv[2])) : 2;
}

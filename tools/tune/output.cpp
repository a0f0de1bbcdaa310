#include "tools/tune/output.h"

#include <unistd.h>

#include "generators/spec/knobs.h"
#include "tools/tune/rewrite.h"

namespace normkiln::tune {
namespace {

std::vector<std::string> key_order() {
  std::vector<std::string> order = {"op",   "pass", "dtypes", "residual",      "channels_first", "width",
                                    "rows", "min",  "max",    "exceeds_cache", "vendor",         "split_columns"};
  compiler::KernelSpec any;
  for (const compiler::Knob &knob : compiler::knobs_of(any)) order.emplace_back(knob.name);
  return order;
}

std::vector<std::string> ordered_keys(const json &object) {
  static const std::vector<std::string> kOrder = key_order();
  std::vector<std::string> keys;
  for (const auto &member : object.items()) keys.push_back(member.key());
  std::ranges::stable_sort(keys, {}, [&](const std::string &key) { return std::ranges::find(kOrder, key); });
  return keys;
}

std::string member_text(const json &object, const std::string &key) {
  return json(key).dump() + ": " + inline_text(object[key]);
}

// The conditions, the schedule and the provenance have a line each, so that a diff shows which of them changed.
std::string entry_text(const json &entry) {
  json conditions = entry;
  std::string rest;
  for (const char *key : {"schedule", "measured_on"}) {
    if (conditions.erase(key) > 0) rest += ",\n     " + member_text(entry, key);
  }
  std::string text = inline_text(conditions);
  return text.insert(text.size() - 1, rest);
}

std::string empty_file_text(Target target) {
  const json contents = document_of({}, target);
  return "{\n  " + member_text(contents, "version") + ",\n  " + member_text(contents, "target") +
         ",\n  \"kernels\": [\n  ]\n}\n";
}

}  // namespace

std::string inline_text(const json &value) {
  if (!value.is_structured()) return value.dump(-1, ' ', false, json::error_handler_t::replace);
  std::string text;
  const auto add = [&](const std::string &item) { text += (text.empty() ? "" : ", ") + item; };
  if (value.is_array()) {
    for (const json &element : value) add(inline_text(element));
    return "[" + text + "]";
  }
  for (const std::string &key : ordered_keys(value)) add(member_text(value, key));
  return "{" + text + "}";
}

Document open_output(const fs::path &path, Target target) {
  if (!fs::exists(path)) return {document_of({}, target), path};
  if (!fs::is_regular_file(path)) throw std::runtime_error(path.string() + ": expected a schedule file");
  Document document(compiler::read_json_file(path), path);
  if (document.target() != target) {
    throw std::runtime_error(path.string() + " is for " + file_name_of(document.target()) + ", but this run tunes " +
                             file_name_of(target) + "; choose another --out");
  }
  if (access(path.c_str(), W_OK) != 0) fail_on(path, "cannot be written");
  return document;
}

void save_output(const fs::path &path, const Document &document) {
  const bool exists = fs::exists(path);
  const std::string old = exists ? read_text(path) : empty_file_text(document.target());
  const json before = compiler::parse_json(old, path)["kernels"], &after = document.contents()["kernels"];
  if (exists && before == after) return;
  if (after.size() > compiler::kMaxEntries) {
    throw std::runtime_error(path.string() + " would have over " + std::to_string(compiler::kMaxEntries) +
                             " entries; tune with --width-range, or into another --out");
  }
  replace_file(path, with_entries(old, before, after, entry_text));
}

}  // namespace normkiln::tune

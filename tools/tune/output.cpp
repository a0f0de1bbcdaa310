#include "tools/tune/output.h"

#include <unistd.h>

#include <iostream>

#include "generators/spec/knobs.h"

namespace normkiln::tune {
namespace {

std::vector<std::string> ordered_keys(const json &object) {
  std::vector<std::string> order = {"$schema", "version", "target"}, keys;
  for (const CallKey &key : call_keys()) order.push_back(key.name);
  order.insert(order.end(), {"dtypes", "residual", "channels_first", "width", "rows", "min", "max", "exceeds_cache",
                             "vendor", "split_columns"});
  compiler::KernelSpec any;
  for (const compiler::Knob &knob : compiler::knobs_of(any)) order.emplace_back(knob.name);
  for (const auto &member : object.items()) keys.push_back(member.key());
  std::ranges::stable_sort(keys, {}, [&](const std::string &key) { return std::ranges::find(order, key); });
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

std::string file_text(const Document &document) {
  const json &contents = document.contents();
  std::string text = "{\n", entries;
  for (const std::string &key : ordered_keys(contents)) {
    if (key != "kernels") text += "  " + member_text(contents, key) + ",\n";
  }
  for (const json &entry : contents["kernels"]) {
    entries += (entries.empty() ? "\n    " : ",\n    ") + entry_text(entry);
  }
  return text + "  \"kernels\": [" + entries + "\n  ]\n}\n";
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
  if (fs::exists(path)) {
    if (compiler::read_json_file(path) == document.contents()) return;
    if (const std::string old = read_text(path); !json::accept(old)) {
      std::string copy = path.string() + ".orig";
      for (int i = 2; fs::exists(copy) && read_text(copy) != old; i++)
        copy = path.string() + ".orig" + std::to_string(i);
      replace_file(copy, old);
      std::cerr << path.string() << " loses its comments; the file as it was is in " << copy << "\n";
    }
  }
  replace_file(path, file_text(document));
  for (const std::string &removal : document.removals()) std::cerr << "  replaced " << removal << "\n";
}

}  // namespace normkiln::tune

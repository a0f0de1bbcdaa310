#include "generators/spec/json_file.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>
#include <set>
#include <utility>

namespace normkiln::compiler {

using nlohmann::json;

namespace {

constexpr size_t kLongestQuote = 200;

[[noreturn]] void refuse_at(const std::string &file, const std::string &place, const std::string &problem) {
  throw std::runtime_error(file + ": " + (place.empty() ? "" : place + ": ") + problem);
}

std::string shortened(const std::string &text, size_t length) {
  return text.size() > length ? text.substr(0, length) + "..." : text;
}

std::string as_json(const json &value) { return shortened(value.dump(-1, ' ', true), kLongestQuote / 2); }

std::string member_place(const std::string &object, const std::string &key) {
  const std::string name = as_json(key);
  return (object.empty() ? "" : object + ".") + name.substr(1, name.size() - 2);
}

std::string listed(const std::vector<std::string> &words) {
  std::string list;
  for (const std::string &word : words) list += (list.empty() ? "" : ", ") + as_json(word);
  return list;
}

// Levenshtein's, ignoring case.
size_t edit_distance(const std::string &a, const std::string &b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); j++) {
      const size_t replacing = diagonal + (std::tolower(letter) == std::tolower(b[j - 1]) ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replacing, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

// Sees the text before it becomes a tree, since a tree cannot show a repeated key.
class StructureCheck : public json::json_sax_t {
 public:
  StructureCheck(std::string_view text, std::string file) : text_(text), file_(std::move(file)) {}

  bool null() override { return count_element(); }
  bool boolean(bool /*value*/) override { return count_element(); }
  bool number_integer(int64_t /*value*/) override { return count_element(); }
  bool number_unsigned(uint64_t /*value*/) override { return count_element(); }
  bool number_float(double /*value*/, const std::string & /*text*/) override { return count_element(); }
  bool string(std::string & /*value*/) override { return count_element(); }
  bool binary(json::binary_t & /*value*/) override { return count_element(); }
  bool start_object(size_t /*size*/) override { return open(false); }
  bool start_array(size_t /*size*/) override { return open(true); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string &name) override {
    Level &object = open_.back();
    if (!object.keys.insert(name).second) refuse_at(file_, innermost_place(), "key " + as_json(name) + " is repeated");
    object.key = name;
    return true;
  }

  bool parse_error(size_t byte, const std::string & /*token*/, const json::exception &error) override {
    const std::string text = error.what();  // "[json.exception.parse_error.101] parse error at line 3, column 1: ..."
    std::string problem = shortened(text.substr(text.find(' ') + 1), 2 * kLongestQuote);
    if (const char *cause = cause_of(text, byte)) problem = problem.substr(0, problem.find(':')) + ": " + cause;
    // It quotes what it last read, which may end inside a character.
    std::ranges::replace_if(problem, [](unsigned char letter) { return letter > '~'; }, '?');
    refuse_at(file_, innermost_place(), problem);
  }

 private:
  struct Level {
    bool is_array;
    size_t elements = 0;
    std::string key = {};
    std::set<std::string> keys = {};
  };

  // The slips of a file that was typed or pasted, for which the parser's own words are no help. `byte` counts from 1.
  const char *cause_of(const std::string &error, size_t byte) const {
    const auto says = [&](const char *words) { return error.find(words) != std::string::npos; };
    const bool in_array = !open_.empty() && open_.back().is_array;
    if (says(in_array ? "- unexpected ']'" : "- unexpected '}'; expected string literal")) {
      return "a trailing comma stands before this bracket; remove it";
    }
    if (byte == 0 || byte > text_.size()) return nullptr;
    const size_t start = byte == 1 ? 0 : text_.rfind('\n', byte - 2) + 1;
    const std::string_view line = text_.substr(start, byte + 2 - start);
    for (const char *quote : {"\u201c", "\u201d", "\u2018", "\u2019"}) {
      if (line.find(quote) != std::string::npos && says("invalid ")) return "curly quotes; write straight ones (\")";
    }
    if (text_.substr(byte - 1).starts_with("\u00a0")) return "a no-break space; write a plain one";
    return text_[byte - 1] == '\'' ? "single quotes; write double ones (\")" : nullptr;
  }

  std::string innermost_place() const {
    std::string place;
    for (size_t i = 0; i + 1 < open_.size(); i++) {
      if (open_[i].is_array) {
        place += "[" + std::to_string(open_[i].elements - 1) + "]";
      } else {
        place = member_place(place, open_[i].key);
      }
    }
    return place;
  }

  bool count_element() {
    if (!open_.empty()) open_.back().elements++;
    return true;
  }

  bool open(bool is_array) {
    count_element();
    open_.push_back({is_array});
    if (open_.size() > kMaxNesting) {
      refuse_at(file_, innermost_place(), "nested more than " + std::to_string(kMaxNesting) + " deep");
    }
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  std::string_view text_;
  std::string file_;
  std::vector<Level> open_;
};

}  // namespace

std::string in_quotes(const std::string &word) { return as_json(word); }

std::string advice(const std::string &word, const std::vector<std::string> &known) {
  constexpr size_t kMostListed = 32;
  const auto distance = [&](const std::string &other) { return edit_distance(word.substr(0, kLongestQuote), other); };
  const std::string &nearest = *std::ranges::min_element(known, {}, distance);
  if (distance(nearest) <= 2) return "did you mean " + as_json(nearest) + "?";
  if (known.size() <= kMostListed) return "expected one of " + listed(known);
  return "expected one of " + listed({known.begin(), known.begin() + kMostListed}) + ", ...";
}

std::string read_json_text(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) refuse_at(path, "", std::string("cannot be read: ") + std::strerror(errno));
  text.resize(file.gcount());
  return text;
}

json parse_json(std::string_view text, const std::string &path) {
  if (text.size() > kMaxFileBytes) refuse_at(path, "", "larger than " + std::to_string(kMaxFileBytes >> 20) + " MiB");
  // The parser would take a NUL for the end of the file.
  if (text.find('\0') != std::string::npos) refuse_at(path, "", "holds a NUL byte; save it as UTF-8 text");

  StructureCheck check(text, path);
  json::sax_parse(text, &check, json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

json read_json_file(const std::string &path) { return parse_json(read_json_text(path), path); }

void JsonPlace::refuse(const std::string &problem) const { refuse_at(file_, place_, problem); }

void JsonPlace::refuse_column(size_t column, const std::string &problem) const {
  refuse_at(file_, place_ + ", column " + std::to_string(column), problem);
}

void JsonPlace::expected(const std::string &what) const {
  refuse("expected " + what + ", but got " + as_json(*value_));
}

void JsonPlace::expect_object() const {
  if (!is_object()) expected("an object");
}

void JsonPlace::expect_keys(const std::vector<std::string> &known) const {
  expect_object();
  for (const auto &member : value_->items()) {
    if (std::ranges::find(known, member.key()) != known.end()) continue;
    refuse("unknown key " + as_json(member.key()) + "; " + advice(member.key(), known));
  }
}

void JsonPlace::expect_version(int known) const {
  const JsonPlace version = (*this)["version"];
  if (const int64_t found = version.integer(0, INT32_MAX); found != known) {
    version.refuse("unknown version " + std::to_string(found) + "; this normkiln reads version " +
                   std::to_string(known));
  }
}

std::vector<std::string> JsonPlace::keys() const {
  expect_object();
  std::vector<std::string> all;
  for (const auto &member : value_->items()) all.push_back(member.key());
  return all;
}

JsonPlace JsonPlace::operator[](const std::string &key) const {
  expect_object();
  if (!has(key)) refuse("key " + as_json(key) + " is missing");
  return {value_->at(key), file_, member_place(place_, key)};
}

std::vector<JsonPlace> JsonPlace::elements(size_t fewest, size_t most) const {
  if (!value_->is_array()) expected("a list");
  if (value_->size() < fewest || value_->size() > most) {
    refuse("expected " + std::to_string(fewest) + " to " + std::to_string(most) + " entries, but got " +
           std::to_string(value_->size()));
  }
  std::vector<JsonPlace> places;
  for (const json &element : *value_) {
    places.emplace_back(element, file_, place_ + "[" + std::to_string(places.size()) + "]");
  }
  return places;
}

// As in JSON Schema, 4.0 is an integer. Every limit here is far below 2^53, where a double stops being exact.
int64_t JsonPlace::integer(int64_t min, int64_t max) const {
  const double number = value_->is_number() ? value_->get<double>() : NAN;
  if (number != std::floor(number) || number < static_cast<double>(min) || number > static_cast<double>(max)) {
    expected("an integer from " + std::to_string(min) + " to " + std::to_string(max));
  }
  return static_cast<int64_t>(number);
}

double JsonPlace::number() const {
  if (!value_->is_number()) expected("a number");
  return value_->get<double>();
}

bool JsonPlace::boolean() const {
  if (!value_->is_boolean()) expected("true or false");
  return value_->get<bool>();
}

std::string JsonPlace::text() const {
  if (!value_->is_string()) expected("a string");
  return value_->get<std::string>();
}

size_t JsonPlace::choice(const std::vector<std::string> &choices) const {
  if (!value_->is_string()) expected("one of " + listed(choices));
  const auto found = std::ranges::find(choices, text());
  if (found == choices.end()) refuse("unknown value " + as_json(*value_) + "; " + advice(text(), choices));
  return found - choices.begin();
}

}  // namespace normkiln::compiler

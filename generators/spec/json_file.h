// Reads JSON strictly, with errors that name the file and the place in it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace normkiln::compiler {

constexpr size_t kMaxFileBytes = 4 << 20;
constexpr int kMaxNesting = 16;

// Comments, a byte-order mark and CRLF are fine. A repeated key is not.
nlohmann::json read_json_file(const std::string &path);

// Its two steps.
std::string read_json_text(const std::string &path);
nlohmann::json parse_json(std::string_view text, const std::string &path);

// For messages: a word in quotes, and what to write in the place of one that is not known.
std::string in_quotes(const std::string &word);
std::string advice(const std::string &word, const std::vector<std::string> &known);

// A value and its place. Whatever it cannot give, it refuses with a std::runtime_error.
class JsonPlace {
 public:
  JsonPlace(const nlohmann::json &value, std::string file, std::string place = "")
      : value_(&value), file_(std::move(file)), place_(std::move(place)) {}

  const std::string &place() const { return place_; }
  [[noreturn]] void refuse(const std::string &problem) const;
  [[noreturn]] void refuse_column(size_t column, const std::string &problem) const;  // of a string, from 1

  bool is_array() const { return value_->is_array(); }
  bool is_object() const { return value_->is_object(); }
  void expect_object() const;
  void expect_keys(const std::vector<std::string> &known) const;
  // Check it before the keys, since a later version may have keys that this one lacks.
  void expect_version(int known) const;
  std::vector<std::string> keys() const;  // sorted
  bool has(const std::string &key) const { return value_->contains(key); }
  JsonPlace operator[](const std::string &key) const;

  std::vector<JsonPlace> elements(size_t fewest, size_t most) const;
  int64_t integer(int64_t min, int64_t max) const;
  double number() const;
  bool boolean() const;
  bool is_true(const std::string &key) const { return has(key) && (*this)[key].boolean(); }
  std::string text() const;
  size_t choice(const std::vector<std::string> &choices) const;

 private:
  [[noreturn]] void expected(const std::string &what) const;

  const nlohmann::json *value_;
  std::string file_, place_;
};

}  // namespace normkiln::compiler

// Every measurement, as a line of JSON, so that a later run can go on from it.
#pragma once

#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "tools/os/files.h"

namespace normkiln::tune {

using namespace normkiln::os;
using nlohmann::json;

class Journal {
 public:
  // Makes the file if there is none, and holds a lock on it. A last line that was cut short is dropped.
  explicit Journal(fs::path path);

  // The context is all that a measurement depends on.
  std::vector<json> records(const json &context) const;
  void add(const json &context, json record);

 private:
  void append(const std::string &text);

  fs::path path_;
  std::unique_ptr<FILE, int (*)(FILE *)> file_;
  std::vector<json> records_;
};

}  // namespace normkiln::tune

// Changes the entries in the text of a schedule file, and nothing else.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>

namespace normkiln::tune {

// `before` is the list of entries that the text has. Those that are in `after` too keep their text, and have to keep
// their order. The comments of the others stay where those stood. `format` gives the text of a new entry.
std::string with_entries(const std::string &text, const nlohmann::json &before, const nlohmann::json &after,
                         const std::function<std::string(const nlohmann::json &)> &format);

}  // namespace normkiln::tune

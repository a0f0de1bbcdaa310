#include "tools/tune/rewrite.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

namespace normkiln::tune {
namespace {

// A string, a comment or one character, of a text that the parser has accepted.
std::string_view first_token(std::string_view text) {
  if (text.starts_with("//")) return text.substr(0, text.find_first_of("\r\n"));
  if (text.starts_with("/*")) return text.substr(0, text.find("*/", 2) + 2);
  size_t last = text[0] == '"' ? 1 : 0;
  while (last > 0 && text[last] != '"') last += text[last] == '\\' ? 2 : 1;
  return text.substr(0, last + 1);
}

// An entry, with the lines above it and the rest of its last line. Commas between entries belong to none.
struct Piece {
  std::string above, body, beside;
  std::vector<std::string_view> comments;
};

// The entries lie between two more pieces: the text up to the list's opening bracket, and that from its closing one.
std::vector<Piece> pieces_of(std::string_view text) {
  std::vector<Piece> pieces(1);
  std::string Piece::*part = &Piece::body;
  for (int depth = 0; !text.empty();) {
    const std::string_view token = first_token(text);
    const char first = token[0];
    const bool is_between = depth == 2;  // the list is the only value of the file that nests
    if (is_between && part == &Piece::beside && std::string_view("\r\n{]").find(first) != std::string_view::npos) {
      pieces.emplace_back();
      part = &Piece::above;
    }
    if (is_between && first == ']') {
      pieces.back().body = text;
      break;
    }
    if (is_between && first == '{') part = &Piece::body;
    if (!is_between || first != ',') pieces.back().*part += token;
    if (first == '/') pieces.back().comments.push_back(token);
    depth += first == '{' || first == '[' ? 1 : first == '}' || first == ']' ? -1 : 0;
    if (!is_between && depth == 2) part = &Piece::beside;
    text.remove_prefix(token.size());
  }
  return pieces;
}

}  // namespace

std::string with_entries(const std::string &text, const nlohmann::json &before, const nlohmann::json &after,
                         const std::function<std::string(const nlohmann::json &)> &format) {
  const std::vector<Piece> pieces = pieces_of(text);
  const std::set<nlohmann::json> staying(after.begin(), after.end());
  const std::string newline = text.find("\r\n") == std::string::npos ? "\n" : "\r\n";
  std::string result = pieces.front().body + pieces.front().beside;
  // The line before may end in a comment.
  const auto add_above = [&](const Piece &piece, const char *indent) {
    result += piece.above.empty() ? newline + indent : piece.above;
  };
  size_t old = 0;
  const auto drop_old = [&] {
    for (const std::string_view comment : pieces[++old].comments) result.append(newline + "    ").append(comment);
  };
  for (const nlohmann::json &entry : after) {
    while (old < before.size() && !staying.contains(before[old])) drop_old();
    Piece piece;
    if (old < before.size() && before[old] == entry) {
      piece = pieces[++old];
    } else {
      for (const char letter : format(entry)) piece.body += letter == '\n' ? newline : std::string(1, letter);
    }
    add_above(piece, "    ");
    result += piece.body + (&entry == &after.back() ? "" : ",") + piece.beside;
  }
  while (old < before.size()) drop_old();
  add_above(pieces.back(), "  ");
  return result + pieces.back().body;
}

}  // namespace normkiln::tune

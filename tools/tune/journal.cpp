#include "tools/tune/journal.h"

#include <sys/file.h>
#include <unistd.h>

#include <sstream>

#include "tools/os/clock.h"

namespace normkiln::tune {
namespace {

constexpr std::string_view kJournalMark = R"({"normkiln_journal":)";
constexpr std::string_view kJournalHeader = "{\"normkiln_journal\":1}\n";
constexpr size_t kMostJournalBytes = 64 << 20;

}  // namespace

Journal::Journal(fs::path path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae"), std::fclose) {
  const auto refuse = [&](const std::string &problem) { throw std::runtime_error(path_.string() + ": " + problem); };
  if (!file_) fail_on(path_, "cannot be written");
  if (flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("another normkiln tune is using it");
  }
  if (fs::file_size(path_) > kMostJournalBytes) refuse("larger than 64 MiB; remove it to start afresh");
  std::string text = read_text(path_);
  std::erase(text, '\r');
  if (!text.starts_with(kJournalHeader) && !kJournalHeader.starts_with(text)) {
    refuse(text.starts_with(kJournalMark) ? "this normkiln reads only journals of version 1; move it away"
                                          : "not a journal of normkiln tune; move it away");
  }
  if (text.size() < kJournalHeader.size()) {
    fs::resize_file(path_, 0);
    append(std::string(kJournalHeader));
    return;
  }
  if (!text.ends_with('\n')) append("\n");
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    may_stop();
    json record = json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (record.contains("context")) records_.push_back(std::move(record));
  }
}

void Journal::append(const std::string &text) {
  if (!write_all(fileno(file_.get()), text)) fail_on(path_, "cannot be written");
}

std::vector<json> Journal::records(const json &context) const {
  std::vector<json> found;
  std::ranges::copy_if(records_, std::back_inserter(found), [&](const json &r) { return r["context"] == context; });
  return found;
}

void Journal::add(const json &context, json record) {
  record["context"] = context;
  append(record.dump(-1, ' ', false, json::error_handler_t::replace) + "\n");
  records_.push_back(std::move(record));
}

}  // namespace normkiln::tune

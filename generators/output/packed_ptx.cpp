#include "generators/output/packed_ptx.h"

#include <stdexcept>
#include <vector>

#include "runtime/abi/kernel.h"
#include "runtime/abi/packed_text.h"

namespace normkiln::compiler {

using internal::kLeastRepeat;

size_t shared_end(std::string_view a, std::string_view b) {
  return std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
}

std::string pack_ptx(std::string_view ptx) {
  std::string recoded(ptx);
  internal::recode_numbers(recoded.data(), recoded.size(), /*to_differences=*/true);
  const std::string_view text = recoded;
  constexpr size_t kLongest = 127 + kLeastRepeat, kFarthest = 0xffff, kMostTries = 8;
  std::vector<size_t> latest(1 << 16), earlier(text.size());  // chains of the places that start alike; 0 ends one
  std::string packed;
  for (size_t at = 0, done = 0; at < text.size(); at++) {
    if (at + kLeastRepeat <= text.size()) {
      size_t &last = latest[internal::read_field<uint32_t>(text.data(), at) * 2654435761U >> 16];
      earlier[at] = last;
      last = at;
    }
    if (at < done) continue;
    size_t length = 0, distance = 0;
    const std::string_view next = text.substr(at, kLongest);
    for (size_t from = earlier[at], tries = 0; from != 0 && at - from <= kFarthest && tries++ < kMostTries;
         from = earlier[from]) {
      const size_t same = std::ranges::mismatch(next, text.substr(from)).in1 - next.begin();
      if (same > length) length = same, distance = at - from;
    }
    if (static_cast<uint8_t>(text[at]) >= 128) throw std::logic_error("PTX that is not ASCII");
    done = at + (length < kLeastRepeat ? 1 : length);
    if (length < kLeastRepeat) packed += text[at];
    if (length >= kLeastRepeat) {
      for (const size_t byte : {128 + length - kLeastRepeat, distance, distance >> 8})
        packed += static_cast<char>(byte);
    }
  }
  return packed;
}

}  // namespace normkiln::compiler

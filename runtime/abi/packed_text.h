// PTX is kept packed, in a format so small that the runtime needs no library for it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace normkiln::internal {

// A byte under 128 is itself. Any other repeats earlier text: its low bits count the bytes beyond the least, and the
// next two give their distance.
constexpr int kLeastRepeat = 4;

struct PackedText {
  const uint8_t *bytes;
  size_t size;  // unpacked
};

// Unrolled code repeats but for the numbers of its registers. So each number is packed as its difference from the last
// that came after the same start of a line, in as many digits as it has.
inline void recode_numbers(char *text, size_t size, bool to_differences) {
  std::array<uint32_t, 1024> latest{};
  uint32_t line = 0;
  for (char *at = text, *end = text + size; at < end;) {
    char *first = at;
    uint32_t number = 0, limit = 1;
    for (; at < end && at < first + 9 && *at >= '0' && *at <= '9'; at++, limit *= 10)
      number = (10 * number) + *at - '0';
    if (at == first) {
      line = *at == '\n' ? 0 : (31 * line) + *at;
      at++;
      continue;
    }
    uint32_t &last = latest[line % latest.size()];
    uint32_t recoded = (number + (to_differences ? limit - (last % limit) : last)) % limit;
    last = to_differences ? number : recoded;
    for (char *digit = at; digit > first; recoded /= 10) *--digit = static_cast<char>('0' + (recoded % 10));
  }
}

inline void unpack(const PackedText &piece, char *text) {
  const uint8_t *packed = piece.bytes;
  for (const char *end = text + piece.size; text < end; packed += *packed < 128 ? 1 : 3) {
    if (*packed < 128) *text++ = static_cast<char>(*packed);
    for (int i = *packed < 128 ? 0 : *packed - 128 + kLeastRepeat; i > 0; i--, text++)
      *text = text[-(packed[1] | packed[2] << 8)];
  }
  recode_numbers(text - piece.size, piece.size, /*to_differences=*/false);
}

}  // namespace normkiln::internal

// Seeded data to move.
#pragma once

#include <cstdint>
#include <string>

namespace mori::testing {

// By xorshift, and out of ThreadSanitizer's sight, where <random> takes seconds for a buffer.
[[gnu::no_sanitize("thread")]] inline std::string RandomBytes(int64_t count) {
  static thread_local uint64_t state = 0x9e3779b97f4a7c15;
  std::string bytes(count + 8, 0);
  char* const data = bytes.data();
  for (int64_t at = 0; at < count; at += 8) {
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    __builtin_memcpy(data + at, &state, 8);
  }
  bytes.resize(count);
  return bytes;
}

}  // namespace mori::testing

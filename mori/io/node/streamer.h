// Copies scattered pieces of host memory, with writes that bypass the cache.
#pragma once

#include <cstdint>

namespace mori::io {

// The hardware's prefetcher takes much of a page to get up to speed, and starts anew on each. So
// this cuts pieces into stripes of up to a page, copies kInterleaved of them in turns, and
// prefetches as many.
class Streamer {
 public:
  // Whole cache lines of the destination.
  struct Stripe {
    char* to = nullptr;
    const char* from = nullptr;
    int64_t bytes = 0;
  };
  static constexpr int kInterleaved = 4;

  // Pieces are copied in any order, and by Finish() at the latest.
  void Add(char* to, const char* from, int64_t bytes);
  // Copies what is left, and orders all the writes before later ones.
  void Finish();

 private:
  void CopyFirst();

  Stripe stripes_[2 * kInterleaved];
  int count_ = 0;
};

}  // namespace mori::io

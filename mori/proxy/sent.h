// What a rank's kernels have sent to other nodes through its proxy. Tests bound these counts, and
// `mori bench` prints them. What takes a direct queue is not among them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace mori::proxy {

struct SentCounts {
  // Adds `times` each count of `other`.
  void Add(const SentCounts& other, int64_t times = 1) {
    for (const auto count :
         {&SentCounts::puts, &SentCounts::put_bytes, &SentCounts::flag_words, &SentCounts::gets,
          &SentCounts::get_bytes, &SentCounts::quiets, &SentCounts::wire_bytes}) {
      this->*count += times * other.*count;
    }
  }
  int64_t mean_put_bytes() const { return puts == 0 ? 0 : put_bytes / puts; }

  int64_t puts = 0;  // as kernels post them, before a connection cuts or joins any
  int64_t put_bytes = 0;
  int64_t flag_words = 0;  // stores and atomics that have no answer, with the signals of puts
  int64_t gets = 0;        // with the atomics that fetch
  int64_t get_bytes = 0;
  int64_t quiets = 0;  // round trips that only ask whether earlier writes have landed
  // All of the above with TCP's frames, or without any over NICs, whose headers the host never
  // sees.
  int64_t wire_bytes = 0;
};

struct Sent {
  // What was sent after `earlier`, which is of the same communicator.
  Sent Since(const Sent& earlier) const {
    Sent later = *this;
    for (size_t peer = 0; peer < earlier.to.size(); ++peer)
      later.to[peer].Add(earlier.to[peer], -1);
    return later;
  }
  SentCounts total() const {
    SentCounts sum;
    for (const SentCounts& counts : to) sum.Add(counts);
    return sum;
  }
  // The most that one peer got.
  int64_t most_flag_words() const {
    return to.empty() ? 0 : std::ranges::max(to, {}, &SentCounts::flag_words).flag_words;
  }
  // How many peers got anything.
  int64_t peers() const {
    return std::ranges::count_if(to, [](const SentCounts& peer) { return peer.wire_bytes > 0; });
  }

  std::vector<SentCounts> to;  // by rank
};

}  // namespace mori::proxy

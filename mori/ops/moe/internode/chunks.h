// What dispatch and combine share to cross between nodes: rows go out a chunk of tokens at a time,
// so that the network carries one chunk while the block makes the next.
#pragma once

#include <cstdint>

#include "mori/channel/access/peer_access.h"

namespace mori::moe {

// Calls body(chunk) for the chunks of `tokens`. Between chunks, a CPU rank sends, and receives what
// has come while that is in the cache. The last chunk goes with the signal that follows it.
template <Worker W, class Body>
MORI_DEVICE void ForChunks(const PeerAccess<W>& access, Range tokens, int64_t row_bytes,
                           Body body) {
  // A CPU pays for each chunk with system calls of its own.
  constexpr int kChunkBytes = kDrives<typename W::Lane> ? 1 << 20 : 256 << 10;
  const int step = Max(1, kChunkBytes / static_cast<int>(Max<int64_t>(row_bytes, 1024)));
  MORI_NO_UNROLL
  for (int64_t first = tokens.begin; first < tokens.end; first += step) {
    if constexpr (kDrives<typename W::Lane>) {
      if (first > tokens.begin) access.context().network->driver->Help();
    }
    body(Range{first, Min(tokens.end, first + step)});
  }
}

// Sends the rows of `chunk`, which the whole block has written, in runs. For each destination below
// `count`, a lane calls send(destination, run) for each run of tokens for which wanted(destination,
// token) holds.
template <Worker W, class Wanted, class Send>
MORI_DEVICE void SendRuns(const PeerAccess<W>& access, int count, Range chunk, Wanted wanted,
                          Send send) {
  W& worker = access.worker();
  const auto tokens = static_cast<int>(chunk.size());
  W::Lane::FlushWrites();
  worker.BlockSync();
  worker.BlockForEach(count * tokens, [&](int i) {
    const int to = i / tokens;
    const int first = static_cast<int>(chunk.begin) + i % tokens;
    if (!wanted(to, first) || (first > chunk.begin && wanted(to, first - 1))) return;
    int end = first + 1;
    MORI_NO_UNROLL
    while (end < chunk.end && wanted(to, end)) ++end;
    send(to, Range{first, end});
  });
}

}  // namespace mori::moe

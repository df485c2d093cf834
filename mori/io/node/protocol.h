// What the two ends of a link within one node share.
#pragma once

#include <atomic>
#include <cstdint>

namespace mori::io {

// The initiator makes the copies, so the target cannot stop one. This page, which both have mapped,
// tells the target when none is under way, even if the initiator has been stopped.
//
// The initiator sets `busy` and then reads `withdrawals`. It copies only if it has been told of
// that many withdrawals. The target increments `withdrawals` and then reads `busy`. With sequential
// consistency, at least one of them sees the other.
struct RevocationGuard {
  // In one process the page has two addresses, which ThreadSanitizer takes for two pages.
#ifdef __SANITIZE_THREAD__
  static inline std::atomic<uint64_t> all_leaves;
  void Leave() {
    all_leaves.fetch_add(1, std::memory_order_release);
    busy = 0;
  }
  bool idle() const {
    return busy == 0 && all_leaves.load(std::memory_order_acquire) != UINT64_MAX;
  }
#else
  void Leave() { busy = 0; }
  bool idle() const { return busy == 0; }
#endif

  std::atomic<uint64_t> withdrawals;
  std::atomic<uint64_t> busy;
};

}  // namespace mori::io

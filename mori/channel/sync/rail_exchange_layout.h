// Where a RailExchange keeps its words and inboxes, in each rank's part of a region. The memory
// starts as zeros.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

class RailExchangeLayout {
 public:
  static constexpr int kMaxWindow = 4;
  // What a block's scratch memory holds for the proxy's rings, and for each link.
  static constexpr int kRingScratchBytes = 32;
  static constexpr int kLinkScratchBytes = 20;

  RailExchangeLayout() = default;
  // `start` is a multiple of 128, `window` a power of two, and `slot_bytes` a multiple of 16.
  RailExchangeLayout(int64_t start, int links, int window, int64_t slot_bytes)
      : start_(start),
        flags_(start + RoundUp(2 * kLine + links * kWord, kLine)),
        inboxes_(flags_ + RoundUp(2 * kWord * window * links, kLine)),
        slot_bytes_(static_cast<int32_t>(slot_bytes)),
        links_(links),
        window_(window) {}

  // The offset after the last inbox.
  int64_t end() const { return Inbox(links_, 0); }
  MORI_HOST_DEVICE int links() const { return links_; }
  // How many rounds a link can have in flight.
  MORI_HOST_DEVICE int window() const { return window_; }
  // What one round can carry to a peer.
  MORI_HOST_DEVICE int64_t slot_bytes() const { return slot_bytes_; }

  MORI_HOST_DEVICE int scratch_bytes() const {
    return kRingScratchBytes + kLinkScratchBytes * links_;
  }

  // Only their own rank writes these three. The first counts the sends that its blocks have
  // finished together, the second the blocks that have reached a call's `send`, and the third the
  // rounds that have gone to a link.
  MORI_HOST_DEVICE int64_t Sends() const { return start_; }
  MORI_HOST_DEVICE int64_t Arrivals(uint32_t send) const {
    return start_ + kLine + send % (2 * kMaxWindow) * kWord;
  }
  MORI_HOST_DEVICE int64_t Rounds(int link) const { return start_ + 2 * kLine + link * kWord; }

  MORI_HOST_DEVICE int64_t Flag(int link, uint32_t round) const {
    return flags_ + SlotOf(link, round) * kWord;
  }
  MORI_HOST_DEVICE int64_t Inbox(int link, uint32_t round) const {
    return inboxes_ + SlotOf(link, round) * slot_bytes_;
  }

 private:
  static constexpr int64_t kWord = sizeof(uint64_t);
  static constexpr int64_t kLine = 128;

  MORI_HOST_DEVICE int64_t SlotOf(int link, uint32_t round) const {
    return int64_t{2} * window_ * link + (round & (2 * window_ - 1));
  }

  int64_t start_ = 0;
  int64_t flags_ = 0;
  int64_t inboxes_ = 0;
  int32_t slot_bytes_ = 0;
  int32_t links_ = 0;
  int32_t window_ = 0;
};

}  // namespace mori

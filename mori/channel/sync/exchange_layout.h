// Where an Exchange and its LlPackets keep their words and buffers, in each rank's part of a
// region. The memory starts as zeros. Each block has an area of its own, and talks only to the same
// block of a peer.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

class ExchangeLayout {
 public:
  // How many words a flag has: the call's own payloads, and then its signature.
  static constexpr int kWords = 4;
  static constexpr int kSignature = kWords - 1;
  // A flag word's low bits are its payload, and its top byte is the round's number. A byte is
  // enough, since every round overwrites all words.
  static constexpr int kPayloadBits = 56;
  static constexpr uint64_t kPayloadMask = (uint64_t{1} << kPayloadBits) - 1;

  // What fits beside a flag in a CPU's cache line, and so arrives with it.
  static constexpr int64_t kBriefBytes = 32;

  // An LL packet carries 8 bytes of data in 16.
  static constexpr int64_t kPacketData = 8;
  static constexpr int64_t kPacketBytes = 16;

  static constexpr int64_t kSmallestSlot = 256;

  ExchangeLayout() = default;
  // `slot_bytes` is a multiple of kSmallestSlot.
  ExchangeLayout(int ranks, int64_t slot_bytes, bool has_packets)
      : ranks_(ranks),
        slot_bytes_(static_cast<int32_t>(slot_bytes)),
        flags_(RoundUp<int32_t>((ranks + 1) * kWord, kLine)),
        inboxes_(flags_ + int64_t{ranks} * kLine),
        packets_(inboxes_ + ranks * (2 * slot_bytes)),
        block_bytes_(packets_ + (has_packets ? ranks * (2 * kPacketBytes * packets()) : 0)) {}

  int64_t block_bytes() const { return block_bytes_; }
  // What one round can carry from a block to a peer.
  MORI_HOST_DEVICE int64_t slot_bytes() const { return slot_bytes_; }
  // How many LL packets one call can send from a block to a peer.
  MORI_HOST_DEVICE int packets() const { return slot_bytes_ / 64; }

  // The offset of the count of a block's rounds with `peer`. Only its own rank uses it.
  MORI_HOST_DEVICE int64_t Rounds(int block, int peer) const {
    return block * block_bytes_ + int64_t{peer} * kWord;
  }
  // The offset of the count of a block's calls with LL packets. Only its own rank uses it.
  MORI_HOST_DEVICE int64_t PacketCalls(int block) const { return Rounds(block, ranks_); }

  MORI_HOST_DEVICE int64_t Flag(int block, int from, uint32_t round, int word) const {
    return block * block_bytes_ + (flags_ + from * kLine + round % 2 * (kLine / 2) + word * kWord);
  }
  MORI_HOST_DEVICE int64_t Brief(int block, int from, uint32_t round) const {
    return Flag(block, from, round, kWords);
  }
  MORI_HOST_DEVICE int64_t Inbox(int block, int from, uint32_t round) const {
    return block * block_bytes_ + inboxes_ + int64_t{2 * from + round % 2} * slot_bytes_;
  }
  MORI_HOST_DEVICE int64_t Packet(int block, int from, uint32_t call, int index) const {
    return block * block_bytes_ + packets_ +
           ((2 * from + call % 2) * packets() + index) * kPacketBytes;
  }

  // The scratch memory that an Exchange needs: a multiple of 8.
  MORI_HOST_DEVICE int scratch_bytes() const { return 16 * (ranks_ + 1); }

 private:
  static constexpr int kWord = sizeof(uint64_t);
  static constexpr int kLine = 128;

  int32_t ranks_ = 0;
  int32_t slot_bytes_ = 0;
  int32_t flags_ = 0;
  int64_t inboxes_ = 0;
  int64_t packets_ = 0;
  int64_t block_bytes_ = 0;
};

}  // namespace mori

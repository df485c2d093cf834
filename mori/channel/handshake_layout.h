// Where a handshake keeps its words, in each rank's part of a region. They start as zeros.
#pragma once

#include <bit>
#include <cstdint>

#include "mori/base/divisor.h"

namespace mori {

class HandshakeLayout {
 public:
  // The words of an opening. The call's numbers follow these two.
  static constexpr int kSignature = 0;
  static constexpr int kTeams = 1;
  static constexpr int kPreamble = 2;

  // A word's top byte is its call's. That is enough, since every call overwrites all of them.
  static constexpr int kPayloadBits = 56;

  struct Shape {
    int ranks;
    int values;
    uint32_t largest_value;
    int max_teams;
    bool has_receipts;
  };

  HandshakeLayout() = default;
  // `offset` is a multiple of 128.
  HandshakeLayout(int64_t offset, const Shape& shape)
      : offset_(offset),
        ranks_(shape.ranks),
        value_bits_(shape.ranks * (kPreamble + shape.values) <= kWordsAtOnce
                        ? 32
                        : static_cast<int>(std::bit_width(shape.largest_value | 1))),
        values_per_word_(kPayloadBits / value_bits_),
        words_(kPreamble + DivideUp(shape.values, values_per_word_)),
        max_teams_(shape.max_teams),
        receipts_(shape.has_receipts ? shape.max_teams : 0),
        row_bytes_(RoundUp<int64_t>((words_.value() + max_teams_ + receipts_) * kWord, 64)) {}

  // Saves sends from polling for receipts that no rank has a team for. The same on all ranks.
  void LimitReceipts(int most_teams) { receipts_ = Min(receipts_, most_teams); }

  int64_t end() const { return Opening(ranks_.value(), 0); }
  int max_teams() const { return max_teams_; }
  MORI_HOST_DEVICE const Divisor& ranks() const { return ranks_; }
  MORI_HOST_DEVICE const Divisor& words() const { return words_; }
  MORI_HOST_DEVICE int value_bits() const { return value_bits_; }
  MORI_HOST_DEVICE int values_per_word() const { return values_per_word_; }
  MORI_HOST_DEVICE int receipts() const { return receipts_; }

  // How many calls have ended, and how many have been sent. Only their own rank uses them.
  MORI_HOST_DEVICE int64_t Calls() const { return offset_; }
  MORI_HOST_DEVICE int64_t Sends() const { return offset_ + kWord; }
  // The last send's pair number and signature.
  MORI_HOST_DEVICE int64_t LastSend() const { return offset_ + 2 * kWord; }

  MORI_HOST_DEVICE int64_t Opening(int from, int word) const {
    return offset_ + 128 + from * row_bytes_ + word * kWord;
  }
  // A rank's other words follow its opening's.
  MORI_HOST_DEVICE int ClosingIndex(int team) const { return words_.value() + team; }
  MORI_HOST_DEVICE int ReceiptIndex(int team) const { return ClosingIndex(max_teams_ + team); }
  MORI_HOST_DEVICE int64_t Closing(int from, int team) const {
    return Opening(from, ClosingIndex(team));
  }
  MORI_HOST_DEVICE int64_t Receipt(int from, int team) const {
    return Opening(from, ReceiptIndex(team));
  }

  // The scratch memory that a Handshake needs, in 32-bit words, aligned to 8 bytes.
  MORI_HOST_DEVICE int scratch_words() const { return ranks_.value() + 4; }

 private:
  static constexpr int64_t kWord = sizeof(uint64_t);
  // About what a team's lanes poll side by side. Beyond that, numbers share words.
  static constexpr int kWordsAtOnce = 512;

  int64_t offset_ = 0;
  Divisor ranks_;
  int32_t value_bits_ = 0;
  int32_t values_per_word_ = 0;
  Divisor words_;
  int32_t max_teams_ = 0;
  int32_t receipts_ = 0;
  int64_t row_bytes_ = 0;
};

}  // namespace mori

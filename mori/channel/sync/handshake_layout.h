// Where a handshake keeps its words, in each rank's part of a region. They start as zeros.
#pragma once

#include <bit>
#include <cstdint>

#include "mori/base/divisor.h"

namespace mori {

// Which handshake a kernel has: a call is one whole kernel, or a send and a receive.
enum class CallPart : uint8_t { kWhole, kSend, kReceive };

// The start of a handshake's scratch memory. A count of blocks for each rank follows it.
struct HandshakeState {
  uint64_t call;
  uint32_t block_bound;     // at least as many blocks as any rank has
  uint32_t sent_signature;  // in a receive: the signature of this rank's send
};

// Each rank has a row of words in every rank's part: its opening, a closing for each block, and
// optionally one more *block word* for each. That is an acknowledgement in a split call, and says
// that the block has started in a whole one.
class HandshakeLayout {
 public:
  // The first two words of an opening. The call's numbers follow them.
  static constexpr int kSignature = 0;
  static constexpr int kBlocks = 1;
  static constexpr int kPreamble = 2;

  // An opening word's low bits are its payload, and its top byte is the call's number. A byte is
  // enough, since every call overwrites all words.
  static constexpr int kPayloadBits = 56;

  struct Shape {
    int ranks;
    int values;
    uint32_t largest_value;
    int max_blocks;
    bool has_block_words;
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
        max_blocks_(shape.max_blocks),
        block_words_(shape.has_block_words ? shape.max_blocks : 0),
        row_bytes_(RoundUp<int64_t>((words_.value() + max_blocks_ + block_words_) * kWord, 64)) {}

  // Saves polling the words of blocks that no rank has. `most_blocks` is the same on all ranks.
  void LimitBlockWords(int most_blocks) { block_words_ = Min(block_words_, most_blocks); }

  int64_t end() const { return Opening(ranks_.value(), 0); }
  int max_blocks() const { return max_blocks_; }
  MORI_HOST_DEVICE const Divisor& ranks() const { return ranks_; }
  MORI_HOST_DEVICE const Divisor& words() const { return words_; }
  MORI_HOST_DEVICE int value_bits() const { return value_bits_; }
  MORI_HOST_DEVICE int values_per_word() const { return values_per_word_; }
  MORI_HOST_DEVICE int block_words() const { return block_words_; }

  // The offset of the count of calls that have ended. Only its own rank uses it.
  MORI_HOST_DEVICE int64_t Calls() const { return offset_; }
  // The offset of the count of sends. Only its own rank uses it.
  MORI_HOST_DEVICE int64_t Sends() const { return offset_ + kWord; }
  // The offset of the last send's pair number and signature.
  MORI_HOST_DEVICE int64_t LastSend() const { return offset_ + 2 * kWord; }

  MORI_HOST_DEVICE int64_t Opening(int from, int word) const {
    return offset_ + 128 + from * row_bytes_ + word * kWord;
  }
  // Indices in a rank's row, where the closings and block words follow the opening.
  MORI_HOST_DEVICE int ClosingIndex(int block) const { return words_.value() + block; }
  MORI_HOST_DEVICE int BlockWordIndex(int block) const { return ClosingIndex(max_blocks_ + block); }
  MORI_HOST_DEVICE int64_t Closing(int from, int block) const {
    return Opening(from, ClosingIndex(block));
  }
  MORI_HOST_DEVICE int64_t BlockWord(int from, int block) const {
    return Opening(from, BlockWordIndex(block));
  }

  // The scratch memory that a handshake needs, in 32-bit words, aligned to 8 bytes.
  MORI_HOST_DEVICE int scratch_words() const {
    return ranks_.value() + int{sizeof(HandshakeState)} / 4;
  }

 private:
  static constexpr int64_t kWord = sizeof(uint64_t);
  // About how many words a block's lanes poll side by side. Beyond that, numbers share words.
  static constexpr int kWordsAtOnce = 512;

  int64_t offset_ = 0;
  Divisor ranks_;
  int32_t value_bits_ = 0;
  int32_t values_per_word_ = 0;
  Divisor words_;
  int32_t max_blocks_ = 0;
  int32_t block_words_ = 0;
  int64_t row_bytes_ = 0;
};

}  // namespace mori

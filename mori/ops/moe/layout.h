// What the host and the kernels of a plan agree on: where a slot's buffers are, and how a call's
// rows are shared out.
#pragma once

#include <cstdint>

#include "mori/base/divisor.h"
#include "mori/channel/context.h"
#include "mori/channel/sync/handshake_layout.h"

namespace mori::moe {

inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxSlots = 16;
inline constexpr int kMaxBlocks = 256;
// The most bins that a block's scratch memory can count.
inline constexpr int kMaxBins = 1536;

// A *bin* is a run of rows on one rank: all that the rank receives in the token layout, and one
// local expert's rows in the expert layout. Bins are numbered by rank, and then by local expert.
struct Bins {
  bool by_expert = false;
  bool merges = false;  // a token has one row in a bin, however many of its slots name that expert
  int32_t count = 0;
  Divisor per_rank;
  Divisor alignment;
  int32_t fixed_rows = 0;  // the rows in each bin; zero if the bins are packed

  MORI_HOST_DEVICE int32_t Padded(int32_t rows) const {
    return (rows + alignment.value() - 1) / alignment * alignment.value();
  }
};

// Offsets in each rank's part of a slot's region.
struct RowAreas {
  int64_t expert_ids = 0;
  int64_t weights = 0;
  int64_t scales = 0;
  int64_t tokens = 0;
};
// What a slot remembers of the rows that it holds.
struct Holding {
  int32_t count;
  uint32_t dispatch;   // as in the header of the rows' route
  int32_t fixed_rows;  // Bins::fixed_rows of the last dispatch that wrote ids
};

struct Areas {
  // Peers use none of `holding`, `expert_counts`, `expert_offsets` and `cleared_rows`.
  int64_t holding = 0;
  int64_t expert_counts = 0;
  int64_t expert_offsets = 0;
  // For each bin, the rows at the end of its room whose ids were left at -1. A new slot has none.
  int64_t cleared_rows = 0;

  int64_t source_ranks = 0;
  int64_t source_indices = 0;
  RowAreas received;

  // What a send leaves for the ranks to fetch: this rank's tokens, and their hops.
  int64_t outbox_hops = 0;
  RowAreas outbox;

  int64_t weight_gradients = 0;
  int64_t expert_output = 0;
};

// What every kernel of a plan is given.
struct Slot {
  ChannelContext context;
  Region region;
  HandshakeLayout handshake;  // the handshake of this kind of call
  uint32_t pair = 0;          // tells a send and its receive from the slot's others
  Areas areas;
  Bins bins;
  uint64_t plan_id = 0;  // random, and different on each rank
  int32_t index = 0;
  int32_t top_k = 0;
  Divisor by_top_k;
  Divisor labels;  // the ids and weights that a received row has: top_k, or one
  int32_t capacity = 0;

  void Rename(Operation operation) { context.call = context.call.As(operation); }

  template <class T = char>
  MORI_HOST_DEVICE T* Local(int64_t offset) const {
    return region.Own<T>(context.rank, offset);
  }
  MORI_HOST_DEVICE Holding& holding() const { return *Local<Holding>(areas.holding); }
};

// What a dispatch does beyond sending rows as they are in the token layout. The kernels take this
// by value, so that a fast-path kernel, which knows it to be empty, has none of the code: at a few
// tokens, fetching instructions is much of a kernel's time.
struct Features {
  bool by_expert = false;
  bool capped = false;  // the rows may not fit, so the call has to check
  bool zero_padding = false;
  bool replay = false;
  bool placed = false;
  bool counts_load = false;
  bool quantizes = false;
  bool column_scales = false;

  bool operator==(const Features&) const = default;

  MORI_HOST_DEVICE int own_bins(const Slot& slot) const {
    return by_expert ? slot.bins.per_rank.value() : 1;
  }
  MORI_HOST_DEVICE int first_own_bin(const Slot& slot) const {
    return slot.context.rank * own_bins(slot);
  }
  MORI_HOST_DEVICE int RankOf(const Slot& slot, int bin) const {
    return by_expert ? bin / slot.bins.per_rank : bin;
  }
};

// How a call's rows are shared out: a run of tokens to each block, and pieces of them to its
// workers.
struct RowSplit {
  int32_t tokens = 0;
  int32_t tokens_per_block = 0;
  int32_t workers = 0;  // the workers in each block
  int32_t pieces = 0;
  Divisor tasks;  // the tasks of each token: its pieces, and then any others
  int64_t row_bytes = 0;
  int64_t piece_bytes = 0;

  MORI_HOST_DEVICE Range TokensOf(int block) const { return Part(tokens, tokens_per_block, block); }
  MORI_HOST_DEVICE Range Piece(int piece) const { return Part(row_bytes, piece_bytes, piece); }
};

// Each worker has room in scratch memory for a list of top_k rows, of any kind.
inline constexpr int64_t kListEntryBytes = 16;

template <class Row, Worker W>
MORI_DEVICE Row* ListOf(W& worker, const Slot& slot) {
  static_assert(sizeof(Row) <= kListEntryBytes);
  const int offset = worker.index() * slot.top_k * int{kListEntryBytes};
  return reinterpret_cast<Row*>(worker.scratch() + offset);
}

}  // namespace mori::moe

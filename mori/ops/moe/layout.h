// What the host and the kernels of a plan agree on: where experts, buffers and routes are.
#pragma once

#include <cstdint>

#include "mori/base/divisor.h"
#include "mori/channel/handshake.h"

namespace mori::moe {

inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxSlots = 16;
inline constexpr int kMaxTeams = 256;

// Contiguous runs, of which the first `longer` have one more expert.
class Placement {
 public:
  Placement() = default;
  Placement(int experts, int ranks)
      : experts_(experts),
        longer_(experts % ranks),
        run_(experts / ranks),
        long_run_(run_ + 1),
        short_run_(Max(run_, 1)) {}

  MORI_HOST_DEVICE int experts() const { return experts_; }
  MORI_HOST_DEVICE int FirstExpert(int rank) const { return rank * run_ + Min(rank, longer_); }
  MORI_HOST_DEVICE int RankOf(int expert) const {
    return expert < FirstExpert(longer_) ? expert / long_run_ : (expert - longer_) / short_run_;
  }

 private:
  int experts_ = 0;
  int longer_ = 0;
  int run_ = 0;
  Divisor long_run_;
  Divisor short_run_;
};

// Only its own rank uses this part of a slot.
struct SlotCounts {
  int32_t received;
  // The rows at the end of the ids that read -1 already. So a new slot, all zeros, has none.
  int32_t cleared_rows;
};

// Offsets in each rank's part of a slot's region. The handshake's numbers are the rows that the
// sender has for each rank.
struct SlotLayout {
  HandshakeLayout handshake;
  int64_t counts = 0;
  int64_t expert_ids = 0;
  int64_t weights = 0;
  int64_t source_ranks = 0;
  int64_t source_indices = 0;
  int64_t scales = 0;
  int64_t tokens = 0;
  int64_t expert_output = 0;
  int64_t bytes = 0;
};

// What every kernel of a plan is given.
struct Slot {
  ChannelContext context;
  Region region;
  SlotLayout layout;
  uint64_t plan_id = 0;  // random, and different on each rank
  int32_t index = 0;
  int32_t top_k = 0;
  Divisor by_top_k;
  int32_t capacity = 0;
};

// Where one of a token's top-k slots sent it: the `index`th row that this rank sent to `rank`. The
// rank is -1 if the slot is unused, or an earlier slot names the same rank.
struct alignas(8) Hop {
  int32_t rank;
  int32_t index;
};

struct alignas(8) RouteHeader {
  uint64_t plan_id;
  uint32_t dispatch;  // which one it was; the same on all ranks
  int32_t tokens;
  int32_t received;
  // The received rows that came from this rank.
  int32_t own_begin;
  int32_t own_end;
};

// A route is a header, the row at which this rank's tokens start on each rank, and the hops.
struct RouteView {
  RouteHeader* header = nullptr;
  int32_t* first_rows = nullptr;
  Hop* hops = nullptr;

  static int64_t HopsOffset(int ranks) {
    return int64_t{sizeof(RouteHeader)} +
           RoundUp<int64_t>(ranks * int64_t{sizeof(int32_t)}, sizeof(Hop));
  }
  static RouteView At(void* data, int ranks) {
    char* bytes = static_cast<char*>(data);
    return {static_cast<RouteHeader*>(data),
            reinterpret_cast<int32_t*>(bytes + sizeof(RouteHeader)),
            reinterpret_cast<Hop*>(bytes + HopsOffset(ranks))};
  }
};

// How a call's rows are shared out: a run of tokens to each team, and pieces of them to its
// workers.
struct RowSplit {
  int32_t tokens = 0;
  int32_t tokens_per_team = 0;
  int32_t workers = 0;  // in each team
  int32_t pieces = 0;
  Divisor tasks;  // for each token: its pieces, and then any others
  int64_t row_bytes = 0;
  int64_t piece_bytes = 0;

  MORI_HOST_DEVICE Range TokensOf(int team) const { return Part(tokens, tokens_per_team, team); }
  MORI_HOST_DEVICE Range Piece(int piece) const { return Part(row_bytes, piece_bytes, piece); }
};

}  // namespace mori::moe

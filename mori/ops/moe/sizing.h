// From a plan's options to the sizes of its buffers, and from a call's shape to its grid.
#pragma once

#include "absl/status/statusor.h"
#include "mori/ops/moe/layout.h"
#include "mori/ops/moe/moe.h"

namespace mori::moe {

// Checks the options, and fills in the default dtype.
absl::StatusOr<MoeOptions> CompleteOptions(MoeOptions options, int ranks);

SlotLayout LayOutSlot(const MoeOptions& options, int ranks);

// The block budget, given how many teams this rank can have running on `device`.
absl::StatusOr<int> ChooseBlocks(const MoeOptions& options, const DeviceInfo& device,
                                 int resident_teams);

struct SplitRequest {
  int64_t tokens;
  int64_t row_bytes;
  int blocks;
  int workers_per_team;
  int other_tasks;  // for each token, beside the pieces of its row
};
RowSplit SplitRows(const SplitRequest& request);
int TeamsOf(const RowSplit& split);

// As many words of 32 tokens as the router needs, or as scratch memory has room for.
int TileWords(int64_t tokens, int ranks);

}  // namespace mori::moe

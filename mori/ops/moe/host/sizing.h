// From a plan's options to the sizes of its buffers, and from a call's shape to its grid.
#pragma once

#include "absl/status/statusor.h"
#include "mori/device/device.h"
#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/host/internode_sizing.h"
#include "mori/ops/moe/layout.h"
#include "mori/ops/moe/moe_types.h"

namespace mori::moe {

// Checks the options, and fills in the defaults.
absl::StatusOr<MoeOptions> CompleteOptions(MoeOptions options, int ranks);

struct SlotLayout {
  // On one node, the handshake of each kind of call. A dispatch opens with the rows that the rank
  // sends to each bin, and a split one adds the rank's number of tokens.
  HandshakeLayout whole_calls;
  HandshakeLayout split_dispatches;
  HandshakeLayout split_combines;
  Areas areas;
  Mailboxes boxes;  // on several nodes
  int64_t bytes = 0;
};

// BinsOf(), MayOverflow(), LabelsOf() and LayOutSlot() take the result of CompleteOptions().
Bins BinsOf(const MoeOptions& options, int ranks);
bool MayOverflow(const MoeOptions& options, int ranks);
int LabelsOf(const MoeOptions& options);
SlotLayout LayOutSlot(const MoeOptions& options, int ranks, NodeShape shape = {});

// The block budget, given how many blocks this rank can have running on `device`.
absl::StatusOr<int> ChooseBlocks(const MoeOptions& options, const DeviceInfo& device,
                                 int resident_blocks, bool one_node);

struct SplitRequest {
  int64_t tokens;
  int64_t row_bytes;
  int blocks;
  int workers_per_block;
  int other_tasks;  // a token's tasks beside the pieces of its row
};
RowSplit SplitRows(const SplitRequest& request);
int BlocksOf(const RowSplit& split);

// The size of a tile in words of 32 tokens: as many as the router needs, or as scratch memory has
// room for.
int TileWords(int64_t tokens, int ranks);

// The words at the start, which the router and the workers' lists share, are at least `shared`.
DispatchScratch LayOutScratch(const DispatchArgs& args, int shared = 0);

}  // namespace mori::moe

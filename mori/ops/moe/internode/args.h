// What the kernels of a plan on several nodes are given.
#pragma once

#include <cstdint>

#include "mori/ops/moe/combine/combine_args.h"
#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/internode/mailboxes.h"

namespace mori::moe {

// How many records a block of a dispatch looks at together.
inline constexpr int kWindowRecords = 256;

// `split` is for the rows that arrive. The scratch memory's first_rows, and so the route's, are by
// source: entry `from * per_rank + local` is where the rows of rank `from` start in this rank's bin
// `local`. Its `tokens` are the records in each rank's list.
struct InternodeDispatchArgs : DispatchArgs {
  // Whether this rank's list for its own node has only labels. A whole call of a rank that is alone
  // there takes its own rows from the caller, unless it quantizes them.
  MORI_DEVICE bool LeavesOwnRows(const Topology& topology) const {
    return internode.part == CallPart::kWhole && !features.quantizes &&
           topology.SizeOf(topology.node) == 1;
  }

  InternodeCall internode;
  // Whether a rank may lack room. Then a list's head has the rows for all bins, and not only for
  // those of its node, so that all ranks find the same overflow.
  bool may_overflow = false;
  // Offsets in scratch memory, in 32-bit words.
  int32_t inboxes = 0;  // an entry for each rank
  int32_t window = 0;   // twice kWindowRecords
};

// `split` is for a batch of a gateway's records.
struct InternodeCombineArgs : CombineArgs {
  InternodeCall internode;
  MessageFormat sums;
  StagedRows staged;
  bool has_own_weights = false;  // whether `weights` are other than the route's
  int32_t requests = 0;          // an offset in scratch memory, with a word for each rail index
};

}  // namespace mori::moe

// How large the workspace is on one node, how a call is cut up, and which algorithm it takes. The
// thresholds come from `mori bench allreduce --algorithm`: see docs/collectives.md.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "mori/channel/sync/exchange_layout.h"
#include "mori/device/device.h"
#include "mori/ops/collectives/collective_types.h"
#include "mori/ops/collectives/pieces.h"

namespace mori::collectives {

struct Cut {
  Grid grid;  // without the scratch memory
  Shares shares;
};

// Ranks with the same kind of device get the same answers, except for a Grid's workers.
class Sizing {
 public:
  // How many blocks this rank would take, given how many it can have running on `device`.
  static int OwnBlocks(const CollectivesOptions& options, const DeviceInfo& device,
                       int resident_blocks, int ranks, bool all_mapped);
  static absl::StatusOr<Sizing> Create(const DeviceInfo& device, int ranks, int blocks,
                                       int64_t workspace_bytes);

  const ExchangeLayout& layout() const { return layout_; }
  // Whether workers have lanes, as on a GPU.
  bool simt() const { return workers_ > 1; }
  int blocks() const { return blocks_; }
  // The number of other ranks, and at least one.
  const Divisor& others() const { return others_; }
  int64_t workspace_bytes() const { return blocks_ * layout_.block_bytes(); }

  AllReduceAlgorithm AlgorithmFor(int64_t bytes) const;
  bool FitsPackets(int64_t bytes) const;
  // Whether sending `bytes` to each peer through the workspace, which takes one round, beats the
  // two rounds around an access in place.
  bool StagesAnyway(int64_t bytes) const;

  // The bytes of one rank's slice, when `bytes` are divided among `owners` ranks.
  static int64_t SliceOf(int64_t bytes, int owners);
  // Cuts up a call with slices of `bytes`, of which a block copies up to `copies` between two
  // rounds.
  Cut CutSlices(int64_t bytes, int copies) const;
  Cut CutPackets(int64_t bytes) const;
  // Cuts up a call whose size only some ranks know. This rank moves about `bytes` with each peer.
  Cut CutForAnySize(int64_t bytes) const;

 private:
  int peers() const { return others_.value(); }
  int64_t BlockPacketBytes() const;
  Cut WithWorkers(int blocks, int64_t block_bytes, int copies) const;

  ExchangeLayout layout_;
  int ranks_ = 0;
  Divisor others_;
  int blocks_ = 0;
  int workers_ = 0;
};

}  // namespace mori::collectives

// The *combine index*, with which a combine crosses nodes: each rank tells its gateways which rows
// its tokens have, and each gateway returns its node's sum for every token that has a row there.
#pragma once

#include <cstdint>

#include "mori/channel/access/peer_access.h"
#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

// Where the row of one top-k slot is. `row` is complemented if the slot adds nothing to the sum,
// since it has no weight of its own and an earlier slot of the token shares the row.
struct IndexEntry {
  int32_t rank;  // negative if the slot is unused
  int32_t row;
  float weight;
};

// Offsets in a slot's InternodeAreas. A combine index is a header with its number of tokens, and
// then an IndexEntry for each top-k slot.
struct InternodeOffsets {
  static constexpr int64_t kHeaderBytes = 16;

  MORI_DEVICE int64_t OwnIndex() const { return internode.combine_index; }
  MORI_DEVICE int64_t PeerIndex(int rail_index) const {
    return internode.combine_index + (1 + rail_index) * internode.combine_index_bytes;
  }
  MORI_DEVICE int64_t PeerSums(int rail_index) const {
    return internode.sums + rail_index * internode.sums_bytes;
  }
  // Where a rank of node `at` has the sums that came from node `from`.
  MORI_DEVICE int64_t Sums(int at, int from) const {
    return PeerSums(topology.max_rail_peers() + Topology::AmongOthers(at, from));
  }
  MORI_DEVICE int64_t Returned(int at, int from, int block) const {
    return internode.returned + (int64_t{Topology::AmongOthers(at, from)} * kMaxBlocks + block) * 8;
  }

  const InternodeAreas& internode;
  const Topology& topology;
};

// Builds this rank's combine index and sends it to its gateways. All workers of a launch call it,
// before they close. `weights` may be null. Fails the communicator if the route names a row that
// does not exist.
template <Worker W>
MORI_DEVICE bool SendCombineIndex(const PeerAccess<W>& access, const Slot& slot,
                                  const RouteView& route, int32_t tokens, const float* weights) {
  W& worker = access.worker();
  const Topology& topology = access.topology();
  const InternodeOffsets offsets{slot.areas.internode, topology};
  const Range own = Part(tokens, DivideUp(tokens, worker.blocks()), worker.block());
  const Range cells{own.begin * slot.top_k, own.end * slot.top_k};
  auto* const combine_index =
      slot.Local<IndexEntry>(offsets.OwnIndex() + InternodeOffsets::kHeaderBytes);
  if (!worker.BlockAll(static_cast<int>(cells.size()), [&](int i) {
        const int64_t cell = cells.begin + i;
        const Hop hop = route.hops[cell];
        combine_index[cell] = {-1, -1, 0};
        if (hop.bin == -1) return true;
        if (hop.bin < 0 || hop.bin >= slot.bins.count) return RefuseRoute<typename W::Lane>(slot);
        const int64_t row = int64_t{route.sent[hop.bin].first} + hop.Maker().index;
        if (row < 0 || row >= slot.capacity) return RefuseRoute<typename W::Lane>(slot);
        combine_index[cell] = {
            hop.bin / slot.bins.per_rank,
            static_cast<int32_t>(hop.makes_row() || weights != nullptr ? row : ~row),
            weights == nullptr ? 1.0F : weights[cell]};
        return true;
      })) {
    return false;
  }
  const bool leads = worker.block() == 0;
  worker.BlockForEach(leads ? 1 : 0,
                      [&](int) { *slot.Local<int32_t>(offsets.OwnIndex()) = tokens; });
  W::Lane::FlushWrites();
  worker.BlockSync();
  const int64_t begin =
      leads ? 0 : InternodeOffsets::kHeaderBytes + cells.begin * int64_t{sizeof(IndexEntry)};
  const int64_t end = InternodeOffsets::kHeaderBytes + cells.end * int64_t{sizeof(IndexEntry)};
  worker.BlockForEach(topology.nodes - 1, [&](int other) {
    const int node = Topology::Other(topology.node, other);
    const int rank = slot.context.rank;
    access.NetPutInLane(
        {topology.Gateway(rank, node), offsets.PeerIndex(topology.RailIndex(rank, node)) + begin},
        slot.Local(offsets.OwnIndex() + begin), end - begin);
  });
  return true;
}

}  // namespace mori::moe

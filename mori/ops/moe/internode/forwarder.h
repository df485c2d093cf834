// Sends what a dispatch's send has left in its outbox to this rank's gateways. Each gateway gets
// the tokens that its node needs, once, and at the same offsets in its copy of the outbox.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/internode/chunks.h"

namespace mori::moe {

// Where the gateway on `node` has its copy of the bytes at `offset`, which are in the outbox of
// `rail_peer`.
MORI_DEVICE PeerAddress MirrorOf(const Slot& slot, const Topology& topology, int rail_peer,
                                 int node, int64_t offset) {
  const InternodeAreas& internode = slot.areas.internode;
  return {topology.Gateway(rail_peer, node),
          internode.peer_outboxes + topology.RailIndex(rail_peer, node) * internode.outbox_bytes +
              (offset - slot.areas.outbox_hops)};
}

// All workers of a block make the calls.
template <Worker W>
class Forwarder {
 public:
  MORI_DEVICE Forwarder(PeerAccess<W> access, const DispatchArgs& args, Features features)
      : access_(access), args_(args), slot_(args.slot), features_(features) {}

  MORI_DEVICE void SendRows(Range chunk) const {
    const RowAreas& outbox = slot_.areas.outbox;
    SendRuns(
        access_, topology().nodes - 1, chunk,
        [&](int other, int token) { return Needs(NodeAt(other), token); },
        [&](int other, Range run) {
          SendArea(other, outbox.tokens, args_.row_bytes, run);
          SendArea(other, outbox.scales, args_.scales.row_bytes, run);
        });
  }

  // Sends the hops, ids and weights, after the rows. Every node gets them for all tokens, since
  // they say which tokens are for it.
  MORI_DEVICE void SendLabels(Range tokens) const {
    const Areas& areas = slot_.areas;
    access_.worker().BlockForEach(topology().nodes - 1, [&](int other) {
      SendArea(other, areas.outbox_hops, slot_.top_k * int64_t{sizeof(Hop)}, tokens);
      if (features_.replay) return;
      SendArea(other, areas.outbox.expert_ids, int64_t{4} * slot_.top_k, tokens);
      SendArea(other, areas.outbox.weights, int64_t{4} * slot_.top_k, tokens);
    });
  }

 private:
  MORI_DEVICE const Topology& topology() const { return access_.topology(); }
  MORI_DEVICE int NodeAt(int other) const { return Topology::Other(topology().node, other); }

  MORI_DEVICE bool Needs(int node, int token) const {
    MORI_NO_UNROLL
    for (int k = 0; k < slot_.top_k; ++k) {
      const Hop hop = args_.batch.hops[token * slot_.top_k + k];
      if (hop.makes_row() && topology().NodeOf(features_.RankOf(slot_, hop.bin)) == node)
        return true;
    }
    return false;
  }

  MORI_DEVICE void SendArea(int other, int64_t area, int64_t token_bytes, Range tokens) const {
    const int64_t offset = area + tokens.begin * token_bytes;
    access_.NetPutInLane(MirrorOf(slot_, topology(), slot_.context.rank, NodeAt(other), offset),
                         slot_.Local(offset), tokens.size() * token_bytes);
  }

  PeerAccess<W> access_;
  const DispatchArgs& args_;
  const Slot& slot_;
  Features features_;
};

}  // namespace mori::moe

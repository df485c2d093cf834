// What the collectives' kernels across nodes share: an Exchange within the node, a RailExchange
// between nodes, and the outboxes from which that sends.
#pragma once

#include <cstdint>

#include "mori/channel/sync/exchange.h"
#include "mori/channel/sync/rail_exchange.h"

namespace mori::collectives {

// Messages, and the parts that they are cut into, start at multiples of this.
inline constexpr int64_t kMessageUnit = 16;

struct InternodeArgs {
  // The scratch memory that Exchanges take beyond the Exchange's own: a multiple of 8.
  MORI_HOST_DEVICE int ScratchBytes() const {
    return RoundUp(4 * node_size + rails.scratch_bytes(), 8);
  }

  ExchangeCall call;  // its layout is for the largest node
  RailExchangeLayout rails;
  int64_t outboxes = 0;  // where they start in the region
  int32_t nodes = 0;
  int32_t node = 0;  // this rank's node
  int32_t node_size = 0;
  int32_t index = 0;  // this rank's index on its node
};

// All workers of a block make the calls. `W` is no NetWorker, so that a GPU's rounds within the
// node do not ask where each peer is.
template <Worker W>
class Exchanges {
 public:
  MORI_DEVICE Exchanges(W& worker, const InternodeArgs& args)
      : args_(args),
        topology_(args.call.context.network->topology),
        ranks_(reinterpret_cast<int32_t*>(worker.scratch() + args.call.layout.scratch_bytes())),
        node_(worker, args.call, {args.index, args.node_size, ranks_}),
        rails_(worker, args.call, args.rails, ranks_ + args.node_size) {}

  // Fails if the communicator has.
  MORI_DEVICE bool Begin(bool uses_rails) {
    worker().BlockForEach(args_.node_size,
                          [&](int i) { ranks_[i] = topology_.RankAt(args_.node, i); });
    if (uses_rails) rails_.Begin(topology_);
    return node_.Begin();
  }

  MORI_DEVICE W& worker() const { return node_.worker(); }
  MORI_DEVICE const Topology& topology() const { return topology_; }
  MORI_DEVICE const Exchange<W, NodeRanks>& node() const { return node_; }
  MORI_DEVICE RailExchange<W>& rails() { return rails_; }
  // The block's scratch memory beyond what this class takes.
  MORI_DEVICE char* scratch() const { return node_.scratch() + args_.ScratchBytes(); }
  MORI_DEVICE int LinkTo(int node) const { return LinkBetween(topology_, args_.node, node); }

  // Has a round with the node's other ranks, which is also a barrier of the block.
  MORI_DEVICE_COLD bool MeetNode(AccessKind kind) {
    if constexpr (!kUsesNetwork<W>) Enter(Phase::kRound);
    const bool met = node_.Round(node_.Others(), kind);
    if constexpr (!kUsesNetwork<W>) Enter(Phase::kMove);
    return met;
  }

  template <class LinkOf>
  MORI_DEVICE bool AwaitRails(int count, LinkOf link_of) {
    Enter(Phase::kRound);
    const bool met = rails_.Await(count, link_of);
    Enter(Phase::kMove);
    return met;
  }

 private:
  MORI_DEVICE void Enter(Phase phase) const {
    NetWorker<W> traced{worker()};
    mori::Enter(traced, args_.call.context, phase);
  }

  const InternodeArgs& args_;
  const Topology topology_;
  int32_t* ranks_;
  Exchange<W, NodeRanks> node_;
  RailExchange<W> rails_;
};

// The kernel that runs an `Algorithm` across nodes.
template <template <class> class Algorithm, class ArgsType>
struct InternodeKernel {
  using Args = ArgsType;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    NetWorker<W> traced_worker{worker};
    const Traced<NetWorker<W>> traced(traced_worker, args.call.context);
    Algorithm<W>(worker, args).Run();
    NetChannel<typename W::Lane>(args.call.context, 0).Leave();
  }
};

}  // namespace mori::collectives

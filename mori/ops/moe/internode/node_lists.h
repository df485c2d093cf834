// A rank's lists of its own tokens, one for each node: which record each token has in them, and
// their writing and sending.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/internode/messenger.h"
#include "mori/ops/moe/routing/token_router.h"

namespace mori::moe {

// Lets a TokenRouter route tokens to nodes. It takes their bins from an ExpertMap if there is one,
// and otherwise from a route, all of whose hops it checks.
struct NodeTargets {
  MORI_DEVICE int count() const { return topology.nodes; }
  MORI_DEVICE int Of(int cell) const {
    const int bin =
        expert_map == nullptr ? RoutedBin(cell) : expert_map->BinOf(slot, features, cell);
    return bin < 0 ? bin : topology.NodeOf(bin / slot.bins.per_rank);
  }
  template <class Lane>
  MORI_DEVICE bool Refuse(int cell) const {
    return expert_map == nullptr ? RefuseRoute<Lane>(slot) : expert_map->RefuseId<Lane>(slot, cell);
  }
  MORI_DEVICE bool AnyNames(int begin, int end, int node) const {
    bool any = false;
    MORI_NO_UNROLL
    for (int cell = begin; cell < end; ++cell) any |= Of(cell) == node;
    return any;
  }
  MORI_DEVICE int RoutedBin(int cell) const {
    const Hop hop = route.hops[cell];
    if (hop.bin == ExpertMap::kUnused) return hop.bin;
    const bool exists =
        hop.bin >= 0 && hop.bin < slot.bins.count && hop.Maker().index < route.sent[hop.bin].rows;
    return exists ? hop.bin : ExpertMap::kBadId;
  }

  const Slot& slot;
  const Topology& topology;
  const RouteView& route;
  const ExpertMap* expert_map = nullptr;
  Features features = {};
};

// Only the blocks that have tokens make the calls: see InternodeCall::own_blocks.
template <Worker W>
class NodeLists {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE explicit NodeLists(Messenger<W> messenger) : messenger_(messenger) {}

  // Works out node_hops() and sizes(), which the other methods need.
  MORI_DEVICE bool Number(const NodeTargets& targets) const {
    const RowSplit& own = call().own;
    worker().BlockForEach(targets.count(), [&](int node) { sizes()[node] = 0; });
    return TokenRouter<W, NodeTargets>(worker(), slot(), targets, call().tile_words)
               .Run(own.tokens, own.TokensOf(worker().block()), sizes(), node_hops(),
                    [] { return true; }) &&
           (own.tokens_per_block <= kBatchRecords ||
            messenger_.Meet(Meeting::kNumbered, call().own_blocks));
  }
  MORI_DEVICE Hop* node_hops() const { return slot().template Local<Hop>(call().boxes.node_hops); }
  MORI_DEVICE int32_t* sizes() const { return ScratchAt(worker(), call().list_sizes); }

  // Calls body(tokens) for this block's batches, of which it has at least one, until body() fails.
  // The blocks take turns, so that the lists fill from their starts.
  template <class Body>
  MORI_DEVICE bool ForBatches(Body body) const {
    const RowSplit& own = call().own;
    const int step = Min(own.tokens_per_block, kBatchRecords);
    int first = worker().block() * step;
    MORI_NO_UNROLL
    do {
      if (!body(Range{first, Min(own.tokens, first + step)})) return false;
      first += call().own_blocks * step;
    } while (first < own.tokens);
    return true;
  }

  // Sends the lists for the other nodes, and with `keeps_own` leaves this node its list. fill() has
  // the block write the records of some tokens. Whatever follows a head must have been written.
  template <class Fill>
  MORI_DEVICE void Send(bool keeps_own, uint32_t mode, Fill fill) const {
    const Topology& topology = messenger_.topology();
    const int lists = topology.nodes - (keeps_own ? 0 : 1);
    // Each node starts at the next one, so that all do not send to one NIC first.
    const auto node_at = [&](int i) { return (topology.node + 1 + i) % topology.nodes; };
    const auto list_for = [&](int node) { return Outgoing{BoxOf(node), sizes()[node], mode}; };
    if (worker().block() == 0) {
      worker().BlockForEach(
          lists, [&](int i) { messenger_.WriteHeadInLane(call().list, list_for(node_at(i))); });
    }
    ForBatches([&](Range tokens) {
      fill(tokens);
      messenger_.Publish();
      worker().BlockForEach(lists, [&](int i) {
        const int node = node_at(i);
        messenger_.CountInLane(call().list, list_for(node), RecordsOf(tokens, node),
                               /*head=*/tokens.begin == 0);
      });
      messenger_.KeepMoving();
      return true;
    });
  }

  MORI_DEVICE char* ListFor(int node) const { return messenger_.Draft(call().list, BoxOf(node)); }
  // The record that `cell` makes, or null if it makes none.
  MORI_DEVICE char* RecordOf(int cell, bool keeps_own) const {
    const Hop hop = node_hops()[cell];
    if (!hop.makes_row() || (!keeps_own && hop.bin == messenger_.topology().node)) return nullptr;
    return ListFor(hop.bin) + call().list.RecordAt(hop.index);
  }

  // Has one worker write the Labels in all records of `token`. Ids or weights may be missing.
  MORI_DEVICE void WriteLabels(const TokenBatch& batch, int token, bool keeps_own) const {
    const int top_k = slot().top_k;
    const int first = token * top_k;
    auto* const list = ListOf<Labels*>(worker(), slot());
    const int count = worker().Select(top_k, list, [&](int k) -> Labels* {
      char* const record = RecordOf(first + k, keeps_own);
      if (record == nullptr) return nullptr;
      auto* const labels = reinterpret_cast<Labels*>(record + call().list.labels);
      *labels = {token, RanksOn(node_hops()[first + k].bin, batch.hops, first + k, first + top_k)};
      return labels;
    });
    worker().ForEach(top_k, [&](int k) {
      const Hop hop = batch.hops[first + k];
      const float weight = batch.weights == nullptr ? 1.0F : batch.weights[first + k];
      const int64_t id = batch.ids.data == nullptr ? -1 : Max<int64_t>(batch.ids[first + k], -1);
      MORI_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        list[i]->hops()[k] = hop;
        list[i]->weights(top_k)[k] = weight;
        list[i]->ids(top_k)[k] = static_cast<int32_t>(id);
      }
    });
  }

 private:
  MORI_DEVICE W& worker() const { return messenger_.worker(); }
  MORI_DEVICE const Slot& slot() const { return messenger_.slot(); }
  MORI_DEVICE const InternodeCall& call() const { return messenger_.call(); }
  MORI_DEVICE int BoxOf(int node) const {
    return Mailboxes::ForNode(messenger_.topology(), messenger_.topology().node, node);
  }

  // The records that `tokens` have in the list for `node`.
  MORI_DEVICE Range RecordsOf(Range tokens, int node) const {
    int count = 0;
    int end = 0;
    for (int64_t cell = tokens.begin * slot().top_k; cell < tokens.end * slot().top_k; ++cell) {
      const Hop hop = node_hops()[cell];
      if (hop.bin == node && hop.makes_row()) ++count, end = hop.index + 1;
    }
    return {end - count, end};
  }

  // Labels::ranks for the cells from `begin` to `end`.
  MORI_DEVICE uint32_t RanksOn(int node, Hops hops, int begin, int end) const {
    uint32_t ranks = 0;
    MORI_NO_UNROLL
    for (int cell = begin; cell < end; ++cell) {
      if (node_hops()[cell].bin == node)
        ranks |= BitOf(messenger_.topology(), hops[cell].bin / slot().bins.per_rank);
    }
    return ranks;
  }

  Messenger<W> messenger_;
};

}  // namespace mori::moe

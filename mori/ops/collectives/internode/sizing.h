// How the workspace is divided across nodes, how a call is cut up, and which algorithm it takes.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "mori/device/device.h"
#include "mori/ops/collectives/collective_types.h"
#include "mori/ops/collectives/internode/gateway_all_to_all.h"
#include "mori/ops/collectives/internode/hierarchical.h"

namespace mori::collectives {

// A communicator with two nodes or more.
struct Cluster {
  int ranks;
  int nodes;
  int smallest_node;
  int largest_node;
};

template <class CutType>
struct GridAnd {
  Grid grid;  // without the scratch memory
  CutType cut;
};

// The workspace holds the Exchange's slots for one node, the RailExchange's inboxes, the outboxes,
// and the all-to-all's table. All ranks get the same answers.
class InternodeSizing {
 public:
  static absl::StatusOr<InternodeSizing> Create(const DeviceInfo& device, Cluster cluster,
                                                int blocks, int64_t workspace_bytes);

  const Cluster& cluster() const { return cluster_; }
  const ExchangeLayout& node_layout() const { return node_layout_; }
  const RailExchangeLayout& rail_layout() const { return rail_layout_; }
  int64_t outboxes() const { return rail_layout_.end(); }
  int64_t table() const { return outboxes() + OutboxBytes(); }
  int64_t workspace_bytes() const {
    return table() + GatewayAllToAllArgs::TableBytes(cluster_.ranks);
  }

  // The tree of `node`. That of a one-shot has a single step, with all nodes.
  Tree TreeOf(int node, bool one_shot) const;
  AllReduceAlgorithm AlgorithmFor(int64_t bytes) const;
  // What the rails do in an all-reduce, a broadcast or a barrier with that `algorithm`.
  Pattern PatternOf(AllReduceAlgorithm algorithm, int64_t bytes) const;

  // Cuts up a call of `bytes`, which in a reduce-scatter or an all-gather are one rank's portion.
  // `tree_depth` matters only to a tree, and `reduces` also to a ring.
  GridAnd<HierarchicalCut> CutHierarchical(Pattern pattern, int64_t bytes, bool reduces,
                                           int tree_depth) const;
  // Cuts up an all-to-all in which this rank's longest stream has `bytes`. With `even`, all ranks
  // give the same.
  GridAnd<AllToAllCut> CutAllToAll(int64_t bytes, bool even) const;

 private:
  bool simt() const { return workers_ > 1; }
  void LayOut(int64_t node_slot, int window, int64_t rail_slot);
  void SetThresholds();
  int64_t OutboxBytes() const;
  OneShotRoutes one_shot_routes() const;
  int64_t OneShotShare() const;
  int64_t LongestMessage(int outboxes) const;
  int RailsFor(int64_t bytes) const;
  Grid ShareOut(HierarchicalCut& cut, int messages) const;

  Cluster cluster_{};
  int blocks_ = 0;
  int workers_ = 0;
  ExchangeLayout node_layout_;
  RailExchangeLayout rail_layout_;
  int tree_depth_ = 0;
  int64_t most_in_tree_ = 0;
  int64_t most_in_one_shot_ = -1;  // of Pattern::kOneShot; negative if there is none
  bool prefers_one_shot_ = false;  // to a tree
};

}  // namespace mori::collectives

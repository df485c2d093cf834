// For a plan on several nodes: the sizes of its mailboxes, the formats of a call's messages, and
// the arguments and grids of its kernels.
#pragma once

#include "mori/device/device.h"
#include "mori/ops/moe/internode/args.h"
#include "mori/ops/moe/moe_types.h"

namespace mori::moe {

// As much of a Topology as sizes depend on.
struct NodeShape {
  // Full nodes of `ranks_per_node`, and one for the rest.
  static NodeShape Filled(int ranks, int ranks_per_node);
  // `topology` has its table in host memory.
  static NodeShape Of(const Topology& topology);

  int rail_peers() const { return (nodes - 1) * peers_per_node; }

  int nodes = 1;
  int largest = 0;  // the most ranks on a node
  int peers_per_node = 0;
};

// What the sizes of a call across nodes follow from. `options` are complete, with their blocks.
struct InternodePlan {
  const MoeOptions& options;
  int ranks;
  NodeShape shape;
  const Mailboxes& boxes;
  const DeviceInfo& device;
};

// Lays the mailboxes out from `end` on, and moves that past them.
Mailboxes LayOutMailboxes(const MoeOptions& options, int ranks, NodeShape shape, int64_t& end);

// The arguments of a whole call across nodes, from those that it would have on one node.
InternodeDispatchArgs AcrossNodes(const InternodePlan& plan, const DispatchArgs& whole);
InternodeCombineArgs AcrossNodes(const InternodePlan& plan, const CombineArgs& whole,
                                 const StagedRows& staged);

// Neither sets Grid::written_bytes.
Grid GridOf(const InternodePlan& plan, const InternodeDispatchArgs& args);
Grid GridOf(const InternodePlan& plan, const InternodeCombineArgs& args);

}  // namespace mori::moe

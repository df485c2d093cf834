// How a hierarchical collective is cut up. See hierarchical.h.
//
// A call's bytes are *portions*: one for each rank in a reduce-scatter or an all-gather, one for
// each node in a two-shot or a ring, and one in all otherwise. A node's portions, each padded to
// kMessageUnit, make its *stream*. Each rail carries an equal part of every stream, as one message
// in each *chunk*. A block has the same bytes of every message in all stages, so it reads only what
// it has written itself, or what the same block of another rank has.
#pragma once

#include <cstdint>

#include "mori/base/divisor.h"
#include "mori/kernels/reduction.h"
#include "mori/ops/collectives/internode/exchanges.h"
#include "mori/ops/collectives/internode/tree.h"
#include "mori/ops/collectives/pieces.h"

namespace mori::collectives {

// What the rails do between nodes.
enum class Pattern : uint8_t { kOneShot, kTree, kRing, kTwoShot, kReduceScatter, kAllGather };

struct HierarchicalCut {
  MORI_HOST_DEVICE bool by_rank() const { return pattern >= Pattern::kReduceScatter; }
  MORI_HOST_DEVICE int64_t padded_bytes() const { return RoundUp(portion_bytes, kMessageUnit); }
  // What each rail carries of a stream with so many `portions`.
  MORI_HOST_DEVICE int64_t RailBytes(int portions) const {
    if (pattern == Pattern::kOneShot) return padded_bytes();
    return RoundUp(DivideUp<int64_t>(portions * padded_bytes(), rails), kMessageUnit);
  }
  // Where a message lies in such a stream. In a one-shot, every rail has all of it.
  MORI_HOST_DEVICE Range Message(int portions, int rail, int64_t chunk) const {
    if (pattern == Pattern::kOneShot) return {0, padded_bytes()};
    return PartOf(Part(portions * padded_bytes(), RailBytes(portions), rail), message_bytes, chunk);
  }

  Pattern pattern{};
  bool widens = false;  // whether partial results pass from node to node, as in wide_steps.h
  bool greets = false;  // whether a tree begins with a round with the neighbouring nodes
  int32_t rails = 1;    // a node's first ranks, up to this many, talk to other nodes
  int64_t total_bytes = 0;
  int64_t portion_bytes = 0;  // the last portions may be shorter
  int64_t chunks = 1;
  int32_t message_bytes = 0;
  int32_t outbox_bytes = 0;     // from one outbox to the next
  int32_t block_bytes = 0;      // a block's share of a message
  int32_t piece_bytes = 0;      // what a worker takes of that at a time
  Divisor pieces;               // in a block's share
  int32_t pieces_in_round = 0;  // how many pieces a round within the node carries to each rank
};

struct PortionsBuffer {
  char* data = nullptr;
  int64_t step = 0;  // from one portion to the next; zero if it holds only this rank's
};

struct HierarchicalArgs : InternodeArgs {
  // The scratch memory beyond that of the Exchanges: a list of the nodes for the block, and a list
  // of this node's ranks and one more for each worker.
  int64_t ListBytes(int workers) const {
    return int64_t{sizeof(void*)} * (nodes + workers * (node_size + 1));
  }

  static MORI_HOST_DEVICE const void** BlocksList(char* scratch) {
    return reinterpret_cast<const void**>(scratch);
  }
  MORI_HOST_DEVICE void** WorkersList(char* scratch, int worker) const {
    return reinterpret_cast<void**>(scratch) + (nodes + worker * (node_size + 1));
  }

  // The node that is `ahead` of this one, for an `ahead` from 0 to `nodes`.
  MORI_HOST_DEVICE int Ahead(int ahead) const {
    return node + ahead - (node + ahead < nodes ? 0 : nodes);
  }
  MORI_HOST_DEVICE bool on_rail() const { return index < cut.rails; }
  MORI_HOST_DEVICE bool broadcasts() const { return root_node >= 0; }
  // Whether a node has any input.
  MORI_HOST_DEVICE bool Contributes(int of_node) const {
    return !broadcasts() || of_node == root_node;
  }
  // Whether the rank with that index on this node is the root of a broadcast.
  MORI_HOST_DEVICE bool IsRoot(int of_index) const {
    return node == root_node && of_index == root_index;
  }

  HierarchicalCut cut;
  Tree tree;
  PortionsBuffer input;
  PortionsBuffer output;
  bool reduces = false;
  Reduction reduction;
  int32_t root_node = -1;
  int32_t root_index = 0;
};

// Reduces the rows, or copies the only one. It is not inlined, which keeps the kernel small.
template <Worker W>
MORI_DEVICE_COLD void ReduceOrCopy(W& worker, Reduction reduction, RowLists rows, Range bytes) {
  if (rows.from_count > 1) return worker.Reduce(reduction, rows, bytes);
  worker.CopyToMany(rows.to, rows.to_count, rows.from[0], bytes);
}

}  // namespace mori::collectives

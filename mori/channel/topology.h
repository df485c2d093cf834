// How a kernel finds which ranks share a node, and through which rank it reaches another node.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

// On each other node, a rank has a *gateway*: the rank with the same index there, wrapping around.
// The rank is a *rail peer* of that gateway, and has a *rail index* that none of the gateway's
// other rail peers has.
struct Topology {
  static int64_t TableWords(int ranks, int nodes) { return int64_t{3} * ranks + nodes + 1; }

  MORI_HOST_DEVICE int NodeOf(int rank) const { return table[rank]; }
  MORI_HOST_DEVICE int IndexOf(int rank) const { return table[ranks + rank]; }
  MORI_HOST_DEVICE int SizeOf(int of_node) const { return First(of_node + 1) - First(of_node); }
  MORI_HOST_DEVICE int RankAt(int of_node, int index) const {
    return table[2 * ranks + First(of_node) + index];
  }
  MORI_HOST_DEVICE bool IsIntranode(int rank) const { return NodeOf(rank) == node; }

  // The `i`th of the nodes other than `of_node`.
  static MORI_HOST_DEVICE int Other(int of_node, int i) { return i < of_node ? i : i + 1; }
  // The inverse of Other(): the index of node `other` among the nodes other than `of_node`.
  static MORI_HOST_DEVICE int AmongOthers(int of_node, int other) {
    return other < of_node ? other : other - 1;
  }

  MORI_HOST_DEVICE int max_rail_peers() const { return (nodes - 1) * peers_per_node; }
  MORI_HOST_DEVICE int Gateway(int rail_peer, int on_node) const {
    return RankAt(on_node, IndexOf(rail_peer) % SizeOf(on_node));
  }
  // The gateway of `rank` on this node. For a rank of this node, that is the rank itself.
  MORI_HOST_DEVICE int LocalGateway(int rank) const { return Gateway(rank, node); }
  MORI_HOST_DEVICE int RailIndex(int rail_peer, int on_node) const {
    return AmongOthers(on_node, NodeOf(rail_peer)) * peers_per_node +
           IndexOf(rail_peer) / SizeOf(on_node);
  }
  // The rail peer of `gateway` that has `rail_index`, or a negative number if none has.
  MORI_HOST_DEVICE int RailPeer(int gateway, int rail_index) const {
    const int from = Other(NodeOf(gateway), rail_index / peers_per_node);
    const int index = rail_index % peers_per_node * SizeOf(NodeOf(gateway)) + IndexOf(gateway);
    return index < SizeOf(from) ? RankAt(from, index) : -1;
  }

  MORI_HOST_DEVICE int First(int of_node) const { return table[3 * ranks + of_node]; }

  int32_t ranks = 0;
  int32_t nodes = 1;
  int32_t node = 0;            // this rank's node
  int32_t peers_per_node = 0;  // the most rail peers that a gateway has on any one other node
  // Four arrays in a row: each rank's node; each rank's index on its node; the ranks sorted by
  // node; and where each node starts in the third array.
  const int32_t* table = nullptr;
};

}  // namespace mori

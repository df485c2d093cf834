// Which ranks of a group have a control channel to each other.
//
// The ranks stand in a ring, and each is joined to those 1, 2, 4, ... places away on either side: a
// binomial graph. Its links carry relayed messages. The ring is sorted by process, so groups of the
// same processes need the same connections, however their ranks are numbered. The ranks of one node
// or one process are all joined too.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "mori/bootstrap/nodes.h"

namespace mori {

class Overlay {
 public:
  // Ranks with the same name in `processes` share a process.
  Overlay(Nodes nodes, std::span<const std::string> processes);

  int size() const { return static_cast<int>(ring_.size()); }
  const Nodes& nodes() const { return nodes_; }
  bool ShareNode(int a, int b) const { return nodes_.NodeOf(a) == nodes_.NodeOf(b); }
  bool ShareProcess(int a, int b) const { return processes_.NodeOf(a) == processes_.NodeOf(b); }

  // Whether ranks pass on each other's messages. If not, all are neighbours.
  bool relays() const { return relays_; }
  // Whether two different ranks have a channel from the start.
  bool AreNeighbours(int a, int b) const {
    return ShareNode(a, b) || ShareProcess(a, b) || AreJoinedInRing(a, b);
  }
  // Whether the channel between two different ranks carries relayed messages from the start.
  bool AreRelays(int a, int b) const { return relays_ && AreJoinedInRing(a, b); }
  // Whether `a`, and not `b`, opens their channel. Two processes have the same roles in all groups.
  bool Opens(int a, int b) const { return places_[a] < places_[b]; }
  // The rank after `rank` in the ring.
  int Next(int rank) const { return ring_[(places_[rank] + 1) % size()]; }

 private:
  bool AreJoinedInRing(int a, int b) const;

  Nodes nodes_;
  Nodes processes_;
  std::vector<int> ring_;    // the ranks, by place
  std::vector<int> places_;  // by rank
  bool relays_ = false;
};

}  // namespace mori

// The steps of recursive doubling among nodes, for any number of them and any radix.
//
// The nodes are split into parts of nearly equal size, and so is each part, down to single nodes.
// From the smallest groups up, a node then learns the partial result of each other part of its
// group from one node of that part, and all fold the parts in the same order.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori::collectives {

// One step, as the node `own` sees it.
class TreeLevel {
 public:
  TreeLevel() = default;
  // The group is the `size` nodes from `first` on.
  TreeLevel(int own, int first, int size, int parts)
      : own_(own), first_(first), size_(size), parts_(parts), own_part_(PartOf(own)) {}

  MORI_HOST_DEVICE int parts() const { return parts_; }
  MORI_HOST_DEVICE int own_part() const { return own_part_; }
  MORI_HOST_DEVICE int FirstOf(int part) const { return first_ + part * size_ / parts_; }
  MORI_HOST_DEVICE int SizeOf(int part) const { return FirstOf(part + 1) - FirstOf(part); }
  // The part that holds `node`, or -1 if the group does not.
  MORI_HOST_DEVICE int PartOf(int node) const {
    if (node < first_ || node >= first_ + size_) return -1;
    return ((node - first_ + 1) * parts_ - 1) / size_;
  }

  // The node from which `node` learns the result of `part`: the one at its own place, wrapping
  // around.
  MORI_HOST_DEVICE int Source(int node, int part) const {
    return FirstOf(part) + (node - FirstOf(PartOf(node))) % SizeOf(part);
  }

  // The partners are this node's sources, from the next part on, and then the nodes that only have
  // it as a source. Partner() gives -1 for some `i`.
  MORI_HOST_DEVICE int most_partners() const { return 2 * (parts_ - 1); }
  MORI_HOST_DEVICE int Partner(int i) const {
    const int part = (own_part_ + 1 + i % (parts_ - 1)) % parts_;
    if (i < parts_ - 1) return Source(own_, part);
    const int place = own_ - FirstOf(own_part_) + SizeOf(own_part_);
    return place < SizeOf(part) ? FirstOf(part) + place : -1;
  }

 private:
  int32_t own_ = 0;
  int32_t first_ = 0;
  int32_t size_ = 0;
  int32_t parts_ = 0;
  int32_t own_part_ = 0;
};

struct Tree {
  static constexpr int kLeastRadix = 4;
  static constexpr int kMaxLevels = 5;
  static_assert(1 << 2 * kMaxLevels >= kMaxRanks);

  // The tree of the node `own`, with at most `radix` parts in a group. All levels get about the
  // same number of parts.
  static Tree Of(int own, int nodes, int radix) {
    const auto depth_with = [nodes](int parts) {
      int depth = 0;
      for (int size = nodes; size > 1; size = DivideUp(size, parts)) ++depth;
      return depth;
    };
    Tree tree{.depth = depth_with(radix)};
    int parts = 2;
    while (depth_with(parts) > tree.depth) ++parts;
    for (int first = 0, size = nodes; size > 1;) {
      const TreeLevel level(own, first, size, Min(parts, size));
      tree.from_top[tree.count++] = level;
      first = level.FirstOf(level.own_part());
      size = level.SizeOf(level.own_part());
    }
    return tree;
  }

  // This node's `i`th step.
  MORI_HOST_DEVICE const TreeLevel& level(int i) const { return from_top[count - 1 - i]; }

  int32_t depth = 0;  // the most steps of any node
  int32_t count = 0;  // this node's steps
  TreeLevel from_top[kMaxLevels] = {};
};

}  // namespace mori::collectives

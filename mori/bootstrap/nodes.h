// Which ranks are on one node, and so can map each other's memory.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

namespace mori {

// Nodes are numbered in the order of their first ranks.
class Nodes {
 public:
  Nodes() = default;
  // Ranks with the same name share a node.
  explicit Nodes(std::span<const std::string> names) {
    std::map<std::string, int> numbers;
    for (const std::string& name : names) {
      const int node = numbers.try_emplace(name, count()).first->second;
      if (node == count()) members_.emplace_back();
      members_[node].push_back(static_cast<int>(nodes_.size()));
      nodes_.push_back(node);
    }
  }

  int count() const { return static_cast<int>(members_.size()); }
  int NodeOf(int rank) const { return nodes_[rank]; }
  // The ranks on `node`, in ascending order.
  std::span<const int> RanksOf(int node) const { return members_[node]; }

 private:
  std::vector<int> nodes_;
  std::vector<std::vector<int>> members_;
};

}  // namespace mori

#include "mori/net/rails/pairing.h"

#include <algorithm>
#include <map>

namespace mori::net {

std::vector<std::pair<int, int>> PairNics(const Nics& own, std::span<const std::string> addresses) {
  struct Candidate {
    int distance;
    int apart;
    int own;
    int peer;
    auto operator<=>(const Candidate&) const = default;
  };
  std::vector<Candidate> candidates;
  for (int i = 0; i < std::ssize(own); ++i) {
    for (int j = 0; j < std::ssize(addresses); ++j) {
      if (const std::optional<int> distance = own[i]->DistanceTo(addresses[j]))
        candidates.push_back({*distance, std::abs(i - j), i, j});
    }
  }
  std::ranges::sort(candidates);
  std::vector<std::pair<int, int>> pairs;
  std::map<int, int> used[2];  // a NIC's first distance
  for (const int fresh : {2, 1}) {
    for (const auto& [distance, apart, i, j] : candidates) {
      const auto as_near = [&, distance = distance](int side, int nic) {
        return !used[side].contains(nic) || used[side][nic] >= distance;
      };
      if (!used[0].contains(i) + !used[1].contains(j) != fresh || !as_near(0, i) || !as_near(1, j))
        continue;
      used[0].try_emplace(i, distance);
      used[1].try_emplace(j, distance);
      pairs.emplace_back(i, j);
    }
  }
  return pairs;
}

}  // namespace mori::net

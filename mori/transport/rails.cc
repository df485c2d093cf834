#include "mori/transport/rails.h"

#include <algorithm>
#include <map>

#include "mori/verbs/internal/path.h"

namespace mori::transport {

std::vector<std::pair<int, int>> PairPorts(
    std::span<const std::optional<RdmaEndpointHandle>> own,
    std::span<const std::optional<RdmaEndpointHandle>> peer) {
  struct Candidate {
    int distance;
    int apart;
    int own;
    int peer;
    auto operator<=>(const Candidate&) const = default;
  };
  std::vector<Candidate> candidates;
  for (int i = 0; i < std::ssize(own); ++i) {
    for (int j = 0; j < std::ssize(peer); ++j) {
      if (!own[i] || !peer[j]) continue;
      const auto gids = verbs::ChooseGids(*own[i], *peer[j]);
      if (!gids.ok()) continue;
      // Within what is most likely one subnet, the last bits say nothing.
      const int subnet = *gids && verbs::IsIpv4((*gids)->own) ? 120 : 64;
      const int common = *gids ? verbs::CommonBits((*gids)->own, (*gids)->peer) : subnet;
      candidates.push_back({subnet - std::min(common, subnet), std::abs(i - j), i, j});
    }
  }
  std::ranges::sort(candidates);
  std::vector<std::pair<int, int>> pairs;
  std::map<int, int> used[2];  // a port's first distance
  for (const int fresh : {2, 1}) {
    for (const auto& [distance, apart, i, j] : candidates) {
      const auto as_near = [&, distance = distance](int side, int port) {
        return !used[side].contains(port) || used[side][port] >= distance;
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

}  // namespace mori::transport

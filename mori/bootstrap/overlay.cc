#include "mori/bootstrap/overlay.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

namespace mori {

Overlay::Overlay(Nodes nodes, std::span<const std::string> processes)
    : nodes_(std::move(nodes)),
      processes_(processes),
      ring_(processes.size()),
      places_(processes.size()) {
  std::iota(ring_.begin(), ring_.end(), 0);
  std::ranges::stable_sort(ring_, [&](int a, int b) { return processes[a] < processes[b]; });
  for (int place = 0; place < size(); ++place) places_[ring_[place]] = place;
  if (nodes_.count() == 1 || processes_.count() == 1) return;
  for (int rank = 1; rank < size(); ++rank) relays_ |= !AreJoinedInRing(0, rank);
}

bool Overlay::AreJoinedInRing(int a, int b) const {
  const auto distance = static_cast<unsigned>(std::abs(places_[a] - places_[b]));
  return std::has_single_bit(distance) || std::has_single_bit(size() - distance);
}

}  // namespace mori

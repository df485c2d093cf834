// A combine across nodes: each rank tells its gateways which rows its tokens have, and each of them
// returns its node's sum for every token that has a row there.
#pragma once

#include <cstdint>

#include "mori/channel/channel.h"
#include "mori/ops/moe/route.h"

namespace mori::moe {

// The row of one top-k slot. It is ~row if the slot adds nothing to the sum, since it has no weight
// of its own and an earlier slot of the token shares the row.
struct Pick {
  int32_t rank;  // negative if the slot is unused
  int32_t row;
  float weight;
};

// Places in a slot's FarAreas. Picks are their number of tokens, and then a Pick for each slot.
struct FarPlaces {
  static constexpr int64_t kHeaderBytes = 16;

  MORI_DEVICE int64_t OwnPicks() const { return far.picks; }
  MORI_DEVICE int64_t GuestPicks(int seat) const {
    return far.picks + (1 + seat) * far.picks_bytes;
  }
  MORI_DEVICE int64_t GuestSums(int seat) const { return far.sums + seat * far.sums_bytes; }
  // On a rank of node `at`, what has come from the node `from`.
  MORI_DEVICE int64_t Sums(int at, int from) const {
    return GuestSums(topology.seats() + Topology::AmongOthers(at, from));
  }
  MORI_DEVICE int64_t Returned(int at, int from, int team) const {
    return far.returned + (int64_t{Topology::AmongOthers(at, from)} * kMaxTeams + team) * 8;
  }

  const FarAreas& far;
  const Topology& topology;
};

// For all workers of a launch, before they close. `weights` may be null. Fails the communicator if
// the route names a row that there is not.
template <Worker W>
MORI_DEVICE bool SendPicks(const Channels<W>& channels, const Slot& slot, const RouteView& route,
                           int32_t tokens, const float* weights) {
  W& worker = channels.worker();
  const Topology& topology = channels.topology();
  const FarPlaces places{slot.areas.far, topology};
  const Range own = Part(tokens, DivideUp(tokens, worker.teams()), worker.team());
  const Range cells{own.begin * slot.top_k, own.end * slot.top_k};
  auto* const picks = slot.Local<Pick>(places.OwnPicks() + FarPlaces::kHeaderBytes);
  if (!worker.TeamAll(static_cast<int>(cells.size()), [&](int i) {
        const int64_t cell = cells.begin + i;
        const Hop hop = route.hops[cell];
        picks[cell] = {-1, -1, 0};
        if (hop.bin == -1) return true;
        if (hop.bin < 0 || hop.bin >= slot.bins.count) return RefuseRoute<typename W::Lane>(slot);
        const int64_t row = int64_t{route.sent[hop.bin].first} + hop.Maker().index;
        if (row < 0 || row >= slot.capacity) return RefuseRoute<typename W::Lane>(slot);
        picks[cell] = {hop.bin / slot.bins.per_rank,
                       static_cast<int32_t>(hop.makes_row() || weights != nullptr ? row : ~row),
                       weights == nullptr ? 1.0F : weights[cell]};
        return true;
      })) {
    return false;
  }
  const bool leads = worker.team() == 0;
  worker.TeamForEach(leads ? 1 : 0, [&](int) { *slot.Local<int32_t>(places.OwnPicks()) = tokens; });
  W::Lane::FlushWrites();
  worker.TeamSync();
  const int64_t begin = leads ? 0 : FarPlaces::kHeaderBytes + cells.begin * int64_t{sizeof(Pick)};
  const int64_t end = FarPlaces::kHeaderBytes + cells.end * int64_t{sizeof(Pick)};
  worker.TeamForEach(topology.nodes - 1, [&](int other) {
    const int node = Topology::Other(topology.node, other);
    const int rank = slot.context.rank;
    channels.CarryInLane(
        {topology.Gateway(rank, node), places.GuestPicks(topology.Seat(rank, node)) + begin},
        slot.Local(places.OwnPicks() + begin), end - begin);
  });
  return true;
}

}  // namespace mori::moe

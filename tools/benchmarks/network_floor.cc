#include "tools/benchmarks/network_floor.h"

#include <algorithm>

#include "mori/comm/state.h"
#include "mori/proxy/proxy.h"

namespace mori::bench {

bool NetworkFloor::Suits(const Nodes& nodes) {
  for (int node = 0; node < nodes.count(); node += 2) {
    if (node + 1 == nodes.count() || nodes.RanksOf(node).size() != nodes.RanksOf(node + 1).size())
      return false;
  }
  return true;
}

absl::StatusOr<NetworkFloor> NetworkFloor::Connect(Harness& harness) {
  const Nodes& nodes = harness.nodes();
  const int rank = harness.communicator().rank();
  const std::span<const int> node_ranks = nodes.RanksOf(nodes.NodeOf(rank));
  NetworkFloor floor(harness,
                     nodes.RanksOf(nodes.NodeOf(rank) ^
                                   1)[std::ranges::find(node_ranks, rank) - node_ranks.begin()]);
  for (int i = 0; i < harness.communicator().state()->Inherited().connections.value_or(1); ++i) {
    MORI_ASSIGN_OR_RETURN(SocketStream stream, SocketStream::Connect(harness, floor.partner_));
    floor.streams_.push_back(std::move(stream));
  }
  return floor;
}

absl::StatusOr<int64_t> NetworkFloor::SentBy(const Step& step) const {
  const auto sent = [&]() -> absl::StatusOr<int64_t> {
    MORI_RETURN_IF_ERROR(harness_->Finish());
    MORI_RETURN_IF_ERROR(harness_->communicator().HostBarrier());
    return harness_->communicator().state()->proxy().traffic().bytes;
  };
  MORI_ASSIGN_OR_RETURN(const int64_t before, sent());
  MORI_RETURN_IF_ERROR(step(harness_->stream()));
  MORI_ASSIGN_OR_RETURN(const int64_t after, sent());
  return after - before;
}

absl::StatusOr<Step> NetworkFloor::Swapping(int64_t sent_bytes) const {
  MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> all, harness_->Gather(sent_bytes));
  const auto out = std::make_shared<std::vector<char>>(Noise(1, sent_bytes));
  const auto in = std::make_shared<std::vector<char>>(all[partner_]);
  return Step([this, out, in](StreamHandle) { return SocketStream::Swap(streams_, *out, *in); });
}

Step NetworkFloor::RoundTrips(int laps) const {
  return [this, laps](StreamHandle) {
    const bool serves = harness_->communicator().rank() < partner_;
    char payload[8] = {};
    for (int lap = 0; lap < laps; ++lap) {
      if (serves) MORI_RETURN_IF_ERROR(streams_[0].Send(payload));
      MORI_RETURN_IF_ERROR(streams_[0].Receive(payload));
      if (!serves) MORI_RETURN_IF_ERROR(streams_[0].Send(payload));
    }
    return absl::OkStatus();
  };
}

}  // namespace mori::bench

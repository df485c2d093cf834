#include "tools/benchmarks/network_floor.h"

#include <algorithm>
#include <numeric>

#include "mori/base/wire.h"
#include "mori/comm/state.h"

namespace mori::bench {
namespace {

// Takes an equal part of the `bytes` for stream `index` of `count` off the front of `rest`.
template <class Byte>
std::span<Byte> TakeShare(std::span<Byte>& rest, size_t bytes, size_t index, size_t count) {
  const size_t share = bytes * (index + 1) / count - bytes * index / count;
  return std::exchange(rest, rest.subspan(share)).first(share);
}

int64_t SumOf(const std::map<int, int64_t>& bytes_by_peer) {
  return std::accumulate(bytes_by_peer.begin(), bytes_by_peer.end(), int64_t{0},
                         [](int64_t sum, const auto& entry) { return sum + entry.second; });
}

}  // namespace

absl::Status NetworkFloor::Connect(std::vector<int> peers) {
  std::erase_if(peers, [this](int peer) { return streams_.contains(peer); });
  const int count = harness_.communicator().state()->Inherited().connections.value_or(1);
  for (int i = 0; i < count; ++i) {
    MORI_ASSIGN_OR_RETURN(auto made, SocketStream::ConnectAll(harness_, peers));
    for (auto& [peer, stream] : made) streams_[peer].push_back(std::move(stream));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::map<int, int64_t>> NetworkFloor::BytesFromPeers(
    const std::map<int, int64_t>& to_peers) {
  WireWriter own;
  own.Int(std::ssize(to_peers));
  for (const auto& [peer, bytes] : to_peers) own.Int(peer).Int(bytes);
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> all, harness_.GatherBytes(own.Take()));
  std::map<int, int64_t> from_peers;
  for (int peer = 0; peer < std::ssize(all); ++peer) {
    WireReader in(all[peer]);
    for (int left = in.Int(0, kMaxRanks); left > 0; --left) {
      const int64_t receiver = in.Int();
      const int64_t bytes = in.Int();
      if (receiver == harness_.communicator().rank()) from_peers[peer] = bytes;
    }
  }
  return from_peers;
}

absl::StatusOr<Step> NetworkFloor::Carrying(const std::map<int, int64_t>& bytes_by_peer) {
  std::map<int, int64_t> sent = bytes_by_peer;
  MORI_ASSIGN_OR_RETURN(auto received, BytesFromPeers(sent));
  for (const auto& [peer, bytes] : received) sent.try_emplace(peer, 0);
  std::vector<int> peers;
  peers.reserve(sent.size());
  for (const auto& [peer, bytes] : sent) peers.push_back(peer);
  MORI_RETURN_IF_ERROR(Connect(peers));

  const auto out = std::make_shared<std::vector<char>>(Noise(1, SumOf(sent)));
  const auto in = std::make_shared<std::vector<char>>(SumOf(received));
  std::span<const char> unsent = *out;
  std::span<char> unreceived = *in;
  std::vector<SocketStream::Share> shares;
  for (const int peer : peers) {
    const std::vector<SocketStream>& streams = streams_.at(peer);
    for (size_t i = 0; i < streams.size(); ++i) {
      shares.push_back({&streams[i], TakeShare(unsent, sent[peer], i, streams.size()),
                        TakeShare(unreceived, received[peer], i, streams.size())});
    }
  }
  return Step([shares, out, in](StreamHandle) { return SocketStream::Swap(shares); });
}

absl::StatusOr<Step> NetworkFloor::RoundTrips(int peer, int laps) {
  MORI_RETURN_IF_ERROR(Connect({peer}));
  const SocketStream& stream = streams_.at(peer).front();
  return Step([&stream, laps, serves = harness_.communicator().rank() < peer](StreamHandle) {
    char payload[8] = {};
    for (int lap = 0; lap < laps; ++lap) {
      if (serves) MORI_RETURN_IF_ERROR(stream.Send(payload));
      MORI_RETURN_IF_ERROR(stream.Receive(payload));
      if (!serves) MORI_RETURN_IF_ERROR(stream.Send(payload));
    }
    return absl::OkStatus();
  });
}

}  // namespace mori::bench

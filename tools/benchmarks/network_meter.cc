#include "tools/benchmarks/network_meter.h"

#include <algorithm>

#include "mori/base/settings.h"
#include "mori/comm/state.h"
#include "mori/proxy/proxy.h"
#include "tools/benchmarks/put_bench.h"

namespace mori::bench {

absl::Status NetworkMeter::Prepare(Timing timing) {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  if (harness_.nodes().count() == 1 || settings.direct_queues) return absl::OkStatus();
  MORI_ASSIGN_OR_RETURN(round_trip_us_, TimeRoundTripBetweenNodes(harness_, timing));
  return absl::OkStatus();
}

absl::StatusOr<proxy::Sent> NetworkMeter::SentBy(const Step& step) {
  const auto so_far = [&]() -> absl::StatusOr<proxy::Sent> {
    MORI_RETURN_IF_ERROR(harness_.Finish());
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    return harness_.communicator().state()->proxy().CountSent();
  };
  MORI_ASSIGN_OR_RETURN(const proxy::Sent before, so_far());
  MORI_RETURN_IF_ERROR(step(harness_.stream()));
  MORI_ASSIGN_OR_RETURN(const proxy::Sent after, so_far());
  return after.Since(before);
}

absl::StatusOr<NetworkFigures> NetworkMeter::OfAllRanks(const proxy::Sent& own) {
  const proxy::SentCounts total = own.total();
  NetworkFigures figures;
  for (const auto& [most, value] : {std::pair(&figures.flag_words_to_a_peer, own.most_flag_words()),
                                    std::pair(&figures.peers, own.peers())}) {
    MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> all, harness_.Gather(value));
    *most = std::ranges::max(all);
  }
  for (const auto& [sum, value] :
       {std::pair(&figures.puts, total.puts), std::pair(&figures.put_bytes, total.put_bytes),
        std::pair(&figures.gets, total.gets), std::pair(&figures.quiets, total.quiets),
        std::pair(&figures.wire_bytes, total.wire_bytes)}) {
    MORI_ASSIGN_OR_RETURN(*sum, harness_.Total(value));
  }
  return figures;
}

absl::StatusOr<NetworkMeter::Times> NetworkMeter::Time(const std::vector<Step>& kinds,
                                                       const std::vector<int64_t>& least_bytes,
                                                       int steps, int repeats) {
  Times times;
  times.network.resize(least_bytes.size());
  std::vector<NetworkFigures> counted;
  std::vector<Step> sockets;
  for (size_t kind = 0; round_trip_us_ && kind < least_bytes.size(); ++kind) {
    MORI_ASSIGN_OR_RETURN(const proxy::Sent sent, SentBy(kinds[kind]));
    MORI_ASSIGN_OR_RETURN(counted.emplace_back(), OfAllRanks(sent));
    counted.back().least_bytes = least_bytes[kind];
    counted.back().round_trip_us = *round_trip_us_;
    std::map<int, int64_t> bytes_by_peer;
    for (int peer = 0; peer < std::ssize(sent.to); ++peer) {
      if (sent.to[peer].wire_bytes > 0) bytes_by_peer[peer] = sent.to[peer].wire_bytes;
    }
    MORI_ASSIGN_OR_RETURN(sockets.emplace_back(), floor_.Carrying(bytes_by_peer));
  }
  MORI_ASSIGN_OR_RETURN(times.us, harness_.Time(kinds, steps, repeats, sockets));
  for (size_t kind = 0; kind < counted.size(); ++kind) {
    counted[kind].sockets_us = times.us[kinds.size() + kind];
    times.network[kind] = counted[kind];
  }
  times.us.resize(kinds.size());
  return times;
}

}  // namespace mori::bench

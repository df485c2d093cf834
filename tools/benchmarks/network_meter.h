// Times a benchmark's calls and, across nodes, counts what each sends and times its two baselines:
// a signalled put's round trip, and plain sockets that carry the same bytes between the same ranks.
#pragma once

#include <optional>
#include <vector>

#include "mori/proxy/sent.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/network_floor.h"

namespace mori::bench {

// All calls are collective.
class NetworkMeter {
 public:
  struct Times {
    std::vector<double> us;  // for each kind of step
    // For each kind that is counted. They are empty on one node, and with direct queues, whose
    // traffic no proxy sees.
    std::vector<std::optional<NetworkFigures>> network;
  };

  explicit NetworkMeter(Harness& harness) : harness_(harness), floor_(harness) {}

  // Times the round trip. No rank may have a call under way.
  absl::Status Prepare(Timing timing);

  // Like Harness::Time(). The first kinds are counted, one call of each in their order. For each of
  // those, `least_bytes` has what all ranks together must send to other nodes, without any framing.
  absl::StatusOr<Times> Time(const std::vector<Step>& kinds,
                             const std::vector<int64_t>& least_bytes, int steps, int repeats);

 private:
  absl::StatusOr<proxy::Sent> SentBy(const Step& step);
  absl::StatusOr<NetworkFigures> OfAllRanks(const proxy::Sent& own);

  Harness& harness_;
  NetworkFloor floor_;
  std::optional<double> round_trip_us_;  // set if the meter counts
};

}  // namespace mori::bench

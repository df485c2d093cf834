// `mori bench collectives`: times the collectives other than the all-reduce beside a plain copy,
// and checks every byte.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/keyword.h"
#include "mori/ops/collectives/collectives.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/report.h"

namespace mori::bench {

enum class Collective : uint8_t { kReduceScatter, kAllGather, kBroadcast, kAllToAll, kBarrier };

// They are in the order of their values.
inline constexpr Keyword<Collective> kCollectives[] = {
    {"reduce_scatter", Collective::kReduceScatter},
    {"all_gather", Collective::kAllGather},
    {"broadcast", Collective::kBroadcast},
    {"all_to_all", Collective::kAllToAll},
    {"barrier", Collective::kBarrier}};

struct CollectivesBenchOptions {
  std::vector<Collective> ops;
  // The bytes of a rank's larger buffer. Each is rounded up to a whole int32 for each rank.
  std::vector<int64_t> sizes;
  CollectivesOptions collectives;
};

// Collective.
absl::StatusOr<Report> RunCollectivesBench(Communicator& communicator,
                                           const CollectivesBenchOptions& options, Timing timing);

}  // namespace mori::bench

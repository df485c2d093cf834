// Launches the collectives of a communicator with several nodes. The arguments have been checked.
#pragma once

#include <optional>
#include <span>

#include "absl/status/status.h"
#include "mori/ops/collectives/internode/sizing.h"

namespace mori::collectives {

struct State;

// What a rank keeps for its calls across nodes.
struct Internode {
  InternodeSizing sizing;
  InternodeArgs args;  // all but the ExchangeCall
  Tree tree;
  Tree one_shot;
};

// A call of hierarchical.h.
struct HierarchicalCall {
  ExchangeCall call;
  Pattern pattern = Pattern::kTree;
  bool one_shot = false;  // whether a tree has a single step, however many nodes there are
  const void* input = nullptr;
  void* output = nullptr;
  int64_t bytes = 0;  // in a reduce-scatter or an all-gather, those of one rank's portion
  std::optional<Reduction> reduction;
  int root = -1;
};

absl::Status LaunchHierarchical(const State& state, const HierarchicalCall& call,
                                StreamHandle stream);

// An all-to-all with `bytes` for every pair.
absl::Status LaunchGatewayAllToAll(const State& state, const ExchangeCall& call, const void* input,
                                   void* output, int64_t bytes, StreamHandle stream);
// An all-to-all with a range of the input and of the output for each rank.
absl::Status LaunchGatewayAllToAll(const State& state, const ExchangeCall& call, const void* input,
                                   std::span<const Range> sent, void* output,
                                   std::span<const Range> received, StreamHandle stream);

}  // namespace mori::collectives

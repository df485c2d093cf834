// Dispatch and combine as plain loops over all ranks' data. It shares no code with the kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "mori/ops/moe/moe_types.h"

namespace mori::testing {

using Bytes = std::vector<uint8_t>;

// Each rank's [tokens, top_k] expert ids.
using Routing = std::vector<std::vector<int64_t>>;

enum class Spread : uint8_t {
  kUniform,
  kSkewed,  // most slots name a few experts; some are unused, and some repeat
};
Routing RandomRouting(const MoeOptions& shape, const std::vector<int64_t>& tokens, Spread spread,
                      uint64_t seed);

// Each rank's local experts.
using ExpertLists = std::vector<std::vector<int>>;
// Places every expert at least once, shuffled, with replicas and empty local experts where there is
// room.
ExpertLists RandomPlacement(int experts, int ranks, int local_experts, uint64_t seed);

enum class Weighting : uint8_t { kDispatched, kNone, kOther };

// What a dispatch and its combine do beyond their shape. With `quantize`, the shape's dtype and
// scale bytes do not count.
struct Recipe {
  Quantization quantize;
  ScaleLayout scale_layout{};
  ExpertLists placement;  // empty for the default placement
  Weighting weighting{};
  bool weight_gradients = false;
  std::vector<int> nodes = {};  // each rank's node; empty if there is one node
};

// A row that a rank receives, and what its experts make of it.
struct ReceivedRow {
  int64_t row = 0;
  Bytes token, scales;
  std::vector<int32_t> ids;
  std::vector<float> weights;
  int32_t source_rank = 0;
  int32_t source_index = 0;
  Bytes answer;
  std::vector<float> weight_gradients;
};

// One rank's side of an exchange of random data: what it gives, and what it must get.
struct RoundData {
  int64_t tokens = 0;
  std::vector<int64_t> ids, load;
  Bytes rows, scales;
  std::vector<float> weights, other_weights;

  int32_t received = 0;
  std::vector<ReceivedRow> received_rows;
  std::vector<int64_t> padding_rows;
  std::vector<int32_t> expert_counts, expert_offsets;

  Bytes combined;
  std::vector<float> weight_gradients;
};

// The weights follow from the routing alone, so a replay with another seed has the same ones.
RoundData Expect(const MoeOptions& shape, const Routing& routing, int rank, uint64_t seed,
                 const Recipe& recipe = {});

}  // namespace mori::testing

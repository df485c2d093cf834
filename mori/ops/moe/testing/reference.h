// Dispatch and combine as plain loops over all ranks' data. It shares no code with the kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "mori/ops/moe/moe.h"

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

// One rank's side of an exchange of random data: what it gives, and what it must get.
struct Exchange {
  int64_t tokens = 0;
  std::vector<int64_t> ids;
  Bytes rows, scales, weights;

  int32_t received = 0;
  Bytes received_rows, received_scales, received_weights;
  std::vector<int32_t> received_ids, source_ranks, source_indices;

  Bytes expert_output, combined;
};

Exchange Expect(const MoeOptions& shape, const Routing& routing, int rank, uint64_t seed);

}  // namespace mori::testing

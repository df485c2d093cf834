// What the all-reduce kernels that never touch a peer's buffers are given.
#pragma once

#include <cstdint>

#include "mori/channel/sync/exchange.h"
#include "mori/kernels/reduction.h"
#include "mori/ops/collectives/pieces.h"

namespace mori::collectives {

struct ReduceArgs {
  ExchangeCall call;
  const char* input = nullptr;
  char* output = nullptr;
  int64_t bytes = 0;
  int64_t slice_bytes = 0;  // equal to `bytes`, except in a ring
  Shares shares;
  Reduction reduction;
};

}  // namespace mori::collectives

// What a communicator or an agent has counted for one peer. docs/diagnosis.md says what counts.
#pragma once

#include <cstdint>

namespace mori {

struct PeerCounters {
  int64_t operations = 0;
  int64_t bytes = 0;          // payload bytes
  int64_t network_bytes = 0;  // bytes that went by TCP or RDMA
  int64_t retries = 0;
  int64_t wait_ns = 0;
};

}  // namespace mori

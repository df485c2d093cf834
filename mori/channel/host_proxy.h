// How a CPU rank reaches memory that it cannot map: a thread of the owner does the work.
#pragma once

#include <cstdint>

#include "mori/kernels/atomic_op.h"

namespace mori {

struct ProxyRequest {
  enum class Kind : uint8_t { kPut, kGet, kAtomic };

  Kind kind{};
  AtomicOp op{};
  uint64_t key = 0;  // the key of the symmetric memory
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t value = 0;
  uint64_t expected = 0;
};

class HostProxy {
 public:
  virtual ~HostProxy() = default;

  // Thread-safe. Returns when the request is complete at `peer`, or the communicator has failed.
  // `data` is a put's source or a get's destination. The result is an atomic's old value.
  virtual uint64_t Call(int peer, ProxyRequest request, void* data) = 0;
};

}  // namespace mori

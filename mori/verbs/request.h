// What is posted to an endpoint, and what comes back.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "mori/verbs/memory_region.h"

namespace mori {

// Zero is no operation, so that a field left unset is refused.
enum class RdmaOp : uint8_t {
  kSend = 1,
  kReceive = 2,
  kWrite = 3,
  kWriteWithImmediate = 4,  // also completes one of the peer's receives
  kRead = 5,
  kFetchAdd = 6,  // the atomics are on an aligned 64-bit word, and put its old value in `local`
  kCompareSwap = 7,
};

// A request's memory is the NIC's until the request has completed, or a later request on the
// endpoint has.
struct RdmaRequest {
  RdmaOp op{};
  RdmaPlace<RdmaMemoryRegion> local;
  RdmaPlace<RdmaRemoteRegion> remote;
  int64_t bytes = 0;  // atomics ignore it
  // In place of `local`, for a send or write of up to the endpoint's inline_bytes(). It is host
  // memory that need not be registered, and is free again when Post() returns.
  const void* inline_data = nullptr;
  uint64_t operand = 0;   // the value to add, or to swap in
  uint64_t expected = 0;  // the value that a compare-swap expects
  uint32_t immediate = 0;
  bool signaled = true;  // if not, only a failure gives a completion. Receives always give one.
  bool fenced = false;   // starts only when earlier reads and atomics have completed
  uint64_t id = 0;
};

struct RdmaCompletion {
  uint64_t id = 0;
  RdmaOp op{};
  uint32_t endpoint = 0;  // the endpoint's number
  int64_t bytes = 0;      // the bytes moved, which for a receive is the length of the message
  // Set if the peer's write with immediate completed this receive. Such a write puts no bytes in
  // the receive.
  std::optional<uint32_t> immediate;
  absl::Status status;
};

}  // namespace mori

// What a kernel posts to an endpoint, and what comes back.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

// Who reads an endpoint's queues, and so which format they have.
enum class ProviderType : uint8_t { kProxy = 1, kMlx5 = 2, kBnxt = 3 };

// Registered memory, as a NIC names it.
struct QueueAddress {
  uint64_t address = 0;
  uint32_t key = 0;

  MORI_HOST_DEVICE QueueAddress At(int64_t offset) const { return {address + offset, key}; }
};

// Zero is no operation, so that a field left unset is refused.
enum class QueueOp : uint8_t {
  kWrite = 1,
  kWriteInline = 2,  // writes the low `bytes` of `operand`
  kRead = 3,
  kSend = 4,
  kFetchAdd = 5,  // the atomics are on an aligned 64-bit word, and put its old value in `local`
  kCompareSwap = 6,
  kReceive = 7,
};

inline constexpr int64_t kMaxRequestBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxInlineBytes = 8;

// A request's memory is the NIC's until the request has completed.
struct QueueRequest {
  QueueOp op{};
  QueueAddress local;
  QueueAddress remote;
  int64_t bytes = 0;      // 8 for the atomics
  uint64_t operand = 0;   // the value to write, to add, or to swap in
  uint64_t expected = 0;  // the value that a compare-swap expects

  MORI_HOST_DEVICE bool is_atomic() const {
    return op == QueueOp::kFetchAdd || op == QueueOp::kCompareSwap;
  }
};

// Any status but kOk is the endpoint's first failure, which stays.
enum class QueueStatus : uint8_t {
  kOk = 0,
  kBadRequest = 1,    // refused before it was posted
  kLocalAccess = 2,   // a local key does not cover its bytes
  kRemoteAccess = 3,  // a remote key does not cover its bytes
  kTooLong = 4,       // a message was longer than its receive
  kRefused = 5,       // the peer's side of kTooLong, or an operation that the peer's NIC lacks
  kPeerLost = 6,
  kFlushed = 7,  // the NIC has given up on the connection
  kTimeout = 8,
  kAborted = 9,
  kNicFault = 10,
};

// A ticket stands for a request and for all before it in its queue. A refused request gets zero.
struct SendTicket {
  uint64_t number = 0;
  MORI_HOST_DEVICE explicit operator bool() const { return number != 0; }
};
struct ReceiveTicket {
  uint64_t number = 0;
  MORI_HOST_DEVICE explicit operator bool() const { return number != 0; }
};

struct QueueReceipt {
  QueueStatus status = QueueStatus::kOk;
  // The message's length. It is -1 after a failure, or once as many later receives as the queue's
  // depth have completed.
  int64_t bytes = -1;
};

}  // namespace mori

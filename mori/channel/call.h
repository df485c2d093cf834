// Names a call in one 64-bit word, which errors and traces put into text. That word is also the
// signature that the ranks of a collective compare.
#pragma once

#include <cstdint>

#include "mori/base/dtype.h"

namespace mori {

enum class Operation : uint8_t {
  kUsersKernel,
  kAllReduce,      // the detail is 8 times the algorithm, plus the reduction
  kReduceScatter,  // the detail is the reduction
  kAllGather,
  kBroadcast,  // the detail is the root
  kAllToAll,
  kAllToAllV,
  kBarrier,
  // For the six MoE operations, the detail is the slot, and the count is of tokens.
  kDispatch,
  kDispatchSend,
  kDispatchReceive,
  kCombine,
  kCombineSend,
  kCombineReceive,
  kShmem,  // a SHMEM call that the host makes
};

// An operation with its count, dtype and detail, in 56 bits. A count of 2^33 or more is folded into
// 33 bits.
class CallName {
 public:
  CallName() = default;
  explicit CallName(Operation operation, int64_t count = 0, DType dtype = {}, int detail = 0)
      : bits_(static_cast<uint64_t>(operation) | static_cast<uint64_t>(dtype) << 5 |
              static_cast<uint64_t>(detail) << 13 |
              ((count ^ count >> kCountBits) & ((uint64_t{1} << kCountBits) - 1)) << 23) {}
  static CallName FromBits(uint64_t bits) {
    CallName name;
    name.bits_ = bits;
    return name;
  }

  CallName As(Operation other) const {
    return FromBits((bits_ & ~uint64_t{31}) | static_cast<uint64_t>(other));
  }

  MORI_HOST_DEVICE uint64_t bits() const { return bits_; }
  Operation operation() const { return static_cast<Operation>(bits_ & 31); }
  DType dtype() const { return static_cast<DType>(bits_ >> 5 & 255); }
  int detail() const { return static_cast<int>(bits_ >> 13 & 1023); }
  int64_t count() const { return static_cast<int64_t>(bits_ >> 23); }

 private:
  static constexpr int kCountBits = 33;

  uint64_t bits_ = 0;
};

}  // namespace mori

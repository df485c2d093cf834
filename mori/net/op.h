// What a client posts to a connection, and why a peer may refuse it.
#pragma once

#include <compare>
#include <cstdint>

#include "mori/kernels/atomic_op.h"

namespace mori {
class Device;
}

namespace mori::net {

class Region;

// Clients cut longer transfers into ops of this size, which is what rails take turns with.
inline constexpr int64_t kMaxOpBytes = 256 << 10;
inline constexpr int64_t kMaxInlineBytes = 48;

// A byte of a peer's memory, as its RegionTable names it.
struct RemoteAddress {
  auto operator<=>(const RemoteAddress&) const = default;
  RemoteAddress operator+(int64_t bytes) const { return {key, address + bytes}; }

  uint32_t key = 0;
  uint64_t address = 0;
};

// The comments say when an op is complete. kStore, kAtomic, kFetch and kSend are *signals*: each
// takes effect after all earlier puts and signals of its connection. Over rails, a put or a get may
// overtake earlier ops, and unless the connection is strict, a store may overtake a store to
// another word.
enum class OpCode : uint8_t {
  kPut,  // when `local` has been read
  // Like kPut, but Post() copies the bytes. `local` must point to kMaxInlineBytes of host memory.
  kPutInline,
  kGet,     // when `local` has been written
  kStore,   // writes `operand` to an aligned word of 4 or 8 `bytes`, which arrives whole
  kAtomic,  // like kStore, but the word's owner applies `atomic`, which is no compare-swap
  kFetch,   // an atomic that is complete when `local` has the word's old value
  // A piece of a message of `operand` bytes, at the offset `remote.address`, for the peer's
  // Receives. It is complete as a kPut is.
  kSend,
  kQuiet,  // when all earlier ops have taken effect, or their refusals have come
  kFlush,  // when all earlier ops have left this machine, and so no longer need this process
};

inline bool IsSignal(OpCode code) { return code >= OpCode::kStore && code <= OpCode::kSend; }

struct Op {
  OpCode code{};
  AtomicOp atomic{};
  // For a kStore: nothing else writes the word. Such a flag may be stored again after a rail has
  // failed.
  bool is_flag = false;
  RemoteAddress remote;
  char* local = nullptr;
  int64_t bytes = 0;
  Device* gpu = nullptr;  // set if `local` is a GPU's memory
  // The region that holds `local`, if there is one. Without it, a NIC gets the bytes by staging.
  Region* region = nullptr;
  uint64_t tag = 0;  // the client's name for a set of ops, for refusals and Release()
  uint64_t operand = 0;
  uint64_t expected = 0;
};

enum class Verdict : uint8_t {
  kDone,
  kUnknownKey,  // the peer has no region with that key
  kOutOfRange,
  kForbidden,  // by the region's rights
  kMisaligned,
  kTooLong,       // a message is longer than its receive
  kAfterRefusal,  // an earlier op that it follows was refused
  kCancelled,     // its rail failed after its local memory had been released
  kInDoubt,       // its rail failed, and it may or may not have taken effect
};

struct Refusal {
  uint64_t tag = 0;
  RemoteAddress remote;
  Verdict verdict{};
  bool reads = false;  // whether the op was a kGet or a kFetch
};

}  // namespace mori::net

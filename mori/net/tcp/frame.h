// What goes through a socket, in both directions. The two ends have compared versions before.
//
// The stream is a series of batches. A batch is the size of its head, in 4 bytes; the head, which
// has frames and their short payloads; and then the frames' long payloads, in the same order. So a
// receiver knows where many payloads go before it reads them, and reads them with one call.
//
// Requests take effect in order, and those that have an answer get it in that order too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mori/net/op.h"

namespace mori::net {

class Staging;

using HeadSize = uint32_t;
inline constexpr size_t kMaxHeadBytes = 1 << 20;

struct Frame {
  // The comments give the meaning of `value` and `extra`.
  enum class Kind : uint8_t {
    // These have a payload.
    kPut = 1,  // the payload's size; the tag
    kSend,     // as kPut. `key` is the message's size, and `address` the payload's offset in it.
    kAnswer,   // the payload's size. It answers a kGet, a kFetch or a kQuiet, with a verdict.
    kMessage,  // the payload's size. The payload is short, and is for the peer's rails.
    // These have none.
    kStore,    // the word; the tag
    kAtomic,   // the operand; the tag
    kFetch,    // the operand; what a compare-swap expects
    kGet,      // how many bytes to read
    kQuiet,    // It is answered once all earlier requests have taken effect.
    kSent,     // nothing; the tag. It ends a message, whose size is `key`.
    kRefusal,  // nothing; the tag. It has the place and the verdict of a request without an answer.
  };

  bool has_payload() const { return kind <= Kind::kMessage; }
  RemoteAddress place() const { return {key, address}; }

  Kind kind{};
  // A verdict, or the AtomicOp of a kAtomic or a kFetch.
  uint8_t detail = 0;
  uint8_t word_bytes = 0;
  uint8_t is_long = 0;  // whether the payload comes after the head, and not right after the frame
  uint32_t key = 0;
  uint64_t address = 0;
  uint64_t value = 0;
  uint64_t extra = 0;
};

// Local memory that a payload is read from or written to.
struct Payload {
  char* data = nullptr;
  size_t bytes = 0;
  Staging* staging = nullptr;  // set if only that can reach the memory
  const Region* region = nullptr;
  uint64_t tag = 0;
  bool is_own = false;  // whether it is of one of this side's ops, and `tag` this side's
};

}  // namespace mori::net

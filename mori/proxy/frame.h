// What goes through a conduit. Requests take effect in order, and those that have an answer get it
// in that order too. The ranks have compared their versions before.
#pragma once

#include <cstdint>

#include "mori/kernels/atomic_op.h"

namespace mori::proxy {

struct Frame {
  // The comments give the meaning of `value`.
  enum class Kind : uint8_t {
    kPut = 1,  // the bytes that follow
    kStore,    // the word
    kChange,   // the operand
    kFetch,    // the operand. A kValue answers.
    kGet,      // how many bytes to read. A kData answers.
    kQuiet,    // A kValue answers, once all earlier requests have taken effect.
    kValue,    // the word's old value
    kData,     // the bytes that follow
  };

  Kind kind{};
  AtomicOp atomic{};
  uint8_t word_bytes = 0;
  uint8_t unused[5] = {};
  uint64_t address = 0;
  uint64_t value = 0;
  uint64_t expected = 0;
};

}  // namespace mori::proxy

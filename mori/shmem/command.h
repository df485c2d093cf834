// One of the host's SHMEM calls, in a form that a kernel can be given. For mori's own layers.
#pragma once

#include <cstdint>

#include "mori/shmem/shmem_types.h"

namespace mori::shmem {

struct Command {
  enum class Kind : uint8_t {
    kPut,
    kGet,
    kSignal,
    kPutValue,
    kGetValue,
    kAtomic,
    kCompareSwap,
    kTest,
    kWait,
    kQuiet,
    kBarrier,
  };

  Kind kind{};
  SymmetricPtr<void> at;
  int64_t bytes = 0;  // the size of the transfer, the value or the word
  int32_t peer = 0;
  void* local = nullptr;  // a transfer's other end, or where a result goes, which may be nowhere
  uint64_t value = 0;
  uint64_t expected = 0;
  AtomicOp atomic{};
  SignalOp signal{};
  Compare compare{};
  bool is_signed = false;
  bool on_host = false;  // whether a transfer's `local` is the host's memory
};

}  // namespace mori::shmem

// What every function of the C interface does around its work: errors, exceptions and interrupts.
#pragma once

#include <atomic>

#include "absl/functional/function_ref.h"
#include "capi/mori.h"
#include "mori/base/status.h"

namespace mori {
class CommunicatorState;
}

namespace mori::capi {

using Work = absl::FunctionRef<absl::Status()>;

mori_status CodeOf(absl::StatusCode code);

// Runs `work`, and turns its status or exception into a code. Keeps a failure's message for this
// thread.
mori_status Call(Work work);

// Call() for work that can wait for other ranks. An interrupt calls `end_waits`.
mori_status CallInterruptibly(absl::FunctionRef<void()> end_waits, Work work);

// Call() for work that can wait for other ranks. An interrupt aborts `communicator`, unless that is
// null.
mori_status CallAndWait(CommunicatorState* communicator, Work work);

// A member of a handle that takes one call at a time. It refuses a second call and does not wait,
// since that call can come from an interrupt check on the same thread.
class Turn {
 public:
  absl::Status Take(const char* what, Work work);

 private:
  std::atomic<bool> taken_ = false;
};

}  // namespace mori::capi

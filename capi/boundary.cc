#include "capi/boundary.h"

#include <cxxabi.h>

#include <new>

#include "absl/cleanup/cleanup.h"
#include "mori/base/interrupt.h"
#include "mori/comm/state.h"

namespace mori::capi {
namespace {

struct Failure {
  const char* message = "";
  std::string text;
  int32_t rank = -1;
};
thread_local Failure last_failure;

struct InterruptCheck {
  mori_interrupt_check check;
  void* user;
};
thread_local InterruptCheck interrupt_check;

class CallersInterrupt final : public Interrupt {
 public:
  explicit CallersInterrupt(absl::FunctionRef<void()> end_waits) : end_waits_(end_waits) {}

 private:
  bool Check() override {
    const auto [check, user] = interrupt_check;
    if (check == nullptr || check(user) == 0) return false;
    end_waits_();
    return true;
  }

  absl::FunctionRef<void()> end_waits_;
};

// Records this thread's last failure. It allocates nothing, so it can report a lack of memory.
mori_status Fail(mori_status status, const char* message, int32_t rank = -1) {
  last_failure.message = message;
  last_failure.rank = rank;
  return status;
}

}  // namespace

mori_status CodeOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kOk:
      return MORI_OK;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
      return MORI_ERROR_INVALID_ARGUMENT;
    case absl::StatusCode::kDeadlineExceeded:
      return MORI_ERROR_TIMEOUT;
    case absl::StatusCode::kUnavailable:
      return MORI_ERROR_PEER_LOST;
    case absl::StatusCode::kAborted:
      return MORI_ERROR_ABORTED;
    case absl::StatusCode::kResourceExhausted:
      return MORI_ERROR_RESOURCE_EXHAUSTED;
    case absl::StatusCode::kFailedPrecondition:
      return MORI_ERROR_FAILED_PRECONDITION;
    case absl::StatusCode::kPermissionDenied:
      return MORI_ERROR_PERMISSION_DENIED;
    case absl::StatusCode::kUnimplemented:
      return MORI_ERROR_UNSUPPORTED;
    case absl::StatusCode::kCancelled:
      return MORI_ERROR_INTERRUPTED;
    default:
      return MORI_ERROR_SYSTEM;
  }
}

mori_status Call(Work work) {
  try {
    const absl::Status status = work();
    if (status.ok()) return MORI_OK;
    last_failure.text = std::string(status.message());
    return Fail(CodeOf(status.code()), last_failure.text.c_str(), BlamedRank(status).value_or(-1));
  } catch (const std::bad_alloc&) {
    return Fail(MORI_ERROR_RESOURCE_EXHAUSTED, "the host is out of memory");
  } catch (const abi::__forced_unwind&) {
    throw;  // the thread is being cancelled
  } catch (...) {
    return Fail(MORI_ERROR_SYSTEM, "a C++ exception ended the call");
  }
}

mori_status CallInterruptibly(absl::FunctionRef<void()> end_waits, Work work) {
  if (interrupt_check.check == nullptr) return Call(work);
  const CallersInterrupt interrupt(end_waits);
  const mori_status status = Call(work);
  // A call that succeeded despite the interrupt has written its results, so it reports success.
  if (!interrupt.asked() || status == MORI_OK) return status;
  return Fail(MORI_ERROR_INTERRUPTED, "the call was interrupted");
}

mori_status CallAndWait(CommunicatorState* communicator, Work work) {
  const auto end_waits = [communicator] {
    if (communicator != nullptr) communicator->Abort();
  };
  return CallInterruptibly(end_waits, work);
}

absl::Status Turn::Take(const char* what, Work work) {
  if (taken_.exchange(true, std::memory_order_acquire)) {
    return absl::FailedPreconditionError(
        absl::StrCat("another call is under way on ", what, ", which takes one at a time"));
  }
  const absl::Cleanup give_back = [this] { taken_.store(false, std::memory_order_release); };
  return work();
}

}  // namespace mori::capi

const char* mori_version() { return MORI_VERSION; }

const char* mori_error_message() { return mori::capi::last_failure.message; }

int32_t mori_error_rank() { return mori::capi::last_failure.rank; }

mori_status mori_set_interrupt_check(mori_interrupt_check check, void* user) {
  mori::capi::interrupt_check = {check, user};
  return MORI_OK;
}

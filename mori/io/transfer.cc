#include "mori/io/transfer.h"

#include "mori/base/mutex.h"
#include "mori/io/await.h"
#include "mori/io/transfer_state.h"

namespace mori {
namespace {

// How long a wait spins before it sleeps. Waking a thread takes as long as a GPU takes for tens of
// megabytes.
constexpr absl::Duration kSpin = absl::Microseconds(150);

// Wakes the threads that wait for transfers. There is one for all transfers, since a wait can be
// for any of them. A transfer's `ended` is set under the mutex, so that no wait misses it.
struct CompletionSignal {
  Mutex mutex;
  std::condition_variable changed;
};
CompletionSignal& TheCompletionSignal() { return PerProcess<CompletionSignal>(); }

// `pending` gives a transfer to help along, or null once the wait is over.
absl::StatusOr<bool> Await(absl::Duration timeout,
                           absl::FunctionRef<io::TransferState*()> pending) {
  MORI_RETURN_IF_ERROR(CheckWait(timeout));
  const Deadline deadline(timeout);
  const Deadline spin(std::min(kSpin, timeout));
  io::TransferState* state = nullptr;
  do {
    state = pending();
    if (state == nullptr) return true;
    MORI_RETURN_IF_ERROR(state->session->CheckOrigin());
    state->session->Help();
  } while (!spin.passed());
  if (timeout > kSpin) state->session->HandBack();
  MutexLock lock(TheCompletionSignal().mutex);
  return io::Await(TheCompletionSignal().changed, lock, deadline,
                   [&] { return pending() == nullptr; });
}

}  // namespace

void io::TransferState::End(absl::Status result) {
  status = std::move(result);
  {
    const MutexLock lock(TheCompletionSignal().mutex);
    ended = true;
  }
  TheCompletionSignal().changed.notify_all();
}

void io::TransferState::EndWithNotification(absl::string_view message) {
  notification = session->Notify(message, [self = shared_from_this()](const absl::Status& answer) {
    self->End(self->session->Blame(answer));
  });
}

absl::StatusOr<bool> Transfer::Wait(absl::Duration timeout) const {
  return WaitAll({this, 1}, timeout);
}

absl::StatusOr<bool> Transfer::WaitAll(std::span<const Transfer> transfers,
                                       absl::Duration timeout) {
  size_t next = 0;
  MORI_ASSIGN_OR_RETURN(const bool ended, Await(timeout, [&]() -> io::TransferState* {
                          while (next < transfers.size() && transfers[next].state_->ended) ++next;
                          return next == transfers.size() ? nullptr : transfers[next].state_.get();
                        }));
  if (!ended) return false;
  for (const Transfer& transfer : transfers) MORI_RETURN_IF_ERROR(transfer.state_->status);
  return true;
}

absl::StatusOr<std::optional<size_t>> Transfer::WaitAny(std::span<const Transfer> transfers,
                                                        absl::Duration timeout) {
  if (transfers.empty()) return InvalidArgument("there is no transfer to wait for");
  std::optional<size_t> found;
  size_t turn = 0;
  MORI_RETURN_IF_ERROR(Await(timeout, [&]() -> io::TransferState* {
                         for (size_t i = 0; i < transfers.size() && !found; ++i) {
                           if (transfers[i].state_->ended) found = i;
                         }
                         return found ? nullptr : transfers[turn++ % transfers.size()].state_.get();
                       }).status());
  return found;
}

void Transfer::Cancel() const {
  if (state_->ended) return;
  io::Session& session = *state_->session;
  session.DriveIfRunning([&] {
    if (state_->notification != 0) {
      session.CancelNotification(state_->notification);
    } else if (const io::WorkPtr work = state_->work.lock()) {
      session.Stop(work, absl::CancelledError("the transfer was cancelled"));
    }
  });
}

}  // namespace mori

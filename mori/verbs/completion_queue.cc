#include "mori/verbs/completion_queue.h"

#include "mori/verbs/internal/poller.h"

namespace mori {

absl::StatusOr<int> RdmaCompletionQueue::Poll(std::span<RdmaCompletion> completions) const {
  const verbs::LightLock lock(poller_->mutex());
  return poller_->Poll(completions);
}

absl::StatusOr<int> RdmaCompletionQueue::Wait(std::span<RdmaCompletion> completions,
                                              absl::Duration timeout) const {
  MORI_RETURN_IF_ERROR(CheckWait(timeout));
  if (completions.empty()) return InvalidArgument("there is no room for a completion");
  verbs::LightLock lock(poller_->mutex());
  absl::Status status = poller_->WaitUntil(
      lock, Deadline(timeout),
      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex()) { return poller_->has_completions(); });
  if (!status.ok() && !absl::IsDeadlineExceeded(status)) return status;
  return poller_->Take(completions);
}

absl::StatusOr<int> RdmaCompletionQueue::Arm() const {
  const verbs::LightLock lock(poller_->mutex());
  return poller_->ArmForUser();
}

}  // namespace mori

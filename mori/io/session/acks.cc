#include "mori/io/session/acks.h"

#include "mori/base/status.h"

namespace mori::io {
namespace {

constexpr absl::Duration kCancelGrace = absl::Seconds(1);

}  // namespace

uint64_t Acks::Expect(Done done) {
  if (awaited_.empty()) stall_ = Deadline(timeout_);
  awaited_.push_back(std::move(done));
  return answered_ + awaited_.size();
}

void Acks::End(uint64_t number, const absl::Status& status) {
  if (number <= answered_) return;
  if (const Done done = std::exchange(awaited_[number - answered_ - 1], nullptr)) done(status);
}

absl::Status Acks::Take(const absl::Status& answer) {
  if (awaited_.empty()) return InvalidArgument("it has sent an ack for no notification");
  End(answered_ + 1, answer);
  awaited_.pop_front();
  ++answered_;
  stall_ = Deadline(timeout_);
  if (awaited_.empty()) cancelled_.clear();
  return absl::OkStatus();
}

void Acks::Cancel(uint64_t number) {
  if (number > answered_) cancelled_.emplace_back(number, Deadline(kCancelGrace));
}

absl::Status Acks::CheckDeadlines() {
  for (; !cancelled_.empty() && cancelled_.front().second.passed(); cancelled_.pop_front()) {
    End(cancelled_.front().first,
        absl::CancelledError("the transfer was cancelled after its bytes had landed and its "
                             "notification had been sent, which may still arrive"));
  }
  if (awaited_.empty() || !stall_->passed()) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("it has not confirmed a notification for ", absl::FormatDuration(timeout_)));
}

void Acks::FailAll(const absl::Status& why) {
  while (!awaited_.empty()) Take(why).IgnoreError();
}

}  // namespace mori::io

#include "mori/io/peer.h"

#include <sys/eventfd.h>

#include "mori/base/system.h"

namespace mori::io {

using transport::Pace;

absl::StatusOr<std::shared_ptr<Peer>> Peer::Start(
    Identity identity, std::unique_ptr<transport::Session> session, bool outbound,
    std::function<void(Peer&, const absl::Status&)> on_end) {
  auto peer = std::make_shared<Peer>(std::move(identity), std::move(session), outbound);
  peer->wake_fd_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!peer->wake_fd_.valid()) return SystemError("making an event descriptor");
  MORI_ASSIGN_OR_RETURN(peer->thread_,
                        StartThread("mori-peer", [own = peer.get(), on_end = std::move(on_end)] {
                          on_end(*own, own->Run());
                        }));
  return peer;
}

absl::Status Peer::Blame(const absl::Status& status) const {
  return status.ok() ? status : Annotate(status, absl::StrCat("peer ", Quoted(identity_.name)));
}

// Holds a peer's mutex for a scope, by way of its CallerMutex.
class ABSL_SCOPED_LOCKABLE Peer::CallerLock : public std::unique_lock<CallerMutex> {
 public:
  explicit CallerLock(Peer& peer) ABSL_EXCLUSIVE_LOCK_FUNCTION(peer.mutex_)
      : unique_lock(peer.caller_mutex_) {}
  ~CallerLock() ABSL_UNLOCK_FUNCTION() = default;

  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { unlock(); }
};

void Peer::CallerMutex::lock() {
  ++peer.entering_;
  peer.mutex_.Lock();
  --peer.entering_;
}

Pace Peer::Step() {
  const Pace pace = session_->Progress(transport::kShortSlice);
  closed_ = !session_->failure().ok();
  changed_.notify_all();
  if (pace != Pace::kIdle && std::exchange(asleep_, false)) eventfd_write(wake_fd_.get(), 1);
  return pace;
}

void Peer::HandBack() {
  watched_ = false;
  const MutexLock lock(wake_mutex_);
  if (wake_fd_.valid()) eventfd_write(wake_fd_.get(), 1);
}

absl::Status Peer::Drive(absl::FunctionRef<absl::Status(transport::Session&)> action) {
  MORI_RETURN_IF_ERROR(CheckOrigin());
  const CallerLock lock(*this);
  if (session_ == nullptr) return Blame(failure_);
  const absl::Status status = action(*session_);
  Step();
  return Blame(status);
}

void Peer::Help() {
  if (!mutex_.TryLock()) return;
  const MutexLock lock(mutex_, std::adopt_lock);
  if (session_ == nullptr) return;
  if (Step() == Pace::kPolling) watched_ = true;
}

absl::StatusOr<bool> Peer::Await(Deadline deadline,
                                 absl::FunctionRef<bool(transport::Session&)> done) {
  CallerLock lock(*this);
  // Nothing tells when a peer on this node has ended a copy.
  return io::Await(
      changed_, lock, deadline,
      [&] {
        mutex_.AssumeHeld();
        return session_ == nullptr || done(*session_);
      },
      std::chrono::milliseconds(1));
}

bool Peer::Join(Deadline deadline) {
  CallerLock lock(*this);
  while (session_ != nullptr && !deadline.passed()) changed_.wait_until(lock, deadline.NextLook());
  if (session_ != nullptr) {
    abandoned_ = true;
    eventfd_write(wake_fd_.get(), 1);
  }
  lock.Unlock();
  thread_.join();
  // The user's handles can keep this object for long.
  lock.Lock();
  const MutexLock wake_lock(wake_mutex_);
  wake_fd_ = Fd();
  return !abandoned_;
}

void Peer::Sleep(std::optional<absl::Duration> longest) {
  entries_.clear();
  session_->AddPollEntries(entries_);
  entries_.push_back({.fd = wake_fd_.get(), .events = POLLIN});
  const timespec limit = absl::ToTimespec(longest.value_or(absl::ZeroDuration()));
  asleep_ = true;
  mutex_.Unlock();
  ppoll(entries_.data(), entries_.size(), longest ? &limit : nullptr, nullptr);
  if (eventfd_t wakes = 0; entries_.back().revents != 0) eventfd_read(wake_fd_.get(), &wakes);
  StandAside();
  mutex_.Lock();
  asleep_ = false;
  session_->NotePolled(entries_);
}

// Waits while a caller is polling the GPU. Two threads that poll would put each other to sleep on
// the mutex, and so be late.
void Peer::StandAside() {
  const timespec limit = absl::ToTimespec(absl::Microseconds(100));
  pollfd wake_fd{.fd = wake_fd_.get(), .events = POLLIN};
  while (watched_.exchange(false)) {
    if (eventfd_t wakes = 0; ppoll(&wake_fd, 1, &limit, nullptr) == 1)
      eventfd_read(wake_fd.fd, &wakes);
    busy_at_ = Deadline::Clock::now();
  }
}

absl::Status Peer::Run() {
  MutexLock lock(mutex_);
  for (busy_at_ = Deadline::Clock::now(); !abandoned_;) {
    const Pace pace = session_->Progress();
    closed_ = !session_->failure().ok();
    changed_.notify_all();
    if (session_->Ended()) break;
    const auto now = Deadline::Clock::now();
    if (pace != Pace::kPolling) busy_at_ = now;
    if (pace == Pace::kIdle) {
      Sleep(std::nullopt);
    } else if (pace == Pace::kWaiting) {
      Sleep(absl::Milliseconds(closed_ ? 2 : 50));
    } else if (const absl::Duration polled = absl::FromChrono(now - busy_at_);
               polled > absl::Microseconds(500)) {
      Sleep(std::min(polled / 16, absl::Milliseconds(1)));
    } else {
      lock.Unlock();
      if (pace == Pace::kPolling) std::this_thread::yield();
      while (entering_ > 0) std::this_thread::yield();
      StandAside();
      lock.Lock();
      continue;
    }
    if (pace != Pace::kPolling) busy_at_ = Deadline::Clock::now();
  }
  abandoned_ = !session_->Settled();
  failure_ = session_->failure();
  has_begun_ = session_->has_begun();
  if (!abandoned_) session_.reset();
  changed_.notify_all();
  return failure_;
}

}  // namespace mori::io

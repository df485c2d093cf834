// A session with a thread that keeps it going. Callers' threads help, to save the time of a
// wake-up.
#pragma once

#include <thread>

#include "mori/base/mutex.h"
#include "mori/io/await.h"
#include "mori/transport/initiator.h"

namespace mori::io {

struct Identity {
  std::string name;
  std::string id;  // random, so an agent that restarts under its name has another
};

// One connection to another agent. Thread-safe.
class Peer {
 public:
  // `on_end` is called on the thread, as the last thing, with the session's failure.
  static absl::StatusOr<std::shared_ptr<Peer>> Start(
      Identity identity, std::unique_ptr<transport::Session> session, bool outbound,
      std::function<void(Peer&, const absl::Status&)> on_end);

  // For Start(), which also starts the thread.
  Peer(Identity identity, std::unique_ptr<transport::Session> session, bool outbound)
      : identity_(std::move(identity)), outbound_(outbound), session_(std::move(session)) {}

  const Identity& identity() const { return identity_; }
  // Whether this side has connected, and so has the initiator.
  bool outbound() const { return outbound_; }
  // Puts the peer's name in front of an error's message.
  absl::Status Blame(const absl::Status& status) const;

  // Calls `action`, and lets the session take a short step. Once the session is gone, it gives the
  // session's failure instead.
  absl::Status Drive(absl::FunctionRef<absl::Status(transport::Session&)> action);
  // Lets the session take a short step, unless another thread holds the mutex.
  void Help();
  // Wakes the peer's thread, for a caller that has helped and now goes to sleep.
  void HandBack();
  // Waits until `done` is true or the session is gone. Returns false if the deadline passes first.
  absl::StatusOr<bool> Await(Deadline deadline, absl::FunctionRef<bool(transport::Session&)> done);

  bool closed() const { return closed_; }
  // For `on_end`: whether the session was more than an attempt.
  bool has_begun() const { return has_begun_; }
  // Ends the thread, at the latest at `deadline`. Returns false if the session had not settled,
  // and then keeps it.
  bool Join(Deadline deadline);
  absl::Status CheckOrigin() const { return origin_.Check("an agent"); }

 private:
  // How callers take `mutex_`. They count themselves in `entering_` while they wait, so that the
  // peer's thread lets them in between two steps.
  struct CallerMutex {
    void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION(peer.mutex_);
    void unlock() ABSL_UNLOCK_FUNCTION(peer.mutex_) { peer.mutex_.Unlock(); }

    Peer& peer;
  };
  class CallerLock;

  transport::Pace Step() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The body of the peer's thread. Returns the session's failure.
  absl::Status Run();
  // Sleeps on the session's descriptors, and gives up the mutex meanwhile.
  void Sleep(std::optional<absl::Duration> longest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StandAside();

  Identity identity_;
  bool outbound_ = false;
  const Origin origin_;
  // Join() closes `wake_fd_` under both mutexes, after the peer's thread has ended. So that thread
  // needs no mutex to use the descriptor, and any other needs either one.
  Mutex wake_mutex_;
  Fd wake_fd_;
  std::thread thread_;
  std::atomic<int> entering_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> watched_ = false;  // a caller has just polled the GPU

  Mutex mutex_;
  CallerMutex caller_mutex_{*this};
  std::condition_variable_any changed_;
  std::unique_ptr<transport::Session> session_ ABSL_GUARDED_BY(mutex_) ABSL_PT_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);  // the session's, once that is gone
  bool asleep_ ABSL_GUARDED_BY(mutex_) = false;
  bool abandoned_ ABSL_GUARDED_BY(mutex_) = false;

  // Only the thread uses the members below.
  bool has_begun_ = false;
  std::vector<pollfd> entries_;
  Deadline::Clock::time_point busy_at_;  // since when the thread has only polled
};

}  // namespace mori::io

// A session with a thread that keeps it going. Callers' threads help, to save the time of a
// wake-up.
#pragma once

#include <thread>

#include "mori/io/await.h"
#include "mori/transport/initiator.h"

namespace mori::io {

struct Identity {
  std::string name;
  std::string id;  // of one agent, and so not of the one that takes its place
};

// Thread-safe.
class Peer {
 public:
  // `on_end` is called on the thread, as the last thing, with the session's failure.
  static absl::StatusOr<std::shared_ptr<Peer>> Start(
      Identity identity, std::unique_ptr<transport::Session> session, bool outbound,
      std::function<void(Peer&, const absl::Status&)> on_end);

  const Identity& identity() const { return identity_; }
  // Whether this side has connected, and so has the initiator.
  bool outbound() const { return outbound_; }
  // Puts its name in front.
  absl::Status Blame(const absl::Status& status) const;

  // Calls `action`, and lets the session take a short step. Once the session is gone, it gives the
  // session's failure instead.
  absl::Status Drive(absl::FunctionRef<absl::Status(transport::Session&)> action);
  // Only the step, and only if no other thread is at it.
  void Help();
  // For a caller that has helped, and now goes to sleep.
  void HandBack();
  // Whether `done` has come true in time. That the session is gone counts too.
  absl::StatusOr<bool> Await(Deadline deadline, absl::FunctionRef<bool(transport::Session&)> done);

  bool closed() const { return closed_; }
  // For `on_end`: whether the session was more than an attempt.
  bool has_begun() const { return has_begun_; }
  // Ends the thread, at the latest at `deadline`. Returns false if the session had not settled,
  // and then keeps it.
  bool Join(Deadline deadline);
  absl::Status CheckOrigin() const { return origin_.Check("an agent"); }

 private:
  // How callers take the mutex. The thread lets them in between two steps.
  struct Entrance {
    void lock();
    void unlock() { peer.mutex_.unlock(); }
    Peer& peer;
  };

  transport::Pace Step();
  void Run();
  void Sleep(std::unique_lock<std::mutex>& lock, std::optional<absl::Duration> longest);
  void StandAside();

  Identity identity_;
  bool outbound_ = false;
  const Origin origin_;
  std::mutex wake_mutex_;  // Join() closes wake_fd_ under both mutexes
  Fd wake_fd_;
  std::thread thread_;
  std::atomic<int> entering_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> watched_ = false;  // a caller has just polled the GPU

  std::mutex mutex_;
  Entrance entrance_{*this};
  std::condition_variable_any changed_;
  std::unique_ptr<transport::Session> session_;
  absl::Status failure_;  // once that is gone
  bool has_begun_ = false;
  bool asleep_ = false;
  bool abandoned_ = false;
  std::vector<pollfd> entries_;
  Deadline::Clock::time_point busy_at_;  // since when the thread has only polled
};

}  // namespace mori::io

// One side of the connection to a peer: a task of a shared loop, with a connection for data, and a
// control socket for all else. Callers' threads help, to save the time of a wake-up.
#pragma once

#include "absl/functional/function_ref.h"
#include "mori/base/message_socket.h"
#include "mori/base/wire.h"
#include "mori/io/session/acks.h"
#include "mori/io/session/link.h"
#include "mori/net/connection.h"

namespace mori::io {

inline constexpr size_t kMaxNotificationBytes = 1 << 20;
inline absl::Status CheckNotification(absl::string_view bytes) {
  return CheckRange("the notification's size", std::ssize(bytes), 0, kMaxNotificationBytes);
}

// Takes a notification, or returns the reason for refusing it, which its sender is told. If it
// takes one, it calls `confirm` before anybody can read the notification, so the ack is out even if
// the reader ends at once.
using NotificationHandler =
    std::function<absl::Status(std::string, absl::FunctionRef<void()> confirm)>;

struct Identity {
  std::string name;
  std::string id;  // random, so an agent that restarts under its name has another
};

// What the two sides have agreed on, once each knows who the other is.
struct SessionSetup {
  std::shared_ptr<net::Loop> loop;
  MessageSocket control;
  MessageSocket data;  // only this connection's socket is used from here on
  bool same_node = false;
  Identity peer = {};
  std::string nonce = {};  // the target's, to which the proofs of passes are bound
  absl::Duration timeout = kDefaultTimeout;
  NotificationHandler on_notification = {};
  // The first messages. They wait for Run() or a later message, so that the peer hears of no
  // session that this side's user cannot find.
  std::vector<Message> opening = {};
  // Of these, the session sets `regions`, `strictness` and `peer_name`.
  net::ConnectionOptions connection = {};
};

class Session : public std::enable_shared_from_this<Session>, private net::Task {
 public:
  // The first methods are thread-safe, and must not be called with a loop's lock.

  // Makes the loop keep the session, and keep it going, until it has closed and the peer has
  // answered the goodbye or has had a second for it. Then `on_end` is called on another thread.
  void Run(std::function<void(Session&)> on_end);
  // Calls `action` with the loop's lock, and takes a short turn. Once the session has ended, it
  // gives the session's failure instead.
  absl::Status Drive(absl::FunctionRef<void()> action);
  // Drive() for an action that is of no use once the session has ended.
  void DriveIfRunning(absl::FunctionRef<void()> action) { Drive(action).IgnoreError(); }
  // Takes a short turn, unless another thread has the lock.
  void Help();
  // Wakes the loop's thread, for a caller that has helped and now goes to sleep.
  void HandBack();
  // Waits until `done`, which it calls with the lock, or until the session has ended. Returns false
  // if the deadline passes first.
  absl::StatusOr<bool> Await(Deadline deadline, absl::FunctionRef<bool()> done);

  const Identity& peer() const { return setup_.peer; }
  bool same_node() const { return setup_.same_node; }
  bool closed() const { return closed_; }
  // Puts the peer's name in front of an error's message.
  absl::Status Blame(const absl::Status& status) const;
  absl::Status CheckOrigin() const { return origin_.Check("an agent"); }
  absl::Status PrepareStaging(Device& gpu);

  // The rest needs the loop's lock, unless the session has ended.

  // The initiator calls this once its user has the session, and the target is told. A session that
  // ends earlier was only an attempt.
  void Begin();
  bool has_begun() const { return has_begun_; }

  // Sends a notification. It arrives at most once, after those before it, and `done` gets OK once
  // the peer has it. A peer that does not answer for the timeout fails the session. The result is
  // for CancelNotification().
  uint64_t Notify(absl::string_view bytes, Acks::Done done);
  void CancelNotification(uint64_t number) { acks_.Cancel(number); }
  bool awaits_ack() const { return !acks_.empty(); }

  // Ends the transfer that a work is for. Only an initiator has works.
  virtual void Stop(const WorkPtr& /*work*/, const absl::Status& /*why*/) {}
  // After Withdraw(), the buffer is not touched any more once Uses() is false.
  virtual void Withdraw(Buffer& buffer) = 0;
  virtual bool Uses(const Buffer& buffer) = 0;

  // Stops all work, and tells the peer `reason`. Only the first call counts.
  void Close(absl::Status failure, const absl::Status& reason);
  const absl::Status& failure() const { return failure_; }
  // Whether the session is closed, and no memory of this side's is touched any more.
  bool Settled() { return !failure_.ok() && connection_ == nullptr && Stopped(); }

 protected:
  enum class Topic : uint8_t {
    kNotification = 1,
    kGoodbye,
    kAttach,
    kDescriptor,
    kGrant,
    kWithdraw,
    kWithdrawn,
    kAck,
    kBegin
  };

  explicit Session(SessionSetup setup);
  // Makes the connection, by which the peer reaches `regions`.
  absl::Status Connect(const net::RegionTable* regions);

  static WireWriter Compose(Topic topic) {
    return std::move(WireWriter().Int(static_cast<int>(topic)));
  }
  static RankError ErrorOf(const absl::Status& status) {
    return {status.code(), -1, std::string(status.message())};
  }
  void Send(WireWriter message, std::shared_ptr<const Fd> fd = {});
  // To be called before answering the peer. It fails only if the peer keeps asking and reads no
  // answers.
  absl::Status CheckBacklog() const;
  // Closes the session for a failure of this side's.
  void Fail(const absl::Status& status) { Close(status, absl::UnavailableError(status.message())); }
  // Whether the peer has said that it has stopped all work, or its process has ended.
  bool peer_has_stopped() const { return peer_has_stopped_; }
  // Runs `job` without the lock on another thread, and then `then` with it.
  void Aside(std::function<void()> job, std::function<void()> then);
  // Thread-safe.
  const net::Nics& nics() const { return setup_.connection.nics; }

  SessionSetup setup_;
  std::unique_ptr<net::Connection> connection_;  // null soon after the session has closed
  int busy_aside_ = 0;  // what is under way without the lock, which the goodbye waits for

 private:
  virtual absl::Status Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) = 0;
  virtual absl::StatusOr<Pace> Advance(int64_t slice) = 0;
  // Takes what has come by the connection before the peer left.
  virtual void Salvage() {}
  virtual void StopAll() = 0;
  // Takes the place of Advance() once the session has closed. It gives kIdle once this side does
  // nothing more with the peer's memory.
  virtual Pace WindDown() = 0;
  virtual bool Stopped() = 0;
  // Frees what is left, without the lock, once the session has ended.
  virtual void Free() = 0;

  void Watch(net::Poller& poller) override;
  Pace Progress(int64_t slice) override;
  void SendOpening();
  Pace Finish();
  void End();

  // Returns whether there was a message.
  absl::StatusOr<bool> TakeMessage();
  // Returns whether more messages may be waiting.
  bool TakeMessages();
  absl::Status TakeNotification(WireReader& message);
  absl::Status TakeAck(WireReader& message);
  absl::Status CheckUnsent(int64_t most) const;
  void PeerLeft(absl::Status reason);

  const Origin origin_;
  // A user's handles can keep a session that has ended, and must not keep its loop.
  const std::weak_ptr<net::Loop> loop_ = setup_.loop;
  std::shared_ptr<Session> self_;
  std::function<void(Session&)> on_end_;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> ended_ = false;

  Fd process_;
  bool control_is_ready_ = true;
  bool process_is_ready_ = false;
  absl::Status failure_;
  absl::Status departure_;               // why the peer has left, if it has
  std::optional<absl::Status> goodbye_;  // what the peer is still to be told
  Acks acks_{setup_.timeout};
  bool has_begun_ = false;
  bool peer_is_silent_ = false;  // no more messages come from it
  bool peer_has_stopped_ = false;
  int64_t unsent_bytes_ = 0;
  Deadline linger_{absl::ZeroDuration()};
};

}  // namespace mori::io

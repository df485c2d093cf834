// One side of the connection to a peer: its links, and a control socket for all but the links'
// data. It has no thread or lock. Its owner calls Progress(), and sleeps on its descriptors.
#pragma once

#include "absl/functional/function_ref.h"
#include "mori/transport/acks.h"
#include "mori/transport/link.h"

namespace mori::transport {

inline constexpr size_t kMaxNotificationBytes = 1 << 20;
inline absl::Status CheckNotification(absl::string_view bytes) {
  return CheckRange("the notification's size", std::ssize(bytes), 0, kMaxNotificationBytes);
}

// Takes a notification, or returns the reason for refusing it, which its sender is told. If it
// takes one, it calls `confirm` before anybody can read the notification, so the ack is out even if
// the reader ends at once.
using NotificationHandler =
    std::function<absl::Status(std::string, absl::FunctionRef<void()> confirm)>;

// What the two sides have agreed on, once each knows who the other is.
struct SessionSetup {
  MessageSocket control;
  MessageSocket data;  // only this connection's socket is used from here on
  bool same_node = false;
  std::string peer_name;
  absl::Duration timeout = kDefaultTimeout;
  NotificationHandler on_notification;
};

class Session {
 public:
  virtual ~Session() = default;

  Pace Progress(int64_t slice = kLongSlice);
  // Adds the descriptors to sleep on. After poll(), the caller passes them to NotePolled().
  void AddPollEntries(std::vector<pollfd>& entries);
  void NotePolled(std::span<const pollfd> entries);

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

  // After Withdraw(), the buffer is not touched any more once Uses() is false.
  virtual void Withdraw(Buffer& buffer) = 0;
  virtual bool Uses(const Buffer& buffer) = 0;

  // Stops all work, and tells the peer `reason`. Only the first call counts.
  void Close(absl::Status failure, const absl::Status& reason);
  const absl::Status& failure() const { return failure_; }
  // Whether the session is closed, and no memory of this side's is touched any more.
  bool Settled();
  // Whether the session has Settled(), and the peer has answered the goodbye, or has had a second
  // for it.
  bool Ended();

 protected:
  enum class Topic : uint8_t {
    kNotification = 1,
    kGoodbye,
    kLinkControl,
    kAttach,
    kDescriptor,
    kGrant,
    kWithdraw,
    kWithdrawn,
    kAck,
    kBegin
  };

  explicit Session(SessionSetup setup);

  static WireWriter Compose(Topic topic) {
    return std::move(WireWriter().Int(static_cast<int>(topic)));
  }
  void Send(WireWriter message, std::shared_ptr<const Fd> fd = {});
  // To be called before answering the peer. It fails only if the peer keeps asking and reads no
  // answers.
  absl::Status CheckBacklog() const;
  ControlSender control_sender();
  // Closes the session for a failure of this side's.
  void Fail(const absl::Status& status) { Close(status, absl::UnavailableError(status.message())); }
  // Whether the peer has said that it has stopped all work, or its process has ended.
  bool peer_has_stopped() const { return peer_has_stopped_; }

  SessionSetup setup_;

 private:
  virtual absl::Status Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) = 0;
  virtual absl::StatusOr<Pace> Advance(int64_t slice) = 0;
  // Takes what has come by the links before the peer left.
  virtual void Salvage() {}
  virtual void StopAll() = 0;
  virtual bool Stopped() = 0;
  virtual std::vector<LinkEnd*> ends() = 0;

  // Returns whether there was a message.
  absl::StatusOr<bool> TakeMessage();
  // Returns whether more messages may be waiting.
  bool TakeMessages();
  absl::Status TakeNotification(WireReader& message);
  absl::Status TakeAck(WireReader& message);
  absl::Status CheckUnsent(int64_t most) const;
  void PeerLeft(const absl::Status& reason);

  Fd process_;
  absl::Status failure_;
  Acks acks_{setup_.timeout};
  bool has_begun_ = false;
  bool peer_is_silent_ = false;  // no more messages come from it
  bool peer_has_stopped_ = false;
  int64_t unsent_bytes_ = 0;
  Deadline next_look_{absl::ZeroDuration()};  // at `process_`, if the caller never sleeps
  Deadline linger_{absl::ZeroDuration()};
};

}  // namespace mori::transport

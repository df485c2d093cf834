#include "mori/transport/session.h"

#include "mori/base/socket.h"

namespace mori::transport {
namespace {

constexpr int64_t kMaxUnsentBytes = 64 << 20;
constexpr absl::Duration kLinger = absl::Seconds(1);

}  // namespace

Session::Session(SessionSetup setup) : setup_(std::move(setup)) {
  if (setup_.same_node) {
    process_ = WatchPeerProcess(setup_.control.socket());
  } else {
    KeepAlive(setup_.control.socket(), setup_.timeout);
  }
}

void Session::Send(WireWriter message, std::shared_ptr<const Fd> fd) {
  std::string bytes = message.Take();
  unsent_bytes_ = (setup_.control.flushed() ? 0 : unsent_bytes_) + std::ssize(bytes) + 64;
  setup_.control.Send({std::move(bytes), std::move(fd)});
}

absl::Status Session::CheckBacklog() const { return CheckUnsent(2 * kMaxUnsentBytes); }

absl::Status Session::CheckUnsent(int64_t most) const {
  if (unsent_bytes_ <= most || setup_.control.flushed()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("it has not kept up with the last ", unsent_bytes_, " bytes of messages"));
}

ControlSender Session::control_sender() {
  return [this](const std::string& bytes) {
    Send(std::move(Compose(Topic::kLinkControl).String(bytes)));
  };
}

void Session::Begin() {
  has_begun_ = true;
  Send(Compose(Topic::kBegin));
}

uint64_t Session::Notify(absl::string_view bytes, Acks::Done done) {
  if (const absl::Status status = failure_.ok() ? CheckUnsent(kMaxUnsentBytes) : failure_;
      !status.ok()) {
    done(status);
    return 0;
  }
  Send(std::move(Compose(Topic::kNotification).String(bytes)));
  return acks_.Expect(std::move(done));
}

absl::Status Session::TakeNotification(WireReader& message) {
  std::string bytes = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("a notification"));
  MORI_RETURN_IF_ERROR(CheckBacklog());
  const auto answer = [&](const absl::Status& status) {
    Send(std::move(Compose(Topic::kAck).Error({status.code(), -1, std::string(status.message())})));
  };
  const absl::Status taken =
      setup_.on_notification(std::move(bytes), [&] { answer(absl::OkStatus()); });
  if (!taken.ok()) answer(taken);
  return absl::OkStatus();
}

absl::Status Session::TakeAck(WireReader& message) {
  const RankError refusal = message.Error();
  MORI_RETURN_IF_ERROR(message.Finish("an ack"));
  if (refusal.code == absl::StatusCode::kOk) return acks_.Take(absl::OkStatus());
  return acks_.Take(absl::ResourceExhaustedError(
      absl::StrCat("it has refused the notification, saying ", Quoted(refusal.message))));
}

void Session::Close(absl::Status failure, const absl::Status& reason) {
  if (!failure_.ok()) return;
  failure_ = std::move(failure);
  StopAll();
  acks_.FailAll(failure_);
  Send(std::move(
      Compose(Topic::kGoodbye).Error({reason.code(), -1, std::string(reason.message())})));
  linger_ = Deadline(kLinger);
}

void Session::PeerLeft(const absl::Status& reason) {
  peer_is_silent_ = true;
  if (failure_.ok()) Salvage();
  Close(reason, absl::UnavailableError("it has closed the connection"));
}

absl::StatusOr<bool> Session::TakeMessage() {
  MORI_ASSIGN_OR_RETURN(std::optional<Message> message,
                        setup_.control.Receive(2 * kMaxNotificationBytes));
  if (!message) return false;
  WireReader reader(message->bytes);
  const auto topic = static_cast<Topic>(reader.Int(1, static_cast<int>(Topic::kBegin)));
  if (topic == Topic::kBegin) {
    has_begun_ = true;
  } else if (topic == Topic::kGoodbye) {
    const RankError reason = reader.Error();
    peer_has_stopped_ = true;
    PeerLeft({reason.code == absl::StatusCode::kPermissionDenied ? reason.code
                                                                 : absl::StatusCode::kUnavailable,
              absl::StrCat("it has left, saying ", Quoted(reason.message))});
  } else if (failure_.ok()) {
    // After this side's goodbye, the peer fails each notification that has no ack yet.
    MORI_RETURN_IF_ERROR(topic == Topic::kNotification ? TakeNotification(reader)
                         : topic == Topic::kAck        ? TakeAck(reader)
                                                : Take(topic, reader, std::move(message->fd)));
  }
  return true;
}

bool Session::TakeMessages() {
  for (int taken = 0; !peer_is_silent_; ++taken) {
    if (taken == 1000) return true;
    const absl::StatusOr<bool> came = TakeMessage();
    if (absl::IsUnavailable(came.status())) {
      peer_has_stopped_ |= !process_.valid();
      PeerLeft(
          absl::UnavailableError("its connection has closed; most likely its process has ended"));
    } else if (!came.ok()) {
      peer_is_silent_ = true;
      Fail(came.status());
    } else if (!*came) {
      // A child that the peer has forked may keep the peer's sockets open.
      if (peer_has_stopped_) PeerLeft(absl::UnavailableError("its process has ended"));
      break;
    }
  }
  return false;
}

Pace Session::Progress(int64_t slice) {
  if (process_.valid() && next_look_.passed()) {
    pollfd entry{.fd = process_.get(), .events = POLLIN};
    peer_has_stopped_ |= poll(&entry, 1, 0) == 1;
    next_look_ = Deadline(absl::Milliseconds(20));
  }
  Pace pace = TakeMessages() ? Pace::kMoving : Pace::kIdle;
  if (failure_.ok()) {
    const absl::StatusOr<Pace> advanced = Advance(slice);
    const absl::Status status = advanced.ok() ? acks_.CheckDeadlines() : advanced.status();
    // A link can break before the last messages of a peer that has ended are read.
    for (int round = 0; absl::IsUnavailable(status) && round < 1000 && TakeMessages(); ++round) {
    }
    status.ok() ? void(pace = std::max(pace, *advanced)) : Fail(status);
  }
  setup_.control.Flush();
  const bool has_timer = !failure_.ok() || !setup_.control.flushed() || awaits_ack();
  return has_timer ? std::max(pace, Pace::kWaiting) : pace;
}

void Session::AddPollEntries(std::vector<pollfd>& entries) {
  entries.push_back({.fd = peer_has_stopped_ ? -1 : process_.get(), .events = POLLIN});
  if (!peer_is_silent_) entries.push_back(setup_.control.PollEntry());
  if (!failure_.ok()) return;
  for (LinkEnd* end : ends()) end->AddPollEntries(entries);
}

void Session::NotePolled(std::span<const pollfd> entries) {
  peer_has_stopped_ |= entries[0].revents != 0;
}

bool Session::Settled() { return !failure_.ok() && Stopped(); }

// Until the peer's goodbye, its notifications may be unread, and closing could discard ours.
bool Session::Ended() { return Settled() && (peer_is_silent_ || linger_.passed()); }

}  // namespace mori::transport

#include "mori/io/session/session.h"

#include <fcntl.h>

#include <mutex>

#include "mori/base/socket.h"
#include "mori/io/session/aside.h"

namespace mori::io {
namespace {

constexpr int64_t kMaxUnsentBytes = 64 << 20;
constexpr absl::Duration kLinger = absl::Seconds(1);
// How long the loop's thread stands aside for a caller that polls a GPU or a NIC.
constexpr std::chrono::microseconds kParking(100);

}  // namespace

Session::Session(SessionSetup setup) : setup_(std::move(setup)) {
  if (setup_.same_node) {
    process_ = WatchPeerProcess(setup_.control.socket());
  } else {
    KeepAlive(setup_.control.socket(), setup_.timeout);
  }
}

absl::Status Session::Connect(const net::RegionTable* regions) {
  // The socket outlasts the connection, so that the peer hears the goodbye before it sees the end.
  const ForkGuard guard;
  Fd data(fcntl(setup_.data.socket().get(), F_DUPFD_CLOEXEC, 0));
  // ThreadSanitizer follows the order that a socket gives through dup3(), but not through fcntl().
  if (!data.valid() || dup3(setup_.data.socket().get(), data.get(), O_CLOEXEC) < 0)
    return SystemError("copying a socket's descriptor");
  net::ConnectionOptions options = setup_.connection;
  options.regions = regions;
  options.strictness = net::Strictness::kSignals;
  options.peer_name = absl::StrCat("peer ", Quoted(peer().name));
  options.rail.must_fence = true;
  connection_ = net::Connection::Create(*setup_.loop, options);
  connection_->Start(std::make_unique<net::Socket>(std::move(data)));
  return absl::OkStatus();
}

void Session::Run(std::function<void(Session&)> on_end) {
  const std::shared_ptr<net::Loop> loop = loop_.lock();
  const std::scoped_lock lock(*loop);
  self_ = shared_from_this();
  on_end_ = std::move(on_end);
  SendOpening();
  loop->Add(*this);
}

void Session::SendOpening() {
  for (const Message& message : std::exchange(setup_.opening, {})) setup_.control.Send(message);
}

absl::Status Session::Blame(const absl::Status& status) const {
  return status.ok() ? status : Annotate(status, absl::StrCat("peer ", Quoted(peer().name)));
}

absl::Status Session::Drive(absl::FunctionRef<void()> action) {
  MORI_RETURN_IF_ERROR(CheckOrigin());
  const std::shared_ptr<net::Loop> loop = loop_.lock();
  std::unique_lock<net::Loop> lock;
  if (loop != nullptr) lock = std::unique_lock(*loop);
  if (ended_ || loop == nullptr) return Blame(failure_);
  const InTurn in_turn;
  action();
  loop->Step();
  return absl::OkStatus();
}

void Session::Help() {
  const std::shared_ptr<net::Loop> loop = loop_.lock();
  if (loop == nullptr || !loop->try_lock()) return;
  const std::scoped_lock lock(std::adopt_lock, *loop);
  if (loop->Step() == Pace::kPolling) loop->NoteHelp(kParking);
}

void Session::HandBack() {
  if (const std::shared_ptr<net::Loop> loop = loop_.lock()) loop->HandBack();
}

absl::StatusOr<bool> Session::Await(Deadline deadline, absl::FunctionRef<bool()> done) {
  const std::shared_ptr<net::Loop> loop = loop_.lock();
  if (loop == nullptr) return true;
  const std::scoped_lock lock(*loop);
  return loop->Await(deadline, [&] { return ended_ || done(); });
}

void Session::Aside(std::function<void()> job, std::function<void()> then) {
  ++busy_aside_;
  RunAside(
      [this, self = shared_from_this(), job = std::move(job), then = std::move(then)]() mutable {
        std::exchange(job, nullptr)();
        DriveIfRunning([&] {
          --busy_aside_;
          then();
        });
      });
}

absl::Status Session::PrepareStaging(Device& gpu) {
  const std::shared_ptr<net::Loop> loop = loop_.lock();
  return loop == nullptr ? absl::OkStatus() : loop->PrepareStaging(gpu);
}

void Session::Send(WireWriter message, std::shared_ptr<const Fd> fd) {
  SendOpening();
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
    Send(std::move(Compose(Topic::kAck).Error(ErrorOf(status))));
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
  closed_ = true;
  goodbye_ = reason;
  StopAll();
  acks_.FailAll(failure_);
}

void Session::PeerLeft(absl::Status reason) {
  peer_is_silent_ = true;
  departure_ = std::move(reason);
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

void Session::Watch(net::Poller& poller) {
  if (process_.valid() && !peer_has_stopped_)
    poller.Add({.fd = process_.get(), .events = POLLIN}, &process_is_ready_);
  if (!peer_is_silent_) poller.AddUrgent(setup_.control.PollEntry(), &control_is_ready_);
  if (failure_.ok()) connection_->Watch(poller);
}

Pace Session::Progress(int64_t slice) {
  const InTurn in_turn;
  // The peer left in the last turn, so this turn's look has seen all that it had sent.
  if (!departure_.ok() && failure_.ok()) {
    Salvage();
    Close(departure_, absl::UnavailableError("it has closed the connection"));
  }
  if (std::exchange(process_is_ready_, false)) {
    pollfd entry{.fd = process_.get(), .events = POLLIN};
    peer_has_stopped_ |= poll(&entry, 1, 0) == 1;
  }
  if (control_is_ready_ || peer_has_stopped_) control_is_ready_ = TakeMessages();
  Pace pace = control_is_ready_ ? Pace::kMoving : Pace::kIdle;
  if (failure_.ok()) {
    if (!departure_.ok()) return Pace::kMoving;
    const absl::StatusOr<Pace> advanced = Advance(slice);
    const absl::Status status = advanced.ok() ? acks_.CheckDeadlines() : advanced.status();
    // The connection can break before the last messages of a peer that has ended are read.
    for (int round = 0; absl::IsUnavailable(status) && round < 1000 && TakeMessages(); ++round) {
    }
    status.ok() ? void(pace = std::max(pace, *advanced))
                : Fail(departure_.ok() ? status : departure_);
  }
  setup_.control.Flush();
  if (!failure_.ok()) return std::max(pace, Finish());
  return setup_.control.flushed() && !awaits_ack() ? pace : std::max(pace, Pace::kWaiting);
}

Pace Session::Finish() {
  if (connection_ != nullptr && connection_->CanLetGo()) connection_.reset();
  const Pace pace = WindDown();
  if (pace != Pace::kIdle || connection_ != nullptr || busy_aside_ > 0)
    return std::max(pace, Pace::kWaiting);
  if (goodbye_) {
    Send(std::move(Compose(Topic::kGoodbye).Error(ErrorOf(*std::exchange(goodbye_, {})))));
    linger_ = Deadline(kLinger);
  }
  // Until the peer's goodbye, its notifications may be unread, and closing could discard ours.
  if (!Stopped() || !(peer_is_silent_ || linger_.passed())) return Pace::kWaiting;
  End();
  return Pace::kIdle;
}

void Session::End() {
  setup_.loop->Remove(*this);
  ended_ = true;
  setup_.control = MessageSocket(Fd());
  setup_.data = MessageSocket(Fd());
  process_ = Fd();
  RunAside([self = std::move(self_), loop = std::move(setup_.loop)]() mutable {
    // The turn in which the session ended must be over.
    loop->lock();
    loop->unlock();
    loop.reset();
    self->Free();
    std::exchange(self->on_end_, nullptr)(*self);
  });
}

}  // namespace mori::io

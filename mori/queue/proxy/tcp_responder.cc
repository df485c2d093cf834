#include "mori/queue/proxy/tcp_responder.h"

#include <sys/eventfd.h>

#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::queue {

static_assert(kPieceBytes <= Regions::kMaxPartBytes);

absl::Status TcpResponder::Start(Fd listener, const std::string& token, absl::Duration timeout) {
  waker_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!waker_.valid()) return SystemError("making an event descriptor");
  const auto run = [this, timeout, gate = std::make_shared<Gate>(std::move(listener), token)] {
    std::optional<MessageSocket> peer = Admit(std::move(*gate));
    if (!peer) return;
    KeepAlive(peer->socket(), timeout);
    while (Sleep({peer->PollEntry()}) && Serve(*peer)) {
    }
    Wake();
  };
  MORI_ASSIGN_OR_RETURN(thread_, StartThread("mori-responder", run));
  return absl::OkStatus();
}

void TcpResponder::Stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  eventfd_write(waker_.get(), 1);
  thread_.join();
}

void TcpResponder::Post(const QueueRequest& receive) {
  const std::scoped_lock lock(mutex_);
  receives_.push_back(receive);
  changed_.notify_one();
}

void TcpResponder::Collect(Report& report) {
  const std::scoped_lock lock(mutex_);
  report.receives.insert(report.receives.end(), report_.receives.begin(), report_.receives.end());
  report_.receives.clear();
  report.Fail(report_.failure, report_.cause);
}

void TcpResponder::Fail(QueueStatus status, absl::string_view why) {
  const std::scoped_lock lock(mutex_);
  report_.Fail(status, why);
}

bool TcpResponder::Sleep(std::vector<pollfd> entries) const {
  entries.push_back({.fd = waker_.get(), .events = POLLIN});
  poll(entries.data(), entries.size(), -1);
  return entries.back().revents == 0;
}

std::optional<MessageSocket> TcpResponder::Admit(Gate gate) {
  while (true) {
    std::vector<pollfd> entries;
    gate.AddPollEntries(entries);
    if (!Sleep(std::move(entries))) return std::nullopt;
    absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate.Admit();
    if (!admitted.ok()) {
      Fail(QueueStatus::kNicFault, admitted.status().message());
      return std::nullopt;
    }
    if (!admitted->empty()) return std::move(admitted->front().socket);
  }
}

bool TcpResponder::Serve(MessageSocket& peer) {
  const absl::StatusOr<std::optional<Message>> message = peer.Receive(kMessageLimit);
  // That the peer has gone shows on the other connection, after its last answers.
  if (message.ok() ? !*message : absl::IsUnavailable(message.status())) return message.ok();
  const auto pieces = message.ok() ? Piece::Parse((*message)->bytes) : message.status();
  if (!pieces.ok()) {
    Fail(QueueStatus::kPeerLost, pieces.status().message());
    return false;
  }
  for (const Piece& piece : *pieces) {
    if (piece.request.op == QueueOp::kSend && !AwaitReceive(peer)) return false;
    answer_.next = Run(piece);
    if (answer_.next != QueueStatus::kOk) {
      Fail(QueueStatus::kFlushed, "a request of the peer's was refused");
      Reply(peer);
      return false;
    }
    ++answer_.done;
    if (std::ssize(answer_.fetched) >= kPieceBytes && !Reply(peer)) return false;
  }
  return Reply(peer);
}

bool TcpResponder::Reply(MessageSocket& peer) {
  if (answer_.done == 0 && answer_.next == QueueStatus::kOk) return true;
  Wake();
  for (peer.Send({std::exchange(answer_, {}).Serialize()}); !peer.flushed(); peer.Flush()) {
    if (!Sleep({{.fd = peer.socket().get(), .events = POLLOUT}})) return false;
  }
  return true;
}

// The sender's timeout limits it.
bool TcpResponder::AwaitReceive(MessageSocket& peer) {
  std::unique_lock lock(mutex_);
  if (!receives_.empty()) return true;
  lock.unlock();
  if (!Reply(peer)) return false;  // earlier requests do not wait for it
  lock.lock();
  changed_.wait(lock, [&] { return stopping_ || !receives_.empty(); });
  return !stopping_;
}

void TcpResponder::Wake() const {
  Control* const control = control_;
  if (control == nullptr) return;
  CpuLane::Wake(&control->waiters);
  CpuLane::Wake(&control->proxy);
}

QueueStatus TcpResponder::Run(const Piece& piece) {
  const QueueRequest& request = piece.request;
  const Regions::Extent whole{request.remote, request.bytes, /*by_peer=*/true};
  if (request.op == QueueOp::kSend) return Deliver(piece);
  if (!piece.fetches()) return regions_->Write(whole, piece.offset, piece.payload);
  std::string& fetched = answer_.fetched;
  if (request.is_atomic()) {
    uint64_t before = 0;
    const QueueStatus status = regions_->Change(request, before);
    fetched.append(reinterpret_cast<const char*>(&before), sizeof(before));
    return status;
  }
  fetched.resize(fetched.size() + piece.bytes());
  return regions_->Read(whole, piece.offset, std::span(fetched).last(piece.bytes()));
}

QueueStatus TcpResponder::Deliver(const Piece& piece) {
  const std::scoped_lock lock(mutex_);
  const QueueRequest& receive = receives_.front();
  const int64_t bytes = piece.request.bytes;
  const QueueStatus status =
      bytes > receive.bytes ? QueueStatus::kTooLong
                            : regions_->Write({receive.local, bytes}, piece.offset, piece.payload);
  if (status != QueueStatus::kOk) {
    report_.Fail(status, "");
    return QueueStatus::kRefused;
  }
  if (piece.is_last()) {
    receives_.pop_front();
    report_.receives.push_back(bytes);
  }
  return QueueStatus::kOk;
}

}  // namespace mori::queue

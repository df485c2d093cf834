#include "mori/queue/proxy/tcp_carrier.h"

#include <cstring>

#include "mori/base/format.h"
#include "mori/base/interfaces.h"
#include "mori/base/settings.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/queue/proxy/tcp_responder.h"

namespace mori::queue {
namespace {

constexpr mori::Format kHandle{"mori.queue", 1, "handle of an endpoint without a NIC"};

class TcpCarrier final : public Carrier {
 public:
  TcpCarrier(std::shared_ptr<Regions> regions, absl::Duration timeout)
      : regions_(std::move(regions)), timeout_(timeout), responder_(regions_) {}

  absl::Status Listen(const std::string& address) {
    MORI_ASSIGN_OR_RETURN(const Address wanted, Address::Parse(address));
    MORI_ASSIGN_OR_RETURN(Fd listener, ListenTcp(ListeningAddress(wanted)));
    MORI_ASSIGN_OR_RETURN(Address bound, BoundAddress(listener));
    if (IsWildcard(bound.host)) {
      MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
      MORI_ASSIGN_OR_RETURN(bound.host, HostForPeers(bound.host, settings.socket_interfaces));
    }
    MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
    handle_ = kHandle.Start().String(bound.ToString()).String(token).Take();
    return responder_.Start(std::move(listener), token, timeout_);
  }

  std::string Handle() const override { return handle_; }

  absl::Status Connect(absl::string_view peer) override {
    WireReader reader(peer);
    MORI_RETURN_IF_ERROR(kHandle.Expect(reader));
    const std::string address = reader.String();
    const std::string token = reader.String();
    MORI_RETURN_IF_ERROR(reader.Finish("the handle"));
    const std::scoped_lock once(connecting_);
    std::unique_lock lock(mutex_);
    if (socket_) return absl::FailedPreconditionError("the endpoint is connected already");
    if (aborted_) return absl::FailedPreconditionError("the endpoint has failed");
    lock.unlock();
    const std::string name = absl::StrCat("the endpoint at ", Quoted(address));
    absl::StatusOr<MessageSocket> socket = Dial(address, token);
    if (!socket.ok()) return Annotate(socket.status(), name);
    lock.lock();
    if (aborted_) return absl::FailedPreconditionError("the endpoint has failed");
    socket_ = *std::move(socket);
    peer_ = name;
    return absl::OkStatus();
  }

  std::string peer() const override {
    const std::scoped_lock lock(mutex_);
    return peer_;
  }

  void Abort() override {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    responder_.Stop();
    socket_.reset();
  }

  void WakeThrough(Control& control) override { responder_.WakeThrough(control); }

  void Start(std::span<const QueueRequest> requests, Report& /*report*/) override {
    const std::scoped_lock lock(mutex_);
    for (const QueueRequest& request : requests) {
      if (request.op == QueueOp::kReceive) {
        responder_.Post(request);
      } else {
        unsent_.push_back({request});
      }
    }
  }

  void Poll(Report& report) override {
    const std::scoped_lock lock(mutex_);
    if (aborted_) return report.Fail(QueueStatus::kAborted, "");
    if (!socket_ && !unsent_.empty())
      return report.Fail(QueueStatus::kBadRequest, "the endpoint is not connected");
    QueueStatus status = QueueStatus::kOk;
    if (socket_) {
      socket_->Flush();
      if (socket_->flushed()) SendMessage(report);
      status = TakeAnswers(report);
    }
    // Last, as what the peer has done here came before its leaving, and may be the reason for that.
    responder_.Collect(report);
    report.Fail(status, "");
    if (!sent_.empty()) return;
    const bool overlaps = unreadable_ == QueueStatus::kBadRequest;
    report.Fail(unreadable_, overlaps ? "a request's source and destination overlap" : "");
  }

 private:
  absl::StatusOr<MessageSocket> Dial(const std::string& address, const std::string& token) const {
    const Deadline deadline(timeout_);
    MORI_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
    MORI_ASSIGN_OR_RETURN(Fd fd, ConnectTcp(parsed, deadline));
    KeepAlive(fd, timeout_);
    MessageSocket socket(std::move(fd));
    MORI_RETURN_IF_ERROR(Prove(socket, {token}, deadline));
    return socket;
  }

  // Whether a piece would land on the source of a later one. Keys are random, so a request that has
  // the same one on both sides stays within a region.
  static bool OverwritesItsSource(const QueueRequest& request) {
    if (request.bytes <= kPieceBytes || request.op == QueueOp::kSend ||
        request.local.key != request.remote.key)
      return false;
    const uint64_t ahead = request.op == QueueOp::kRead
                               ? request.local.address - request.remote.address
                               : request.remote.address - request.local.address;
    return ahead > 0 && std::cmp_less(ahead, request.bytes);
  }

  QueueStatus Load(Piece& piece) const {
    if (OverwritesItsSource(piece.request)) return QueueStatus::kBadRequest;
    if (piece.fetches()) return QueueStatus::kOk;
    const QueueRequest& request = piece.request;
    piece.payload.resize(piece.bytes());
    if (request.op != QueueOp::kWriteInline)
      return regions_->Read({request.local, request.bytes}, piece.offset, piece.payload);
    std::memcpy(piece.payload.data(), &request.operand, request.bytes);
    return QueueStatus::kOk;
  }

  void SendMessage(Report& report) {
    WireWriter message;
    int64_t size = 0;
    while (size < kPieceBytes && !unsent_.empty() && unreadable_ == QueueStatus::kOk) {
      Piece& piece = unsent_.front();
      unreadable_ = Load(piece);
      if (unreadable_ != QueueStatus::kOk) break;
      piece.AppendTo(message);
      size += Piece::kHeaderBytes + std::ssize(piece.payload);
      sent_.push_back({piece.request, piece.offset});
      if (piece.is_last()) {
        unsent_.pop_front();
      } else {
        piece.offset += kPieceBytes;
      }
    }
    if (size == 0) return;
    socket_->Send({Piece::Finish(message)});
    report.moved = true;
  }

  QueueStatus TakeAnswers(Report& report) {
    // A few, so that an abort need not wait for a long read.
    for (int taken = 0; taken < 8; ++taken) {
      const absl::StatusOr<std::optional<Message>> message = socket_->Receive(kMessageLimit);
      if (!message.ok()) return QueueStatus::kPeerLost;
      if (!*message) break;
      report.moved = true;
      const absl::StatusOr<Answer> answer = Answer::Parse((*message)->bytes);
      const QueueStatus status = answer.ok() ? Land(*answer, report) : QueueStatus::kPeerLost;
      if (status != QueueStatus::kOk) return status;
    }
    return QueueStatus::kOk;
  }

  QueueStatus Land(const Answer& answer, Report& report) {
    if (answer.done > std::ssize(sent_)) return QueueStatus::kPeerLost;
    std::span<const char> fetched = answer.fetched;
    for (int64_t i = 0; i < answer.done; ++i, sent_.pop_front()) {
      const Piece& piece = sent_.front();
      const int64_t bytes = piece.fetches() ? piece.bytes() : 0;
      if (bytes > std::ssize(fetched)) return QueueStatus::kPeerLost;
      const QueueStatus status = regions_->Write({piece.request.local, piece.request.bytes},
                                                 piece.offset, fetched.first(bytes));
      if (status != QueueStatus::kOk) return status;
      fetched = fetched.subspan(bytes);
      if (piece.is_last()) ++report.sends;
    }
    return answer.next;
  }

  const std::shared_ptr<Regions> regions_;
  const absl::Duration timeout_;
  std::string handle_;
  std::mutex connecting_;

  mutable std::mutex mutex_;
  TcpResponder responder_;
  std::optional<MessageSocket> socket_;
  std::string peer_ = "no peer yet";
  bool aborted_ = false;
  std::deque<Piece> unsent_;  // the next piece of each request
  std::deque<Piece> sent_;
  // Why the first that is unsent cannot go. It fails once those before it have ended.
  QueueStatus unreadable_ = QueueStatus::kOk;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Carrier>> NewTcpCarrier(std::shared_ptr<Regions> regions,
                                                       const std::string& address,
                                                       absl::Duration timeout) {
  auto carrier = std::make_unique<TcpCarrier>(std::move(regions), timeout);
  MORI_RETURN_IF_ERROR(carrier->Listen(address));
  return carrier;
}

}  // namespace mori::queue
